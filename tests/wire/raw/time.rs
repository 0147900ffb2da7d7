//! A clock that moves only when told to, and waits that fail in real time whatever it says.

use std::{
    sync::{Arc, mpsc},
    time::Duration,
};

use meshpact::Watch;

/// Stops tokio's clock.
pub struct Clock {
    _parked: mpsc::Sender<()>,
}

impl Clock {
    pub fn stop() -> Self {
        tokio::time::pause();
        // While a blocking task runs, an idle runtime waits for its sockets instead of skipping ahead.
        let (parked, released) = mpsc::channel();
        tokio::task::spawn_blocking(move || released.recv());
        Self { _parked: parked }
    }

    /// Moves on, and gives the tasks that this wakes, and those that they wake, their turns.
    pub async fn advance(&self, by: Duration) {
        tokio::time::advance(by).await;
        for _ in 0..100 {
            tokio::task::yield_now().await;
        }
    }
}

#[track_caller]
pub fn soon<T>(work: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    async move {
        let ((_working, done), (alarm, rung)) = (mpsc::channel::<()>(), tokio::sync::oneshot::channel());
        std::thread::spawn(move || alarm.send(done.recv_timeout(Duration::from_secs(30))));
        tokio::select! {
            value = work => value,
            _ = rung => panic!("still waiting at {caller}"),
        }
    }
}

pub async fn until<T: Send + Sync + 'static>(mut watch: Watch<T>, condition: impl Fn(&T) -> bool) -> Arc<T> {
    soon(watch.wait_for(condition)).await
}
