//! The circuit breaker of one upstream, which enforces the caller's `Limits` and its retry budget.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{backend::LoadGuard, call::Call, per_caller::PerCaller, retry_budget::RetryBudget};
use crate::{
    model::{config::defaults::circuit_breaking::UpstreamLimits, traffic::call_event::CallEvent},
    runtime::{
        cause::Cause,
        error::{Error, Result, error},
    },
};

/// The limits of an upstream, and how much of them is in use.
#[derive(Clone, Default)]
pub(crate) struct CircuitBreaker {
    limits: UpstreamLimits,
    usage: Arc<Usage>,
}

/// The state that outlasts changes of the limits.
#[derive(Default)]
struct Usage {
    /// The amount in use of each [`Resource`].
    counts: [AtomicU32; 3],
    connection_closed: Notify,
    retry_budgets: PerCaller<Mutex<RetryBudget>>,
}

/// Something that `Limits` caps.
#[derive(Clone, Copy)]
pub(crate) enum Resource {
    Connections,
    PendingRequests,
    ConcurrentRequests,
}

/// Counts as one unit of a [`Resource`] until it is dropped.
pub(crate) struct BreakerSlot {
    usage: Arc<Usage>,
    resource: Resource,
    /// Counts a connection towards its pool as well.
    pool: Option<LoadGuard>,
}

impl CircuitBreaker {
    /// Returns a breaker with other limits, which goes on counting where this one does.
    pub(super) fn with_limits(&self, limits: UpstreamLimits) -> Self {
        Self {
            limits,
            usage: self.usage.clone(),
        }
    }

    pub(crate) fn limits_connections(&self) -> bool {
        self.limits.max_connections > 0
    }

    /// Takes one unit of `resource` for `call`, or fails if its limit is reached. Requests are not
    /// counted while they have no limit. Connections are, because they can last for very long.
    pub(crate) fn admit(&self, resource: Resource, call: &Call<'_>) -> Result<Option<BreakerSlot>> {
        let limit = self.limit_of(resource);
        if limit == 0 && !matches!(resource, Resource::Connections) {
            return Ok(None);
        }
        let slot = self.try_take(resource, limit);
        slot.map(Some).ok_or_else(|| self.overflow(resource, call))
    }

    /// Takes a slot for another connection in the pool whose connections `pool` counts. As in Envoy,
    /// a pool's only connection may exceed the limit. Idle connections to other endpoints could
    /// otherwise keep an endpoint from ever being used.
    pub(crate) fn try_add_connection(
        &self,
        pool: &LoadGuard,
        is_only_one: bool,
    ) -> Option<BreakerSlot> {
        let limit = if is_only_one {
            0
        } else {
            self.limits.max_connections
        };
        let mut slot = self.try_take(Resource::Connections, limit)?;
        slot.pool = Some(pool.clone());
        Some(slot)
    }

    /// Returns the signal that is given whenever one of the upstream's connections closes.
    pub(crate) fn connection_closed(&self) -> &Notify {
        &self.usage.connection_closed
    }

    /// Counts that the limit of `resource` has stopped `call`, and returns the error.
    pub(crate) fn overflow(&self, resource: Resource, call: &Call<'_>) -> Error {
        let (name, event) = match resource {
            Resource::Connections => ("MaxConnections", CallEvent::ConnectionOverflow),
            Resource::PendingRequests => ("MaxPendingRequests", CallEvent::PendingOverflow),
            Resource::ConcurrentRequests => ("MaxConcurrentRequests", CallEvent::RequestOverflow),
        };
        call.count(event);
        let limit = self.limit_of(resource);
        error!(Unavailable, "the upstream's {name} ({limit}) is reached")
            .caused_by(Cause::CircuitOpen)
    }

    /// Adds a request whose route has a retry policy to its caller's retry budget.
    pub(crate) fn earn_retries(&self, call: &Call<'_>) {
        self.usage
            .retry_budgets
            .get(call.caller)
            .lock()
            .record_request();
    }

    /// Takes one retry from the budget of the call's caller, and returns whether there was one.
    pub(crate) fn try_spend_retry(&self, call: &Call<'_>) -> bool {
        let budget = self.usage.retry_budgets.get(call.caller);
        let is_allowed = budget.lock().try_spend(Instant::now());
        if !is_allowed {
            call.count(CallEvent::RetryOverflow);
        }
        is_allowed
    }

    /// Drops the retry budgets of the callers that have gone.
    pub(super) fn sweep(&self) {
        self.usage.retry_budgets.sweep(|_| ());
    }

    /// Returns the limit of `resource`, or 0 if there is none.
    fn limit_of(&self, resource: Resource) -> u32 {
        match resource {
            Resource::Connections => self.limits.max_connections,
            Resource::PendingRequests => self.limits.max_pending_requests,
            Resource::ConcurrentRequests => self.limits.max_concurrent_requests,
        }
    }

    fn try_take(&self, resource: Resource, limit: u32) -> Option<BreakerSlot> {
        let add_one = |used| (limit == 0 || used < limit).then(|| used + 1);
        self.usage.counts[resource as usize]
            .fetch_update(Relaxed, Relaxed, add_one)
            .ok()?;
        Some(BreakerSlot {
            usage: self.usage.clone(),
            resource,
            pool: None,
        })
    }
}

impl Drop for BreakerSlot {
    fn drop(&mut self) {
        self.pool = None;
        self.usage.counts[self.resource as usize].fetch_sub(1, Relaxed);
        if matches!(self.resource, Resource::Connections) {
            self.usage.connection_closed.notify_waiters();
        }
    }
}
