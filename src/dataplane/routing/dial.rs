//! A dial that outlives its caller.
//!
//! A caller may give up before a silent endpoint's time is up. That says nothing about the endpoint, so the
//! dial goes on by itself and its outcome is what counts.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{runtime::Handle, time::Instant};

use super::backend::Backend;
use crate::runtime::{BoxFuture, error::Result, lifecycle::Lifecycle};

/// Once an abandoned dial is this old, calls go elsewhere until it ends.
const OVERDUE_TIMEOUT: Duration = Duration::from_secs(1);

struct DialGuard<'a, P: Send + Sync + 'static, T: 'static> {
    backend: &'a Arc<Backend<P>>,
    lifecycle: &'a Lifecycle,
    started: Instant,
    /// `None` once it has ended.
    running: Option<BoxFuture<'static, Result<T>>>,
}

impl<P: Send + Sync + 'static> Backend<P> {
    /// Awaits `dial`, which must have a time limit. If this is dropped first, its failure still ejects.
    pub(crate) async fn dial_to_completion<T: 'static>(
        self: &Arc<Self>,
        dial: BoxFuture<'static, Result<T>>,
        lifecycle: &Lifecycle,
    ) -> Result<T> {
        let mut guard = DialGuard {
            backend: self,
            lifecycle,
            started: Instant::now(),
            running: None,
        };
        let outcome = guard.running.insert(dial).await;
        guard.running = None;
        outcome
    }
}

impl<P: Send + Sync + 'static, T: 'static> Drop for DialGuard<'_, P, T> {
    fn drop(&mut self) {
        let Some(dial) = self.running.take() else {
            return;
        };
        // One for each endpoint tells as much as many would.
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
