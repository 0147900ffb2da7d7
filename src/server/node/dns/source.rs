//! Where DNS answers come from.

use std::sync::Arc;

use crate::{
    model::{Datacenter, Node, Partition, ServiceKey, instance::Instances},
    runtime::{BoxFuture, error::Result},
    server::node::auth::authorizer::Authorizer,
};

/// A server answers from its own tables. An agent asks the servers, or uses its last view while they are unreachable.
pub(crate) trait DnsSource: Send + Sync {
    fn datacenter(&self) -> &Datacenter;

    /// The rights of this node's DNS token.
    fn dns_rights(&self) -> BoxFuture<'_, Result<Authorizer>>;

    fn node<'a>(
        &'a self,
        partition: &'a Partition,
        name: &'a str,
    ) -> BoxFuture<'a, Result<Option<Arc<Node>>>>;

    /// The instances of `service`, or if `mesh` is true the instances that accept mTLS for it.
    fn instances(&self, service: ServiceKey, mesh: bool) -> BoxFuture<'_, Result<Arc<Instances>>>;
}
