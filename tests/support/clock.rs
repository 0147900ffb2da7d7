//! A clock that moves only when the test moves it, with real sockets underneath.

use std::{sync::mpsc, time::Duration};

/// Paused tokio time would jump ahead whenever the runtime waits for a socket. It does not while a
/// blocking task runs, so this parks one.
pub struct Clock {
    _unpark: mpsc::Sender<()>,
}

impl Clock {
    /// Needs a current-thread runtime.
    pub fn stop() -> Self {
        tokio::time::pause();
        let (unpark, parked) = mpsc::channel();
        tokio::task::spawn_blocking(move || parked.recv());
        Self { _unpark: unpark }
    }

    pub async fn advance(&self, duration: Duration) {
        tokio::time::advance(duration).await;
        // Lets the tasks that were woken run, and those that they wake.
        for _ in 0..100 {
            tokio::task::yield_now().await;
        }
    }

    /// Lets time pass in steps of `step` until `work` is done.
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
