//! The switch with which an application says whether it is ready for traffic.

use std::sync::Arc;

use crate::runtime::watch::{Publisher, Watch};

/// Says whether an application is ready for traffic. Pass it to
/// [`ListenerBuilder::readiness`](crate::ListenerBuilder::readiness). Clones share their value, and
/// the default is "not ready".
#[derive(Clone, Debug)]
pub struct Readiness(Arc<Publisher<bool>>);

impl Readiness {
    /// Creates a switch that is set to `is_ready`.
    pub fn new(is_ready: bool) -> Self {
        Self(Arc::new(Publisher::new(is_ready)))
    }

    /// Sets the value, which the listener reports to the catalog as its instance's health. This
    /// does not wait for that report, and cannot fail: the listener keeps trying until the catalog
    /// has the latest value.
    pub fn set(&self, is_ready: bool) {
        self.0.publish(is_ready);
    }

    /// Returns a watch of the value.
    pub fn watch(&self) -> Watch<bool> {
        self.0.watch()
    }
}

impl Default for Readiness {
    fn default() -> Self {
        Self::new(false)
    }
}

impl From<&Readiness> for Watch<bool> {
    fn from(readiness: &Readiness) -> Self {
        readiness.watch()
    }
}
