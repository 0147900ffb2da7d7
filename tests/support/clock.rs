//! A clock that advances only when the test advances it, for tests that use real sockets.

use std::{sync::mpsc, time::Duration};

/// Tokio's paused clock, with auto-advance turned off.
///
/// A paused tokio clock jumps to the next timer whenever the runtime is idle, even if it is only
/// waiting for a socket. Tokio does not auto-advance while a blocking task runs, so a `Clock` keeps
/// a blocking task parked until the `Clock` is dropped.
pub struct Clock {
    _unpark: mpsc::Sender<()>,
}

impl Clock {
    /// Pauses tokio's clock. This requires a current-thread runtime.
    pub fn pause() -> Self {
        tokio::time::pause();
        let (unpark, parked) = mpsc::channel();
        tokio::task::spawn_blocking(move || parked.recv());
        Self { _unpark: unpark }
    }

    /// Moves the clock forward by `duration`, and lets the tasks whose timers fired run.
    pub async fn advance(&self, duration: Duration) {
        tokio::time::advance(duration).await;
        // Yield many times, because each woken task may wake further tasks.
        for _ in 0..100 {
            tokio::task::yield_now().await;
        }
    }

    /// Advances the clock by `step` repeatedly until `work` completes, and returns its output.
    pub async fn run<T>(&self, step: Duration, work: impl Future<Output = T>) -> T {
        let ticking = super::eventually(async || {
            self.advance(step).await;
            false
        });
        tokio::select! {
            biased;
            value = work => value,
            () = ticking => unreachable!(),
        }
    }
}
