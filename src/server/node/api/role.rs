//! What the shared routes need from the server or the agent that runs them.

use std::time::Duration;

use super::{bearer::Bearer, gate::PendingRequest, reply::Reply};
use crate::{
    model::Partition,
    runtime::{BoxFuture, error::Result, secret::Secret},
    server::node::auth::{authorizer::Authorizer, node_tokens::TokenUse},
};

pub(crate) trait NodeRole: Send + Sync {
    fn is_server(&self) -> bool;

    fn is_leader(&self) -> bool;

    /// How long this node has been out of touch with the store or with the servers, if it is.
    fn stale_for(&self) -> Option<Duration>;

    /// The partition whose `agent` rules guard this process's metrics and settings.
    fn home_partition(&self) -> Partition;

    /// The rights that a request acts with. With ACLs, a request for a route that is open to anyone gets none.
    fn rights_of<'a>(
        &'a self,
        bearer: &'a Bearer,
        is_open_route: bool,
    ) -> BoxFuture<'a, Result<Authorizer>>;

    /// Answers a read. A query that waits must not be answered with rights that it has lost meanwhile.
    fn read<'a>(&'a self, request: &'a PendingRequest) -> BoxFuture<'a, Reply>;

    /// Carries out a write, and whatever has to follow it before it is acknowledged.
    fn write<'a>(&'a self, request: &'a PendingRequest) -> BoxFuture<'a, Reply>;

    /// Sets or unsets this node's default or DNS token.
    fn set_node_token(
        &self,
        token_use: TokenUse,
        secret: Option<Secret>,
    ) -> BoxFuture<'_, Result<()>>;
}
