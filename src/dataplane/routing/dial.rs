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
const OVERDUE: Duration = Duration::from_secs(1);

struct Dial<'a, P: Send + Sync + 'static, T: 'static> {
    backend: &'a Arc<Backend<P>>,
    tasks: &'a Lifecycle,
    started: Instant,
    /// `None` once it has ended.
    running: Option<BoxFuture<'static, Result<T>>>,
}

impl<P: Send + Sync + 'static> Backend<P> {
    /// Awaits `dial`, which must have a time limit. If this is dropped first, its failure still ejects.
    pub(crate) async fn see_through<T: 'static>(
        self: &Arc<Self>,
        dial: BoxFuture<'static, Result<T>>,
        tasks: &Lifecycle,
    ) -> Result<T> {
        let mut guard = Dial {
            backend: self,
            tasks,
            started: Instant::now(),
            running: None,
        };
        let outcome = guard.running.insert(dial).await;
        guard.running = None;
        outcome
    }
}

impl<P: Send + Sync + 'static, T: 'static> Drop for Dial<'_, P, T> {
    fn drop(&mut self) {
        let Some(dial) = self.running.take() else {
            return;
        };
        // One for each endpoint tells as much as many would.
        if Handle::try_current().is_err() || self.backend.has_abandoned_dial.swap(true, Relaxed) {
            return;
        }
        let (backend, overdue) = (self.backend.clone(), self.started + OVERDUE);
        self.tasks.spawn(async move {
            let mut fails = std::pin::pin!(async { dial.await.is_err() });
            let failed = match tokio::time::timeout_at(overdue, &mut fails).await {
                Ok(failed) => failed,
                Err(_) => {
                    backend.is_overdue.store(true, Relaxed);
                    fails.await
                }
            };
            if failed {
                backend.eject();
            }
            backend.is_overdue.store(false, Relaxed);
            backend.has_abandoned_dial.store(false, Relaxed);
        });
    }
}
