//! The [`Intentions`] trait, which says who may call a service.

use crate::{
    model::ServiceKey,
    policy::intentions::policy::Policy,
    runtime::{BoxFuture, error::Result, watch::Watch},
};

/// A source of intentions: the rules that say which callers may reach each service.
///
/// A custom implementation also supplies the default action, in place of
/// [`ClusterBuilder::default_policy`](crate::ClusterBuilder::default_policy). A cluster that has a
/// custom implementation refuses writes of `service-intentions` entries, because they would have no
/// effect. To add to the built-in intentions instead, use
/// [`wrap_intentions`](crate::ClusterBuilder::wrap_intentions).
///
/// # Errors
///
/// A read method fails only if it cannot supply a first value: with `Unavailable` if the backend is
/// unreachable, or `Denied` if the backend refuses this process.
pub trait Intentions: Send + Sync + 'static {
    /// Watches the complete authorisation policy for calls to `destination`.
    ///
    /// Build each value with [`Policy::new`]. For a service without intentions, return a policy
    /// that has only the default action rather than an error.
    ///
    /// The mesh keeps the watch and does not call this method for each connection, so publish every
    /// later change through the watch's [`Publisher`](crate::parts::Publisher). A new policy also
    /// applies to open connections, and closes the connections that it denies.
    fn policy(&self, destination: ServiceKey) -> BoxFuture<'_, Result<Watch<Policy>>>;
}
