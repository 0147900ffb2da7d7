//! Guards that mark a connection or request as in progress for as long as they are held.

use std::sync::Arc;

use super::pool::Http2Connection;
use crate::{dataplane::routing::backend::LoadGuard, runtime::lifecycle::DrainGuard};

/// Marks work in progress. It keeps the workload running, and a graceful shutdown waits for it.
pub(crate) struct WorkGuard {
    pub(crate) _workload: Arc<dyn Send + Sync>,
    pub(crate) _drain: DrainGuard,
}

/// The guards of an outbound request, which are held until its response body ends.
pub(crate) struct InFlightRequest {
    pub(crate) _work: Option<WorkGuard>,
    /// Occupies one stream of a pooled HTTP/2 connection.
    pub(crate) _http2_stream: Option<Http2Connection>,
    /// Counts the request towards its endpoint's load, for least-request balancing.
    pub(crate) _load: Option<LoadGuard>,
}
