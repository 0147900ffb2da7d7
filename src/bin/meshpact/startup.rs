//! Waits for the servers, for etcd or for a registration when a long-running process starts.

use std::time::Duration;

use meshpact::{ErrorKind, Result};

use crate::{hints::tls_hint, signals::StopSignals};

/// The delay between attempts grows by this much with each failure, up to [`MAX_RETRY_DELAY`].
const RETRY_DELAY_STEP: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(2);

/// Calls `connect` until it succeeds or fails with an error other than `Unavailable`, and returns
/// that result. Returns `Ok(None)` if a stop signal arrives first. `dependency` names the service
/// that is awaited, for the log.
///
/// A process must not exit just because its dependency is down: the two are often started at the
/// same time, or the dependency is restarting.
pub async fn retry_while_unavailable<T>(
    dependency: &str,
    signals: &mut StopSignals,
    connect: impl AsyncFn() -> Result<T>,
) -> Result<Option<T>> {
    retry_while(ErrorKind::Unavailable, dependency, signals, connect).await
}

/// Like [`retry_while_unavailable`], but also retries after an error of the kind `also`.
pub async fn retry_while<T>(
    also: ErrorKind,
    dependency: &str,
    signals: &mut StopSignals,
    connect: impl AsyncFn() -> Result<T>,
) -> Result<Option<T>> {
    let retrying = async {
        let mut failures = 0_u32;
        let mut last_kind = None;
        loop {
            let error = match connect().await {
                Err(error) if [ErrorKind::Unavailable, also].contains(&error.kind()) => error,
                result => return result,
            };
            failures += 1;
            // Log less and less often, so that a long outage does not flood the log.
            let is_new_cause = last_kind.replace(error.kind()) != Some(error.kind());
            if failures.is_power_of_two() || is_new_cause {
                tracing::warn!(%error, hint = tls_hint(&error), "waiting for {dependency}");
            }
            tokio::time::sleep(MAX_RETRY_DELAY.min(RETRY_DELAY_STEP * failures)).await;
        }
    };
    signals.run_until_stopped(retrying).await.transpose()
}
