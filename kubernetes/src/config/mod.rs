//! [`KubernetesConfig`]. `resource` converts each custom resource, `scope` keeps it within its namespace, and
//! `selection` decides which count.

pub(crate) mod resource;
pub(crate) mod scope;
pub(crate) mod selection;

use std::{collections::HashSet, future::ready, sync::Arc};

use futures_util::future::try_join_all;
use kube::Client;
use meshpact::{
    Result, Watch,
    model::{ConfigEntry, ConfigKey, ConfigKind, Partition},
    parts::{BoxFuture, Config, EntryMap, Lifecycle, Publisher, StopOnDrop},
};

use self::{
    resource::{API_VERSION, ENTRY_KINDS, Resource},
    selection::{Selection, export_all, exported_services},
};
use crate::collection::{Collection, Source, any_changed, api_resource};

/// A read-only [`Config`] of Consul's custom resources, such as `ServiceIntentions` and `ExportedServices`.
/// Clones are cheap.
///
/// A resource applies to the services of its own namespace, and is invalid if it exports, protects or routes to
/// another's. Only the resources in the *admin namespace* may do that, or be of the kinds that apply to the
/// whole mesh: `Mesh`, `ProxyDefaults` and `SamenessGroup`.
///
/// If a resource becomes invalid, its last valid version stays in force. If it has never been valid, the
/// calls that depend on it fail. Each such problem is logged, but only the controller writes a status.
///
/// While the API server is away, the config keeps its entries, and its watches are stale. It needs the
/// resource definitions from the Helm chart, and the permissions `list` and `watch` on the resources.
#[derive(Clone, Debug)]
pub struct KubernetesConfig {
    entries: Watch<EntryMap>,
    _tasks: Arc<StopOnDrop>,
}

/// A copy of the resources of every kind that stands for a config entry.
#[derive(Clone)]
pub(crate) struct Resources {
    collections: Vec<Collection<Resource>>,
    admin_namespace: String,
}

impl Resources {
    pub(crate) async fn watch(
        client: &Client,
        admin_namespace: &str,
        lifecycle: &Lifecycle,
    ) -> Result<Self> {
        let watches = ENTRY_KINDS.map(|(kind, plural, _)| {
            let admin_namespace = admin_namespace.to_owned();
            let extract = move |object, previous: Option<&_>| {
                Resource::extract(object, previous, &admin_namespace)
            };
            Source::new(client, &api_resource(API_VERSION, kind, plural), None)
                .watch(extract, lifecycle)
        });
        Ok(Self {
            collections: try_join_all(watches).await?,
            admin_namespace: admin_namespace.into(),
        })
    }

    /// Selects from the current resources, and marks them as seen.
    pub(crate) fn select(&mut self) -> Selection {
        let mut resources = Vec::new();
        let mut stale_kinds = Vec::new();
        for (collection, (.., kind)) in self.collections.iter_mut().zip(ENTRY_KINDS) {
            let snapshot = collection.borrow_and_update();
            resources.extend(snapshot.objects.values().cloned());
            stale_kinds.extend(snapshot.failure.as_ref().map(|_| kind));
        }
        Selection {
            stale_kinds,
            ..Selection::new(resources, &self.admin_namespace)
        }
    }

    pub(crate) async fn changed(&mut self) {
        any_changed(&mut self.collections).await;
    }

    #[cfg(feature = "program")]
    pub(crate) fn has_changed(&self) -> bool {
        self.collections
            .iter()
            .any(|it| it.has_changed().unwrap_or(false))
    }
}

impl KubernetesConfig {
    /// Lists the resources of every namespace, and keeps watching them until the last clone is dropped.
    ///
    /// # Errors
    ///
    /// Fails with `NotFound` if a resource definition is missing, `Denied` if a permission is missing, and
    /// `Unavailable` if the API server cannot be reached.
    pub async fn watch(client: Client, admin_namespace: &str) -> Result<Self> {
        let (lifecycle, stop_on_drop) = Lifecycle::new(None);
        let mut resources = Resources::watch(&client, admin_namespace, &lifecycle).await?;
        let mut logged = HashSet::new();
        let publisher = Publisher::new(entries_of(resources.select(), &mut logged));
        let entries = publisher.watch();
        lifecycle.spawn(async move {
            loop {
                resources.changed().await;
                let selection = resources.select();
                let is_stale = !selection.stale_kinds.is_empty();
                publisher.publish(entries_of(selection, &mut logged));
                if is_stale {
                    publisher.mark_stale();
                }
            }
        });
        Ok(Self {
            entries,
            _tasks: Arc::new(stop_on_drop),
        })
    }
}

/// Returns the entries that are in force. Logs each problem that is not in `logged`, and updates that set.
fn entries_of(selection: Selection, logged: &mut HashSet<String>) -> EntryMap {
    let selected = selection.entries.values().chain(&selection.exports);
    let invalid = selected.filter_map(|resource| Some((resource, resource.entry.as_ref().err()?)));
    let refused = selection
        .refused
        .iter()
        .map(|(resource, error)| (resource, error));
    let problems = invalid.chain(refused).map(|(resource, error)| {
        let header = &resource.header;
        format!(
            "{} {}/{} is not in force: {error}",
            header.api.kind, header.namespace, header.name
        )
    });
    let mut problems: HashSet<_> = problems.collect();
    let exports = selection
        .exports
        .iter()
        .filter_map(|it| it.last_valid.as_ref());
    let exports = export_all(exports.flat_map(exported_services)).unwrap_or_else(|error| {
        problems.insert(format!("nothing is exported: {error}"));
        None
    });
    for problem in problems.difference(logged) {
        tracing::warn!("{problem}");
    }
    *logged = problems;

    let entries = selection.entries.into_iter().filter_map(|(key, resource)| {
        let placeholder =
            || ConfigEntry::unusable(key, &resource.entry.as_ref().err()?.to_string()).ok();
        resource.last_valid.clone().or_else(placeholder)
    });
    entries
        .chain(exports)
        .map(|entry| (entry.key().clone(), entry))
        .collect()
}

impl Config for KubernetesConfig {
    fn entries(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> BoxFuture<'_, Result<Watch<Vec<ConfigEntry>>>> {
        let is_wanted = move |key: &ConfigKey| key.kind() == kind && *key.partition() == partition;
        let wanted = self.entries.map(move |all| {
            all.values()
                .filter(|it| is_wanted(it.key()))
                .cloned()
                .collect()
        });
        Box::pin(ready(Ok(wanted)))
    }

    fn entry(&self, key: ConfigKey) -> BoxFuture<'_, Result<Watch<Option<ConfigEntry>>>> {
        Box::pin(ready(Ok(self
            .entries
            .map(move |all| all.get(&key).cloned()))))
    }
}
