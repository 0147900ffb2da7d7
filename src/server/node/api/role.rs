//! The [`NodeRole`] trait, through which the shared routes call the server or agent that runs them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{bearer::Bearer, gate::PendingRequest, reply::Reply};
use crate::{
    consul_api::acl::Token,
    model::{ConfigEntry, Partition},
    runtime::{BoxFuture, error::Result, ready, secret::Secret},
    server::node::auth::{authorizer::Authorizer, node_tokens::TokenUse},
};

/// The steps of request handling in which a server and an agent differ.
pub(crate) trait NodeRole: Send + Sync {
    fn is_server(&self) -> bool;

    fn is_leader(&self) -> bool;

    /// Returns how far out of date this node's data may be, because a server cannot reach the store
    /// or an agent cannot reach the servers. Returns `None` while the data is current.
    fn stale_for(&self) -> Option<Duration>;

    /// Returns the partition whose `agent` ACL rules control access to this process's metrics and
    /// settings.
    fn home_partition(&self) -> Partition;

    /// Resolves the request's token. `is_open_route` is true for a route that needs no token. If
    /// ACLs are on, a request for such a route gets an authorizer that denies everything.
    fn authorizer_for<'a>(
        &'a self,
        bearer: &'a Bearer,
        is_open_route: bool,
    ) -> BoxFuture<'a, Result<Authorizer>>;

    /// Handles a read request. A blocking query must not return data under permissions that its
    /// token lost while the query was waiting.
    fn read<'a>(&'a self, request: &'a PendingRequest) -> BoxFuture<'a, Reply>;

    /// Handles a write request, including any follow-up work that must finish before the write is
    /// acknowledged.
    fn write<'a>(&'a self, request: &'a PendingRequest) -> BoxFuture<'a, Reply>;

    /// Returns the token that a request acts with, for the audit log, or `None` if it is not known.
    fn token_of<'a>(&'a self, bearer: &'a Bearer) -> BoxFuture<'a, Option<Token>>;

    /// Fails with `Denied` unless `secret` belongs to a valid token.
    fn check_token_exists<'a>(&'a self, secret: &'a Secret) -> BoxFuture<'a, Result<()>>;

    /// Sets the ACL token that this node uses for DNS queries, or its default token for requests
    /// that carry none. `token_use` says which one, and a `secret` of `None` unsets it.
    fn store_node_token(
        &self,
        token_use: TokenUse,
        secret: Option<Secret>,
    ) -> BoxFuture<'_, Result<()>>;

    /// Writes those of the config entries from this node's files that have never been loaded.
    fn seed_entries<'a>(&'a self, entries: &'a [ConfigEntry]) -> BoxFuture<'a, Result<()>>;

    /// Sends an agent's reloaded services to the servers.
    /// Returns the reason for each service that the servers refuse to list, by its ID.
    fn sync_after_reload(&self) -> BoxFuture<'_, BTreeMap<String, String>> {
        ready(BTreeMap::new())
    }

    /// Removes an agent's node from the cluster, and ends the agent's heartbeats for good.
    fn leave(&self) -> BoxFuture<'_, Result<()>> {
        ready(Ok(()))
    }

    /// Keeps an agent from leaving the cluster when it shuts down.
    fn stay_after_shutdown(&self) {}
}
