//! The parts of the HTTP API that servers and agents share. `gate` authorises every request.

pub(crate) mod agent;
pub(crate) mod bearer;
pub(crate) mod blocking;
pub(crate) mod body;
pub(crate) mod gate;
pub(crate) mod node_tokens;
mod other_users;
pub(crate) mod render;
pub(crate) mod reply;
pub(crate) mod request;
pub(crate) mod role;
pub(crate) mod routes;
pub(crate) mod rules;
pub(crate) mod selection;

use std::{ops::Deref, sync::Arc};

use self::{blocking::QueryCache, body::BodyPermits, role::NodeRole};
use super::{
    auth::authorizer::Authorizer,
    registry::{LocalRegistry, partitions::LocalRegistries},
};
use crate::{
    cluster::catalog::{
        nodes::{LiveNode, NodeView},
        stored::StoredCatalog,
    },
    mesh::Mesh,
    model::{Partition, metrics::Metrics},
    runtime::{
        error::{Result, ensure},
        lifecycle::Lifecycle,
    },
};

/// What a handler works with: the partition that the request names, and the rights of its token. Only
/// the gate hands one out.
#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) mesh: Mesh,
    pub(crate) rights: Authorizer,
    /// The index since which the caller has had them.
    pub(crate) rights_since: u64,
    /// Whether it has shown no token with rights, where there are ACLs. Strangers have bounds of their own.
    pub(crate) is_unauthenticated: bool,
    pub(crate) shared: Arc<ApiShared>,
}

pub(crate) struct ApiShared {
    node: NodeContext,
    query_cache: QueryCache,
    body_permits: BodyPermits,
}

/// The server or agent that answers.
pub(crate) struct NodeContext {
    /// The cluster's at a server. At an agent it holds that node alone.
    pub(crate) catalog: Arc<StoredCatalog>,
    pub(crate) agents: Arc<LocalRegistries>,
    pub(crate) role: Arc<dyn NodeRole>,
    pub(crate) port: u16,
    pub(crate) metrics: Metrics,
    pub(crate) lifecycle: Lifecycle,
}

impl Api {
    /// The context from which each request's own is derived. It has no rights.
    pub(crate) fn new(mesh: &Mesh, node: NodeContext) -> Self {
        let query_cache = QueryCache::new(mesh.limits().max_waiting_queries);
        let shared = Arc::new(ApiShared {
            node,
            query_cache,
            body_permits: BodyPermits::default(),
        });
        let background = shared.clone();
        shared.node.lifecycle.spawn(async move {
            background
                .query_cache
                .expire_idle_queries(&background.node.catalog.replica)
                .await
        });
        Self {
            mesh: mesh.clone(),
            rights: Authorizer::none(),
            rights_since: 0,
            is_unauthenticated: true,
            shared,
        }
    }

    /// For the partition that a body names, if it names one.
    pub(crate) fn narrowed(self, body_partition: &Partition) -> Result<Self> {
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
            mesh: self.mesh.holding(body_partition),
            ..self
        })
    }

    pub(crate) fn partition(&self) -> &Partition {
        self.mesh.partition_name()
    }

    /// This node. Reading it starts no agent for the partition.
    fn own_node(&self) -> LiveNode<'_> {
        self.catalog.node(self.partition(), &self.agents.node.name)
    }

    fn own_node_view(&self) -> Arc<Option<NodeView>> {
        self.catalog
            .watch_node(self.partition(), &self.agents.node.name)
            .get()
    }

    fn registry(&self) -> Result<Arc<LocalRegistry>> {
        self.agents.get_or_start(self.partition())
    }
}

impl Deref for Api {
    type Target = NodeContext;

    fn deref(&self) -> &NodeContext {
        &self.shared.node
    }
}
