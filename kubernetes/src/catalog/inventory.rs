//! Turns Services, EndpointSlices and pods into instances. No I/O.
//!
//! Only the endpoints that a change touches are converted again, so its cost does not grow with the cluster.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use meshpact::model::{
    self, Health, Instance, InstanceKey, Locality, Node, Scope, ServiceAddress, ServiceKey,
};

use super::objects::{Endpoint, Pod, Service, Slice};
use crate::collection::{ObjectKey, Objects};

/// An instance that is new, has changed or is gone.
pub(super) struct Change {
    pub(super) service: ServiceKey,
    pub(super) key: InstanceKey,
    pub(super) instance: Option<Arc<Instance>>,
}

/// One version of all the objects.
#[derive(Default)]
pub(super) struct Sources {
    pub(super) services: Objects<Service>,
    pub(super) slices: Objects<Slice>,
    pub(super) pods: Objects<Pod>,
}

/// The slices that list one endpoint, by name, each with the endpoint's position in it. There are several for
/// a pod with both address families, and for an endpoint that is moving between slices.
type Listings = BTreeMap<String, (Arc<Slice>, usize)>;

pub(super) struct Inventory {
    node: Arc<Node>,
    region: String,
    sources: Sources,
    /// The endpoints of each Service, by name.
    endpoints: HashMap<ObjectKey, BTreeMap<String, Listings>>,
}

impl Inventory {
    pub(super) fn new(node: Node, region: String) -> Self {
        Self {
            node: Arc::new(node),
            region,
            sources: Sources::default(),
            endpoints: HashMap::new(),
        }
    }

    /// Adopts `sources`, and returns the instances that may differ because of that.
    pub(super) fn update(&mut self, sources: Sources) -> Vec<Change> {
        let old = std::mem::replace(&mut self.sources, sources);
        let mut touched = BTreeSet::new();
        for change in self.sources.slices.changes_since(&old.slices) {
            let slice_name = &change.key.name;
            for (slice, is_new) in [(change.old, false), (change.new, true)] {
                let Some(slice) = slice else { continue };
                let service = ObjectKey::new(&change.key.namespace, &slice.service);
                let endpoints = self.endpoints.entry(service.clone()).or_default();
                for (position, endpoint) in slice.endpoints.iter().enumerate() {
                    let listings = endpoints.entry(endpoint.name.clone()).or_default();
                    if is_new {
                        listings.insert(slice_name.clone(), (slice.clone(), position));
                    } else {
                        listings.remove(slice_name);
                    }
                    if listings.is_empty() {
                        endpoints.remove(&endpoint.name);
                    }
                    touched.insert((service.clone(), endpoint.name.clone()));
                }
                if endpoints.is_empty() {
                    self.endpoints.remove(&service);
                }
            }
        }
        for change in self.sources.services.changes_since(&old.services) {
            let names = self
                .endpoints
                .get(change.key)
                .into_iter()
                .flat_map(BTreeMap::keys);
            touched.extend(names.map(|name| (change.key.clone(), name.clone())));
        }
        for change in self.sources.pods.changes_since(&old.pods) {
            for pod in change.old.into_iter().chain(change.new) {
                let service = ObjectKey::new(&change.key.namespace, &pod.service);
                touched.insert((service, change.key.name.clone()));
            }
        }
        let changes = touched
            .iter()
            .map(|(service, name)| self.change(service, name));
        changes.flatten().collect()
    }

    /// Returns the current state of the endpoint `name`, or `None` if the mesh cannot name its Service.
    fn change(&self, object: &ObjectKey, name: &str) -> Option<Change> {
        let scope = Scope::new(Default::default(), None);
        let service = scope.service(object.namespace.parse().ok()?, object.name.parse().ok()?);
        // A Service's name has no dot, so no two endpoints get the same ID.
        let id = format!("{}.{name}", object.name);
        let key = InstanceKey::new(
            service.scope(),
            &self.node.name,
            service.namespace.clone(),
            &id,
        );
        let mut registration = model::Service::new(service.name.clone());
        registration.id = id;
        registration.namespace = service.namespace.clone();
        Some(Change {
            service,
            key,
            instance: self.instance(object, name, registration).map(Arc::new),
        })
    }

    fn instance(
        &self,
        object: &ObjectKey,
        name: &str,
        mut registration: model::Service,
    ) -> Option<Instance> {
        let service = self.sources.services.get(object)?;
        let listings = self.endpoints.get(object)?.get(name)?;
        let listings = || {
            listings
                .values()
                .map(|(slice, position)| (slice, &slice.endpoints[*position]))
        };
        let is_secondary = |endpoint: &Endpoint| endpoint.address.is_ipv6() != service.prefers_ipv6;
        let (slice, primary) = listings().min_by_key(|(_, endpoint)| is_secondary(endpoint))?;
        let pod = self
            .sources
            .pods
            .get(&ObjectKey::new(&object.namespace, name));
        let mesh_pod = pod.filter(|pod| pod.service == object.name);

        let address = mesh_pod
            .and_then(|pod| pod.address)
            .unwrap_or(primary.address);
        registration.address = address.to_string();
        registration.port = match mesh_pod {
            Some(pod) => pod.mesh_port,
            None => slice.port(service.port.as_deref()),
        };
        // A caller cannot tell a sidecar from an application that embeds the library.
        registration.connect.native = mesh_pod.is_some();
        registration.locality = primary
            .zone
            .as_ref()
            .map(|zone| Locality::new(&self.region, zone));
        for (_, endpoint) in listings() {
            let mut address = ServiceAddress::default();
            address.address = endpoint.address.to_string();
            address.port = registration.port;
            let tag = if endpoint.address.is_ipv6() {
                "lan_ipv6"
            } else {
                "lan_ipv4"
            };
            registration.tagged_addresses.insert(tag.into(), address);
        }
        let is_ready = listings().all(|(_, endpoint)| endpoint.is_ready);
        let lacks_wanted_port = service.port.is_some() && registration.port == 0;
        let health = if is_ready && !lacks_wanted_port {
            Health::Passing
        } else {
            Health::Critical
        };
        Some(Instance::on_node(self.node.clone(), registration).with_health(health))
    }
}
