//! The parts of the HTTP API that servers and agents share.
//!
//! - `routes` declares each route together with its ACL rule from `rules`.
//! - `gate` is the middleware that authorizes every request before its handler runs. It uses
//!   `request` to parse the query string, `bearer` to find the token, `body` to read the body, and
//!   `other_users` to restrict the machine's other users when there are no ACLs. `role` has the
//!   steps in which a server and an agent differ.
//! - `audit` logs the requests that change who has access.
//! - `agent`, `node_tokens` and `lifecycle` have the handlers under `/v1/agent`.
//! - `blocking` implements blocking queries, `index` numbers their results, and `query_cache` keeps
//!   their last results.
//! - `feed` serves the stream that keeps proxies and agents current.
//! - `selection` filters catalog results, `render` gives them Consul's JSON shapes, and `reply`
//!   builds the responses.

pub(crate) mod agent;
pub(crate) mod audit;
pub(crate) mod bearer;
pub(crate) mod blocking;
pub(crate) mod body;
pub(crate) mod feed;
pub(crate) mod gate;
pub(crate) mod index;
mod lifecycle;
pub(crate) mod node_tokens;
mod other_users;
mod query_cache;
pub(crate) mod render;
pub(crate) mod reply;
pub(crate) mod request;
pub(crate) mod role;
pub(crate) mod routes;
pub(crate) mod rules;
pub(crate) mod selection;

use std::{ops::Deref, sync::Arc};

use self::{
    audit::Audit,
    blocking::BlockingQueries,
    body::BodyPermits,
    feed::FeedServer,
    index::{IndexSource, Moment},
    role::NodeRole,
};
use super::{
    auth::authorizer::Authorizer,
    loader::Loader,
    registry::{LocalRegistry, partitions::LocalRegistries},
};
use crate::{
    cluster::catalog::{
        nodes::{NodeHandle, NodeView},
        stored::StoredCatalog,
    },
    mesh::Mesh,
    model::{Partition, metrics::Metrics},
    runtime::{
        error::{Result, ensure},
        lifecycle::Lifecycle,
    },
};

/// The context of a handler: the mesh partition that the request names, and the permissions of the
/// request's token. A handler can get an `Api` only from the `gate` middleware.
#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) mesh: Mesh,
    pub(crate) authorizer: Authorizer,
    /// The source of the indexes of this request's blocking query.
    pub(crate) index_source: IndexSource,
    /// The moment since which the client has had its current permissions. A change of permissions
    /// can change a result, so a blocking query returns at least the index of this moment, unless
    /// the result has its own modify index.
    pub(crate) permissions_since: Moment,
    /// Whether ACLs are on and the request has no token, or a token without permissions. Such
    /// requests have separate limits, so that they cannot crowd out authenticated requests.
    pub(crate) is_unauthenticated: bool,
    pub(crate) audit: Audit,
    pub(crate) shared: Arc<ApiShared>,
}

/// The state that all requests share.
pub(crate) struct ApiShared {
    node: NodeContext,
    blocking: BlockingQueries,
    body_permits: BodyPermits,
}

/// The state of the server or agent that is serving the API.
pub(crate) struct NodeContext {
    /// On a server, the cluster's catalog. On an agent, a catalog of the agent's own node only.
    pub(crate) catalog: Arc<StoredCatalog>,
    /// The services and checks that are registered on this node, by partition.
    pub(crate) registries: Arc<LocalRegistries>,
    pub(crate) role: Arc<dyn NodeRole>,
    pub(crate) loader: Arc<Loader>,
    pub(crate) feed: FeedServer,
    pub(crate) default_index_source: IndexSource,
    /// The port that this node reports as a cluster member.
    pub(crate) port: u16,
    pub(crate) metrics: Metrics,
    pub(crate) lifecycle: Lifecycle,
}

impl Api {
    /// Creates the base context, which denies everything. The `gate` middleware derives each
    /// request's context from it.
    pub(crate) fn new(mesh: &Mesh, node: NodeContext) -> Self {
        let blocking = BlockingQueries::new(mesh.limits().max_waiting_queries);
        let shared = Arc::new(ApiShared {
            node,
            blocking,
            body_permits: BodyPermits::default(),
        });
        let background = shared.clone();
        shared.node.lifecycle.spawn(async move {
            background
                .blocking
                .cache
                .expire_idle_queries(
                    &background.node.catalog.replica,
                    background.node.default_index_source,
                )
                .await
        });
        let api = Self {
            mesh: mesh.clone(),
            authorizer: Authorizer::deny_all(),
            index_source: shared.node.default_index_source,
            permissions_since: Moment::default(),
            is_unauthenticated: true,
            audit: Audit::default(),
            shared,
        };
        let background = api.clone();
        api.lifecycle
            .spawn(async move { background.feed.run(&background).await });
        api
    }

    /// Returns this context, moved to `partition`.
    pub(crate) fn in_partition(&self, partition: &Partition) -> Self {
        Self {
            mesh: self.mesh.in_partition(partition),
            ..self.clone()
        }
    }

    /// Switches to `body_partition`, which is usually the partition that the request's body names.
    /// The default partition counts as "not specified". Fails if this context is already in a
    /// different partition that is not the default.
    pub(crate) fn with_body_partition(self, body_partition: &Partition) -> Result<Self> {
        let query_partition = self.mesh.partition_name();
        let is_consistent = query_partition.is_default()
            || body_partition.is_default()
            || query_partition == body_partition;
        ensure!(
            is_consistent,
            Invalid.at("Partition"),
            "differs from the query's {query_partition}"
        );
        Ok(Self {
            mesh: self.mesh.for_partition_or_own(body_partition),
            ..self
        })
    }

    pub(crate) fn partition(&self) -> &Partition {
        self.mesh.partition_name()
    }

    /// Returns this node's entry in the catalog. Unlike [`registry`](Self::registry), this does not
    /// start a registry for the partition.
    fn own_node(&self) -> NodeHandle<'_> {
        self.catalog
            .node(self.partition(), &self.registries.node.name)
    }

    /// Returns a snapshot of this node with all its services and checks in the request's partition.
    fn own_node_view(&self) -> Arc<Option<NodeView>> {
        self.catalog
            .watch_node(self.partition(), &self.registries.node.name)
            .get()
    }

    /// Returns this node's registry for the request's partition, and starts it if necessary.
    fn registry(&self) -> Result<Arc<LocalRegistry>> {
        self.registries.get_or_start(self.partition())
    }
}

impl Deref for Api {
    type Target = NodeContext;

    fn deref(&self) -> &NodeContext {
        &self.shared.node
    }
}
