//! What an agent follows under its own token: its partition's catalog, and its routing entries.
//!
//! The agent answers DNS and stale reads from this view, and during an outage all discovery. `catalog`
//! indexes the instances, and `stored` keeps them across a restart.

pub(super) mod catalog;
mod stored;

use std::{sync::Arc, time::Duration};

use self::catalog::{CatalogView, FoundInstances, LookupKey, ServiceView};
use super::{relay::decode_permissions, server_link::ServerLink};
use crate::{
    cluster::store::replica::Replica,
    feed::{items::Items, topic::Topic},
    model::{ConfigEntry, ConfigKey, ConfigKind, Namespace, Node, Partition, ServiceKey},
    policy::exports::routing::ROUTING_KINDS,
    remote::{
        Remote,
        feed::{TopicState, decode},
        request::ApiRequest,
    },
    runtime::{
        error::{ErrorKind, Result, error},
        secret::Secret,
        watch::{ByKey, Watch},
    },
    server::node::{
        api::feed::content::entry_key,
        auth::rules::{Level::Read, Resource},
    },
};

pub(super) struct AgentView {
    partition: Partition,
    /// The catalog, which is `None` until the agent has first received or loaded it, and while the
    /// servers refuse the agent's token.
    catalog: Watch<Option<CatalogView>>,
    by_service: Arc<ByKey<LookupKey, ServiceView>>,
    entries: Vec<(ConfigKind, Watch<TopicState>)>,
    /// The permissions of the agent's own token, which say how complete the view is.
    pub(super) permissions: Watch<TopicState>,
}

impl AgentView {
    /// Subscribes to the view. Until a server answers, it holds the catalog from the agent's store.
    pub(super) async fn open(remote: &Remote, replica: &Replica) -> Result<Self> {
        let feed = remote.feed();
        let partition = remote.partition_name();
        let (seed, stored_at) = stored::load(replica).await?.unzip();
        feed.freshness().set_stale_since(stored_at);
        let mut view = CatalogView::default();
        let mut seen = Items::default();
        let state = feed.subscribe(&Topic::Catalog(partition.clone()), None, seed);
        let catalog = state.map(move |state| {
            // A refusal is not an outage. The items would never be updated again.
            let is_refused = state
                .items()
                .is_err_and(|it| it.kind() == ErrorKind::Denied);
            let items = state.held.as_ref().filter(|_| !is_refused)?;
            view.update(&seen, items, state.index);
            seen = items.clone();
            Some(view.clone())
        });
        let subscribe = |kind| feed.subscribe(&Topic::Entries(kind, partition.clone()), None, None);
        let by_service = catalog.map(|view| {
            view.as_ref()
                .map(|view| view.by_service.clone())
                .unwrap_or_default()
        });
        Ok(Self {
            partition: partition.clone(),
            by_service: ByKey::new(by_service),
            catalog,
            entries: ROUTING_KINDS.map(|kind| (kind, subscribe(kind))).into(),
            permissions: feed.subscribe(&Topic::Permissions, None, None),
        })
    }

    /// Returns the catalog. Fails if there is none yet, or if `partition` is not the agent's.
    pub(super) fn catalog(&self, partition: &Partition) -> Result<CatalogView> {
        let catalog = Option::clone(&self.catalog.get()).filter(|_| *partition == self.partition);
        catalog.ok_or_else(|| {
            error!(
                Unavailable,
                "no server answers, and this agent has no cached copy of that partition's catalog"
            )
        })
    }

    pub(super) fn watch_catalog(&self) -> Watch<Option<CatalogView>> {
        self.catalog.clone()
    }

    /// Returns a watch that changes with the instances of one service.
    pub(super) fn watch_service(
        &self,
        service: &ServiceKey,
        mesh: bool,
    ) -> Watch<Option<ServiceView>> {
        self.by_service.watch(LookupKey::new(service, mesh))
    }

    /// Returns for how long the catalog has not been kept current, if it has not.
    pub(super) fn stale_for(&self) -> Option<Duration> {
        self.catalog
            .stale_for()
            .filter(|_| self.catalog.get().is_some())
    }

    /// Returns whether the view is current, and has every node and every service of `namespace`.
    pub(super) fn has_all_of(&self, partition: &Partition, namespace: &Namespace) -> bool {
        self.catalog(partition).is_ok()
            && self.stale_for().is_none()
            && self.may_read_all_of(partition, namespace) == Some(true)
    }

    /// Returns whether the agent's token may read every node and every service of `namespace`, or
    /// `None` if the agent does not know.
    pub(super) fn may_read_all_of(
        &self,
        partition: &Partition,
        namespace: &Namespace,
    ) -> Option<bool> {
        let authorizer = decode_permissions(&self.permissions.get())
            .ok()?
            .authorizer()
            .ok()?;
        let services = Resource::Service
            .in_partition(partition)
            .in_namespace(namespace.as_str());
        Some(
            authorizer.allows(Read, services)
                && authorizer.allows(Read, Resource::Node.in_partition(partition)),
        )
    }

    /// Returns the routing entry at `key`. The outer `None` means that the view lacks its kind.
    pub(super) fn entry(&self, key: &ConfigKey) -> Option<Option<ConfigEntry>> {
        let (_, state) = self.entries.iter().find(|(kind, _)| *kind == key.kind())?;
        let state = state.get();
        let items = state
            .items()
            .ok()
            .filter(|_| *key.partition() == self.partition)?;
        let entry = items
            .get(&entry_key(key))
            .map(|item| ConfigEntry::from_json(item.json()));
        entry.transpose().ok()
    }
}

impl ServerLink {
    /// Returns the instances of `service` that the agent's token may read. With `mesh`, returns the
    /// endpoints that accept mTLS for the service.
    pub(super) async fn look_up_service(
        &self,
        service: &ServiceKey,
        mesh: bool,
    ) -> Result<FoundInstances> {
        let missing = match self.view.catalog(&service.partition) {
            Ok(catalog) => return Ok(catalog.service(service, mesh)),
            Err(error) => error,
        };
        let found = self.fetch_service(service, mesh, None).await;
        found.map_err(|error| if error.is_transient() { missing } else { error })
    }

    /// Follows `service` under `token`, or else under the agent's own, and returns its instances.
    pub(super) async fn fetch_service(
        &self,
        service: &ServiceKey,
        mesh: bool,
        token: Option<&Secret>,
    ) -> Result<FoundInstances> {
        let topic = if mesh {
            Topic::MeshInstances(service.lowercased())
        } else {
            Topic::Instances(service.lowercased())
        };
        let state = self.relay(&topic, token, || None).await?;
        let current = state.get();
        let instances = decode::instances()(current.items()?)?;
        // Anyone can look up names that do not exist, and those must not take up room.
        if !instances.is_empty() {
            drop(self.lingering(&topic, token, state));
        }
        Ok(FoundInstances {
            instances,
            index: current.index.max(1),
        })
    }

    pub(super) async fn look_up_node(
        &self,
        partition: &Partition,
        name: &str,
    ) -> Result<Option<Arc<Node>>> {
        let catalog = self.view.catalog(partition);
        if catalog.is_ok() || self.is_offline() {
            return Ok(catalog?.node(name));
        }
        self.fetch_node(partition, name, None).await
    }

    /// Asks a server for a node, with `token` or else with the agent's own.
    pub(super) async fn fetch_node(
        &self,
        partition: &Partition,
        name: &str,
        token: Option<&Secret>,
    ) -> Result<Option<Arc<Node>>> {
        #[derive(serde::Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct NodeResponse {
            node: Arc<Node>,
        }

        let mut request = ApiRequest::get("/v1/catalog/node")
            .segment(name)
            .partition(partition);
        if token.is_some() {
            request = request.with_token(token.cloned());
        }
        let found = self
            .send_with_failover(request)
            .await?
            .decode::<Option<NodeResponse>>()?;
        Ok(found.map(|response| response.node))
    }

    /// Makes sure that the view of `service` is no older than `index`.
    ///
    /// Call this before relaying a response with that index, so that the client does not get older data
    /// if the agent then goes offline.
    pub(super) async fn refresh_if_older(&self, service: &ServiceKey, mesh: bool, index: u64) {
        if self
            .remote
            .feed()
            .read_consistent(|current| current < index)
        {
            self.catch_up().await;
        }
        if service.partition != self.view.partition {
            _ = self.look_up_service(service, mesh).await;
        }
    }
}
