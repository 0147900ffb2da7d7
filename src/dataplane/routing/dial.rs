//! Lets a connection attempt finish after its caller has been cancelled.
//!
//! A caller may give up before the connect timeout of an unresponsive endpoint expires. The
//! cancellation says nothing about the endpoint's health, so the dial continues in the background,
//! and the endpoint is ejected if the dial then fails.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{runtime::Handle, time::Instant};

use super::backend::Backend;
use crate::runtime::{BoxFuture, error::Result, lifecycle::Lifecycle};

/// Once an abandoned dial has run for this long, calls avoid its endpoint until the dial ends.
const OVERDUE_TIMEOUT: Duration = Duration::from_secs(1);

/// Moves an unfinished dial to a background task when it is dropped.
struct DialGuard<'a, P: Send + Sync + 'static, T: 'static> {
    backend: &'a Arc<Backend<P>>,
    lifecycle: &'a Lifecycle,
    started: Instant,
    /// The dial, or `None` once it has finished.
    pending_dial: Option<BoxFuture<'static, Result<T>>>,
}

impl<P: Send + Sync + 'static> Backend<P> {
    /// Awaits `dial`, which must have its own timeout. If the returned future is dropped first, the
    /// dial continues in the background, and ejects the endpoint if it fails.
    pub(crate) async fn dial_to_completion<T: 'static>(
        self: &Arc<Self>,
        dial: BoxFuture<'static, Result<T>>,
        lifecycle: &Lifecycle,
    ) -> Result<T> {
        let mut guard = DialGuard {
            backend: self,
            lifecycle,
            started: Instant::now(),
            pending_dial: None,
        };
        let outcome = guard.pending_dial.insert(dial).await;
        guard.pending_dial = None;
        outcome
    }
}

impl<P: Send + Sync + 'static, T: 'static> Drop for DialGuard<'_, P, T> {
    fn drop(&mut self) {
        let Some(dial) = self.pending_dial.take() else {
            return;
        };
        // Keep at most one background dial for each endpoint: further dials would reveal nothing
        // new about its health.
        if Handle::try_current().is_err() || self.backend.has_abandoned_dial.swap(true, Relaxed) {
            return;
        }
        let backend = self.backend.clone();
        let overdue_at = self.started + OVERDUE_TIMEOUT;
        self.lifecycle.spawn(async move {
            let mut dial_fails = std::pin::pin!(async { dial.await.is_err() });
            let failed = match tokio::time::timeout_at(overdue_at, &mut dial_fails).await {
                Ok(failed) => failed,
                Err(_) => {
                    backend.is_dial_overdue.store(true, Relaxed);
                    dial_fails.await
                }
            };
            if failed {
                backend.eject();
            }
            backend.is_dial_overdue.store(false, Relaxed);
            backend.has_abandoned_dial.store(false, Relaxed);
        });
    }
}
