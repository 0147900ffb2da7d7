//! The [`Dns`] trait, which resolves the host names of instances and gateways.

use std::net::IpAddr;

use crate::runtime::{BoxFuture, error::Result};

/// Turns host names into addresses, in place of the system's resolver.
///
/// It is asked for every new connection, so any caching is its own.
pub trait Dns: Send + Sync + 'static {
    /// The addresses of `host`, in the order in which to try them.
    fn look_up(&self, host: String) -> BoxFuture<'_, Result<Vec<IpAddr>>>;
}
