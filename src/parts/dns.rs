//! The [`Dns`] trait, which resolves the host names of instances and gateways.

use std::net::IpAddr;

use crate::runtime::{BoxFuture, error::Result};

/// A DNS resolver that replaces the system resolver.
///
/// The mesh resolves the host name again for every new connection and caches nothing, so any
/// caching is up to the implementation. IP address literals are never passed to the resolver.
pub trait Dns: Send + Sync + 'static {
    /// Resolves `host`, which has no port, to IP addresses in the order in which they should be
    /// tried.
    ///
    /// An error or an empty list fails the connection attempt. The mesh may drop the future when
    /// its connect timeout expires.
    ///
    /// # Errors
    ///
    /// Fails with `Unavailable` if the name cannot be resolved.
    fn look_up(&self, host: String) -> BoxFuture<'_, Result<Vec<IpAddr>>>;
}
