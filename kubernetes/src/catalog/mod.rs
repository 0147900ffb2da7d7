//! [`KubernetesCatalog`]. `objects` reads each object, and `inventory` turns the objects into instances.

mod inventory;
mod objects;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
    future::ready,
    sync::Arc,
};

use kube::Client;
use meshpact::{
    Error, ErrorKind, Result, Watch,
    model::{Check, Instance, InstanceKey, Node, Scope, ServiceKey},
    parts::{
        BoxFuture, Catalog, Instances, KeyedPublisher, Lifecycle, PersistentMap, PublishBatch,
        Publisher, Registry, ServiceSet, StopOnDrop,
    },
};
use parking_lot::Mutex;

use self::{
    inventory::{Change, Inventory, Sources},
    objects::{Pod, Service, Slice},
};
use crate::{
    collection::{Collection, Source, api_resource, changed},
    labels,
};

/// Every instance of every service.
pub(crate) type InstanceMap = PersistentMap<InstanceKey, Arc<Instance>>;

/// A [`Catalog`] of the endpoints of a Kubernetes cluster's Services. Clones are cheap.
///
/// Each endpoint is an instance, which is critical unless the endpoint is ready, and is gone as soon as it
/// starts to terminate. Its zone is its locality. A pod with both address families is one instance.
///
/// An instance accepts mesh calls if its pod has the label `meshpact/inject`, and the pod's service account
/// has the name of the Service. The listeners and sidecars of this process are listed too.
///
/// While the API server is away, the catalog keeps its instances, and its watches are stale. It needs the
/// permissions `list` and `watch` on Services, EndpointSlices and pods.
#[derive(Clone)]
pub struct KubernetesCatalog {
    listing: Arc<Listing>,
    _tasks: Arc<StopOnDrop>,
}

/// Settings for a [`KubernetesCatalog`].
#[must_use]
pub struct CatalogBuilder {
    client: Client,
    namespace: Option<String>,
    node_name: String,
    region: String,
}

/// The instances, in each of the shapes in which they are watched.
struct Listing {
    state: Mutex<State>,
    by_service: KeyedPublisher<ServiceKey, Instances>,
    services: Publisher<ServiceSet>,
    all: Publisher<InstanceMap>,
}

#[derive(Default)]
struct State {
    by_service: HashMap<ServiceKey, BTreeMap<InstanceKey, Arc<Instance>>>,
    /// The instances that this process has registered.
    own: HashSet<InstanceKey>,
    is_stale: bool,
}

struct Collections {
    services: Collection<Service>,
    slices: Collection<Slice>,
    pods: Collection<Pod>,
}

impl KubernetesCatalog {
    /// Starts building a catalog that reads the cluster through `client`.
    pub fn builder(client: Client) -> CatalogBuilder {
        CatalogBuilder {
            client,
            namespace: None,
            node_name: "kubernetes".into(),
            region: String::new(),
        }
    }

    #[cfg(feature = "program")]
    pub(crate) fn all_instances(&self) -> Watch<InstanceMap> {
        self.listing.all.watch()
    }
}

impl CatalogBuilder {
    /// Lists only the Services in `namespace`, for which a Role is enough.
    pub fn namespace(mut self, namespace: &str) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// Sets the name of the one node on which all endpoints are listed. The default is `kubernetes`.
    pub fn node_name(mut self, name: &str) -> Self {
        self.node_name = name.into();
        self
    }

    /// Sets the region of each endpoint's locality. An EndpointSlice gives only the zone.
    pub fn region(mut self, region: &str) -> Self {
        self.region = region.into();
        self
    }

    /// Lists the endpoints, and keeps watching them until the last clone of the catalog is dropped.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if a permission is missing, and `Unavailable` if the API server cannot be reached.
    pub async fn watch(self) -> Result<KubernetesCatalog> {
        let (lifecycle, stop_on_drop) = Lifecycle::new(None);
        let source = |api_version, kind, plural| {
            Source::new(
                &self.client,
                &api_resource(api_version, kind, plural),
                self.namespace.as_deref(),
            )
        };
        let in_mesh = format!(
            "{} in ({}, {})",
            labels::INJECT,
            labels::SIDECAR,
            labels::EMBEDDED
        );
        let (services, slices, pods) = tokio::try_join!(
            source("v1", "Service", "services").watch(Service::extract, &lifecycle),
            source("discovery.k8s.io/v1", "EndpointSlice", "endpointslices")
                .watch(Slice::extract, &lifecycle),
            source("v1", "Pod", "pods")
                .with_labels(&in_mesh)
                .watch(Pod::extract, &lifecycle),
        )?;
        let mut collections = Collections {
            services,
            slices,
            pods,
        };
        let node = Node::new(&self.node_name, "kubernetes.default.svc");
        let mut inventory = Inventory::new(node, self.region);
        let listing = Arc::new(Listing {
            state: Mutex::default(),
            by_service: KeyedPublisher::default(),
            services: Publisher::new(ServiceSet::default()),
            all: Publisher::new(InstanceMap::default()),
        });
        collections.publish(&mut inventory, &listing);
        let catalog = KubernetesCatalog {
            listing: listing.clone(),
            _tasks: Arc::new(stop_on_drop),
        };
        lifecycle.spawn(async move {
            loop {
                tokio::select! {
                    () = changed(&mut collections.services) => {}
                    () = changed(&mut collections.slices) => {}
                    () = changed(&mut collections.pods) => {}
                }
                collections.publish(&mut inventory, &listing);
            }
        });
        Ok(catalog)
    }
}

impl Collections {
    fn publish(&mut self, inventory: &mut Inventory, listing: &Listing) {
        let (sources, is_stale) = {
            let services = self.services.borrow_and_update();
            let slices = self.slices.borrow_and_update();
            let pods = self.pods.borrow_and_update();
            let sources = Sources {
                services: services.objects.clone(),
                slices: slices.objects.clone(),
                pods: pods.objects.clone(),
            };
            (
                sources,
                services.failure.is_some() || slices.failure.is_some() || pods.failure.is_some(),
            )
        };
        let changes = inventory.update(sources);
        let mut state = listing.state.lock();
        state.is_stale = is_stale;
        listing.apply(&mut state, changes);
    }
}

impl Listing {
    fn apply(&self, state: &mut State, changes: Vec<Change>) {
        let mut all = InstanceMap::clone(&self.all.watch().get());
        let mut services = ServiceSet::clone(&self.services.watch().get());
        let mut changed_services = HashSet::new();
        for Change {
            service,
            key,
            instance,
        } in changes
        {
            if all.get(&key) == instance.as_ref() {
                continue;
            }
            let instances = state.by_service.entry(service.clone()).or_default();
            if let Some(instance) = instance {
                all.insert(key.clone(), instance.clone());
                instances.insert(key, instance);
            } else {
                all.remove(&key);
                instances.remove(&key);
            }
            changed_services.insert(service);
        }
        PublishBatch::run(|batch| {
            for service in changed_services {
                let instances = Instances::from_iter(state.by_service[&service].values().cloned());
                if instances.is_empty() {
                    state.by_service.remove(&service);
                    services.remove(&service);
                } else if !services.contains_key(&service) {
                    services.insert(service.clone(), ());
                }
                batch.publish_key(&self.by_service, service, instances);
            }
            batch.publish(&self.services, services);
            batch.publish(&self.all, all);
        });
        if state.is_stale {
            self.by_service.mark_stale();
            self.services.mark_stale();
            self.all.mark_stale();
        } else {
            self.by_service.mark_fresh();
        }
    }

    /// Replaces or removes an instance of this process. `edit` gets the current one, if there is one.
    fn edit_own(
        &self,
        key: InstanceKey,
        edit: impl FnOnce(Option<&Instance>) -> Result<Option<Instance>>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        let old = self.all.watch().get().get(&key).cloned();
        if old.is_some() && !state.own.contains(&key) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "only Kubernetes can change an endpoint",
            ));
        }
        let new = edit(old.as_deref())?.map(Arc::new);
        if new.is_some() {
            state.own.insert(key.clone());
        } else {
            state.own.remove(&key);
        }
        let change = |listed: &Instance, instance| Change {
            service: served_by(listed),
            key: key.clone(),
            instance,
        };
        let removal = old.map(|old| change(&old, None));
        let addition = new.map(|new| change(&new, Some(new.clone())));
        self.apply(&mut state, removal.into_iter().chain(addition).collect());
        Ok(())
    }
}

/// Returns the service that `instance` takes calls for. A sidecar is listed under its application's name.
fn served_by(instance: &Instance) -> ServiceKey {
    let mut service = instance.service.key();
    let proxy = instance.service.proxy.as_ref();
    if let Some(name) = proxy.and_then(|proxy| proxy.destination_service_name.clone()) {
        service.name = name;
    }
    service
}

impl KubernetesCatalog {
    fn instances_where(
        &self,
        service: ServiceKey,
        is_wanted: fn(&Instance) -> bool,
    ) -> BoxFuture<'_, Result<Watch<Instances>>> {
        let all = self.listing.by_service.watch(service);
        let wanted = all.map(move |all| all.iter().filter(|it| is_wanted(it)).cloned().collect());
        Box::pin(ready(Ok(wanted)))
    }
}

impl Catalog for KubernetesCatalog {
    fn services(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        Box::pin(async move {
            Ok(self
                .service_set(scope)
                .await?
                .map(|set| set.keys().cloned().collect()))
        })
    }

    fn service_set(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<ServiceSet>>> {
        Box::pin(ready(Ok(
            if scope == Scope::new(Default::default(), None) {
                self.listing.services.watch()
            } else {
                Watch::fixed(ServiceSet::default())
            },
        )))
    }

    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        self.instances_where(service, |it| it.service.proxy.is_none())
    }

    fn mesh_instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        self.instances_where(service, |it| {
            it.service.connect.native || it.service.proxy.is_some()
        })
    }

    fn registry(&self) -> Option<&dyn Registry> {
        Some(self)
    }
}

/// Keeps this process's instances in memory. Nothing is written to Kubernetes.
impl Registry for KubernetesCatalog {
    fn register(&self, instance: Instance) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            if instance.service.key().scope() != Scope::new(Default::default(), None) {
                return Err(Error::new(
                    ErrorKind::Unsupported,
                    "this catalog has only the partition default",
                ));
            }
            self.listing
                .edit_own(instance.key(), |_| Ok(Some(instance)))
        })
    }

    fn deregister(&self, instance: InstanceKey) -> BoxFuture<'_, Result<()>> {
        Box::pin(ready(self.listing.edit_own(instance, |_| Ok(None))))
    }

    fn set_check(&self, instance: InstanceKey, check: Check) -> BoxFuture<'_, Result<()>> {
        Box::pin(ready(self.listing.edit_own(instance, |old| {
            let missing = || Error::new(ErrorKind::NotFound, "the instance is not registered");
            let mut instance = old.ok_or_else(missing)?.clone();
            instance.checks.retain(|other| other.id != check.id);
            instance.checks.push(check);
            Ok(Some(instance))
        })))
    }
}

impl fmt::Debug for KubernetesCatalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let instances = self.listing.all.watch().get().len();
        f.debug_struct("KubernetesCatalog")
            .field("instances", &instances)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for CatalogBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CatalogBuilder")
            .field("namespace", &self.namespace)
            .finish_non_exhaustive()
    }
}
