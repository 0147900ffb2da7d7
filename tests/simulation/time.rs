//! Time that passes as fast as the clusters can keep up.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

/// In the clusters' time, and in ours.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(900), Duration::from_secs(5));

/// Each lets every task run, and every socket be read, once.
pub async fn turns(count: usize) {
    for _ in 0..count {
        tokio::task::yield_now().await;
    }
}

/// In steps that are short beside every time-out.
pub async fn pass(time: Duration) {
    for _ in 0..time.as_secs() {
        tokio::time::advance(Duration::from_secs(1)).await;
        turns(6).await;
    }
}

/// Lets time pass until `attempt` succeeds, or fails the test with its last error.
pub async fn until<T>(mut attempt: impl AsyncFnMut() -> Result<T, String>) -> T {
    let (began, mut step) = (
        (tokio::time::Instant::now(), Instant::now()),
        Duration::from_millis(20),
    );
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) if began.0.elapsed() > PATIENCE.0 && began.1.elapsed() > PATIENCE.1 => {
                panic!("{error}")
            }
            Err(_) => turns(16).await,
        }
        tokio::time::advance(step).await;
        step = (step * 2).min(Duration::from_secs(1));
    }
}

pub async fn finish<T>(work: impl Future<Output = T>) -> T {
    let never = until(async || Err::<T, _>("a call has not returned".into()));
    futures_util::future::select(pin!(work), pin!(never))
        .await
        .factor_first()
        .0
}
