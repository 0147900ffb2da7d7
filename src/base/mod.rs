//! What every other folder stands on. Nothing here knows what a mesh is.

pub(crate) mod admission;
pub(crate) mod capacity;
pub(crate) mod clock;
pub(crate) mod error;
pub(crate) mod lifecycle;
pub(crate) mod limits;
pub(crate) mod secret;
pub(crate) mod watch;

use std::pin::Pin;

/// The future that the traits return, boxed so that they stay dyn-compatible.
///
/// Write `Box::pin(async move { … })` to make one.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Any error at all.
pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A future whose answer is already known.
pub(crate) fn ready<'a, T: Send + 'a>(value: T) -> BoxFuture<'a, T> {
    Box::pin(std::future::ready(value))
}
