//! Guards that mark a connection or request as in progress for as long as they are held.

use std::sync::Arc;

use super::pool::Http2Connection;
use crate::{dataplane::routing::backend::LoadGuard, runtime::lifecycle::DrainGuard};

/// Work in progress: it keeps the workload running, and holds up a drain.
pub(crate) struct WorkGuard {
    pub(crate) _workload: Arc<dyn Send + Sync>,
    pub(crate) _drain: DrainGuard,
}

/// A call whose answer is still arriving.
pub(crate) struct InFlightRequest {
    pub(crate) _work: Option<WorkGuard>,
    pub(crate) _http2_stream: Option<Http2Connection>,
    pub(crate) _load: Option<LoadGuard>,
}
