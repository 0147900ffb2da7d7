//! The [`Intentions`] trait, which says who may call a service.

use crate::{
    model::ServiceKey,
    policy::intentions::policy::Policy,
    runtime::{BoxFuture, error::Result, watch::Watch},
};

/// Where intentions come from.
pub trait Intentions: Send + Sync + 'static {
    /// Everything that decides who may call `destination`. Make it with [`Policy::new`].
    fn policy(&self, destination: ServiceKey) -> BoxFuture<'_, Result<Watch<Policy>>>;
}
