//! The [`DnsSource`] trait, which supplies the catalog data for DNS responses.

use std::sync::Arc;

use crate::{
    model::{Datacenter, Node, Partition, ServiceKey, instance::Instances},
    runtime::{BoxFuture, error::Result},
    server::node::auth::authorizer::Authorizer,
};

/// Supplies the catalog data for DNS responses. A server reads its own tables. An agent reads its
/// copy of the catalog.
pub(crate) trait DnsSource: Send + Sync {
    fn datacenter(&self) -> &Datacenter;

    /// Returns the authorizer for this node's DNS token.
    fn dns_authorizer(&self) -> BoxFuture<'_, Result<Authorizer>>;

    fn node<'a>(
        &'a self,
        partition: &'a Partition,
        name: &'a str,
    ) -> BoxFuture<'a, Result<Option<Arc<Node>>>>;

    /// Returns the instances of `service`. If `mesh` is true, returns the instances that accept
    /// mTLS for the service instead.
    fn instances(&self, service: ServiceKey, mesh: bool) -> BoxFuture<'_, Result<Arc<Instances>>>;
}
