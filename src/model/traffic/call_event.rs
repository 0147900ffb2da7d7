//! The things that a caller does to protect itself or its upstream, as metrics name them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A retry, a refusal by a circuit breaker, or an ejection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallEvent {
    Retry,
    ConnectionOverflow,
    PendingOverflow,
    RequestOverflow,
    RetryOverflow,
    UnreachableEjection,
    ErrorEjection,
    LatencyEjection,
}

impl CallEvent {
    const ALL: [Self; 8] = [
        Self::Retry,
        Self::ConnectionOverflow,
        Self::PendingOverflow,
        Self::RequestOverflow,
        Self::RetryOverflow,
        Self::UnreachableEjection,
        Self::ErrorEjection,
        Self::LatencyEjection,
    ];

    /// Returns the name and the help text of the metric that counts the event.
    pub(crate) fn metric(self) -> (&'static str, &'static str) {
        match self {
            Self::Retry => ("retries_total", "Requests that were sent again."),
            Self::ConnectionOverflow
            | Self::PendingOverflow
            | Self::RequestOverflow
            | Self::RetryOverflow => (
                "overflows_total",
                "Calls and retries that a limit of the caller prevented.",
            ),
            Self::UnreachableEjection | Self::ErrorEjection | Self::LatencyEjection => (
                "ejections_total",
                "Times that an endpoint was taken out of the load balancing.",
            ),
        }
    }

    /// Returns the label that tells the event from the others in its metric.
    pub(crate) fn label(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Retry => None,
            Self::ConnectionOverflow => Some(("limit", "connections")),
            Self::PendingOverflow => Some(("limit", "pending_requests")),
            Self::RequestOverflow => Some(("limit", "concurrent_requests")),
            Self::RetryOverflow => Some(("limit", "retry_budget")),
            Self::UnreachableEjection => Some(("reason", "unreachable")),
            Self::ErrorEjection => Some(("reason", "errors")),
            Self::LatencyEjection => Some(("reason", "latency")),
        }
    }
}

/// How often each [`CallEvent`] has happened on one edge.
#[derive(Default)]
pub(crate) struct CallEventCounts([AtomicU64; CallEvent::ALL.len()]);

impl CallEventCounts {
    pub(crate) fn record(&self, event: CallEvent) {
        self.0[event as usize].fetch_add(1, Relaxed);
    }

    /// Returns each event that has happened, with its count.
    pub(crate) fn non_zero(&self) -> impl Iterator<Item = (CallEvent, u64)> {
        let counts = self.0.iter().map(|count| count.load(Relaxed));
        CallEvent::ALL
            .into_iter()
            .zip(counts)
            .filter(|(_, count)| *count > 0)
    }
}
