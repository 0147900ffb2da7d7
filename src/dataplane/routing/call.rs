//! What routing needs to know about one call.

use std::sync::Arc;

use crate::model::{
    ServiceKey,
    traffic::call_event::{CallEvent, CallEventCounts},
};

/// A TCP connection or an HTTP request that is looking for an endpoint.
#[derive(Default)]
pub(crate) struct Call<'a> {
    /// The service on whose behalf a proxy makes the call, or `None` for a workload's own call.
    pub(crate) caller: Option<&'a ServiceKey>,
    /// The hash of the call, if its service balances by one.
    pub(crate) hash_key: Option<u64>,
    /// The path of a request. It is empty for a TCP connection.
    pub(crate) path: &'a str,
    /// The counters for the call's retries, overflows and ejections.
    pub(crate) events: Option<&'a Arc<CallEventCounts>>,
}

impl Call<'_> {
    pub(crate) fn count(&self, event: CallEvent) {
        if let Some(events) = self.events {
            events.record(event);
        }
    }
}
