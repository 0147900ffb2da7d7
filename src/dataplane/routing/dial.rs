//! The connection attempts to one endpoint: paces them, and lets one finish after its caller has
//! been cancelled.
//!
//! A listener aborts its oldest handshake when too many are in progress, so a caller must not start
//! thousands at once.
//!
//! A caller may give up before the connect timeout of an unresponsive endpoint expires. The
//! cancellation says nothing about the endpoint's health, so the dial continues in the background,
//! and the endpoint is ejected if the dial then fails.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{runtime::Handle, sync::Semaphore, time::Instant};

use super::{backend::Backend, call::Call};
use crate::runtime::{
    BoxFuture,
    cause::Cause,
    error::{Result, error},
    lifecycle::Lifecycle,
};

/// The most concurrent dials to one endpoint: a quarter of a listener's default `max_handshakes`.
const MAX_CONCURRENT_DIALS: usize = 256;
/// The number of concurrent dials from which on the endpoint may be shedding handshakes.
const BURST_DIALS: usize = 16;
/// Once an abandoned dial has run for this long, calls avoid its endpoint until the dial ends.
const OVERDUE_TIMEOUT: Duration = Duration::from_secs(1);

/// The permits for concurrent dials.
pub(super) struct DialPermits(Semaphore);

/// The dials to one endpoint that are in progress.
#[derive(Default)]
pub(super) struct DialState {
    permits: DialPermits,
    /// Whether a dial is still running in the background after its caller gave up.
    has_abandoned_dial: AtomicBool,
    /// Whether the abandoned dial has taken so long that new calls should avoid this endpoint.
    is_overdue: AtomicBool,
}

/// Moves an unfinished dial to a background task when it is dropped.
struct DialGuard<'a, P: Send + Sync + 'static, T: 'static> {
    backend: &'a Arc<Backend<P>>,
    call: &'a Call<'a>,
    lifecycle: &'a Lifecycle,
    started: Instant,
    /// The dial, or `None` once it has finished.
    pending_dial: Option<BoxFuture<'static, Result<T>>>,
}

impl Default for DialPermits {
    fn default() -> Self {
        Self(Semaphore::new(MAX_CONCURRENT_DIALS))
    }
}

impl DialState {
    pub(super) fn is_overdue(&self) -> bool {
        self.is_overdue.load(Relaxed)
    }
}

impl<P: Default + Send + Sync + 'static> Backend<P> {
    /// Waits for a permit, and then awaits `dial`, which must have its own timeout. A dial that fails
    /// ejects the endpoint. It does so even if the returned future has been dropped by then.
    pub(crate) async fn dial_paced<T: 'static>(
        self: &Arc<Self>,
        dial: BoxFuture<'static, Result<T>>,
        call: &Call<'_>,
        lifecycle: &Lifecycle,
    ) -> Result<T> {
        let has_to_wait = self.dials.permits.0.available_permits() == 0;
        let caller_state = self.state_for(call);
        let _callers_permit = caller_state.dial_permits.0.acquire().await;
        let _permit = self.dials.permits.0.acquire().await;
        // Each waiting call would otherwise sit out a connect timeout of its own.
        if has_to_wait && self.is_unreachable() {
            let address = self.endpoint.address();
            let error = error!(
                Unavailable,
                "the connection attempts to {address} are failing"
            );
            return Err(error.caused_by(Cause::ConnectFailed));
        }
        let mut guard = DialGuard {
            backend: self,
            call,
            lifecycle,
            started: Instant::now(),
            pending_dial: None,
        };
        let outcome = guard.pending_dial.insert(dial).await;
        guard.pending_dial = None;
        outcome.inspect_err(|_| self.mark_unreachable(call))
    }

    /// Returns whether so many dials are in progress that the endpoint may be overwhelmed.
    pub(crate) fn is_in_burst(&self) -> bool {
        self.dials.permits.0.available_permits() <= MAX_CONCURRENT_DIALS - BURST_DIALS
    }
}

impl<P: Send + Sync + 'static, T: 'static> Drop for DialGuard<'_, P, T> {
    fn drop(&mut self) {
        let Some(dial) = self.pending_dial.take() else {
            return;
        };
        // Keep at most one background dial for each endpoint: further dials would reveal nothing
        // new about its health.
        if Handle::try_current().is_err()
            || self.backend.dials.has_abandoned_dial.swap(true, Relaxed)
        {
            return;
        }
        let backend = self.backend.clone();
        let events = self.call.events.cloned();
        let overdue_at = self.started + OVERDUE_TIMEOUT;
        self.lifecycle.spawn(async move {
            let mut dial_fails = std::pin::pin!(async { dial.await.is_err() });
            let failed = match tokio::time::timeout_at(overdue_at, &mut dial_fails).await {
                Ok(failed) => failed,
                Err(_) => {
                    backend.dials.is_overdue.store(true, Relaxed);
                    dial_fails.await
                }
            };
            if failed {
                backend.mark_unreachable(&Call {
                    events: events.as_ref(),
                    ..Call::default()
                });
            }
            backend.dials.is_overdue.store(false, Relaxed);
            backend.dials.has_abandoned_dial.store(false, Relaxed);
        });
    }
}
