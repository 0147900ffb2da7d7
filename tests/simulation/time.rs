//! Simulated time, which advances as fast as the clusters can keep up.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

/// [`retry`] gives up only when this much simulated time and [`REAL_TIMEOUT`] have both passed.
const SIMULATED_TIMEOUT: Duration = Duration::from_secs(900);
const REAL_TIMEOUT: Duration = Duration::from_secs(5);

/// Yields `count` times. Each yield lets every ready task run and every socket be polled once.
pub async fn yield_times(count: usize) {
    for _ in 0..count {
        tokio::task::yield_now().await;
    }
}

/// Advances the clock by `duration`, in steps of one second so that no step skips a whole timeout.
pub async fn advance_by(duration: Duration) {
    for _ in 0..duration.as_secs() {
        tokio::time::advance(Duration::from_secs(1)).await;
        yield_times(6).await;
    }
}

/// Advances the clock until `attempt` succeeds. On timeout, it fails the test with the last error.
pub async fn retry<T>(mut attempt: impl AsyncFnMut() -> Result<T, String>) -> T {
    let simulated_start = tokio::time::Instant::now();
    let real_start = Instant::now();
    let mut step = Duration::from_millis(20);
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error)
                if simulated_start.elapsed() > SIMULATED_TIMEOUT
                    && real_start.elapsed() > REAL_TIMEOUT =>
            {
                panic!("{error}")
            }
            Err(_) => yield_times(16).await,
        }
        tokio::time::advance(step).await;
        step = (step * 2).min(Duration::from_secs(1));
    }
}

/// Advances the clock until `work` completes, and fails the test if it never does.
pub async fn run_to_completion<T>(work: impl Future<Output = T>) -> T {
    let ticking = retry(async || Err::<T, _>("a call has not returned".into()));
    futures_util::future::select(pin!(work), pin!(ticking))
        .await
        .factor_first()
        .0
}
