//! Guards that mark a connection or request as in progress for as long as they are held.

use std::sync::Arc;

use crate::{
    dataplane::routing::{backend::LoadGuard, breaker::BreakerSlot},
    runtime::lifecycle::DrainGuard,
};

/// Marks work in progress. It keeps the workload running, and a graceful shutdown waits for it.
pub(crate) struct WorkGuard {
    pub(crate) _workload: Arc<dyn Send + Sync>,
    pub(crate) _drain: DrainGuard,
}

/// The guards of an outbound request, which are held until its response body ends.
pub(crate) struct InFlightRequest {
    pub(crate) _work: WorkGuard,
    /// Counts the request against its upstream's `MaxConcurrentRequests`, if that is set.
    pub(crate) _slot: Option<BreakerSlot>,
    /// Counts the request towards its endpoint's load, if the balancing policy needs that.
    pub(crate) _load: Option<LoadGuard>,
}
