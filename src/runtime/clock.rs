//! Wall-clock time and deadlines.

use std::time::{Duration, SystemTime};

use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use super::error::{Result, error};

/// As good as for ever, and still safe to add to an `Instant`.
pub(crate) const FOR_EVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// The wall clock, moved by as much as tokio's clock has been moved.
///
/// That is nothing in production. Under `tokio::time::pause` it makes certificates and tokens age
/// together with the timers, in our tests and in a host's.
pub(crate) fn now() -> SystemTime {
    let real = std::time::Instant::now();
    let simulated = tokio::time::Instant::now().into_std();
    SystemTime::now() + simulated.saturating_duration_since(real)
        - real.saturating_duration_since(simulated)
}

/// How long ago `then` was; zero if it is still to come.
pub(crate) fn since(then: SystemTime) -> Duration {
    now().duration_since(then).unwrap_or_default()
}

/// Sleeps in slices, because a timer alone would not count the time that a machine is suspended.
pub(crate) async fn sleep_until(when: SystemTime) {
    while let Ok(remaining) = when.duration_since(now()) {
        tokio::time::sleep(remaining.clamp(Duration::from_millis(1), Duration::from_secs(60)))
            .await;
    }
}

/// Gives `work` a time limit, and names it as `what` when that passes.
pub(crate) async fn within<T>(
    timeout: Duration,
    operation: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let outcome = tokio::time::timeout(timeout, work).await;
    outcome.unwrap_or_else(|_| {
        Err(error!(
            Unavailable,
            "{operation} took more than {timeout:?}"
        ))
    })
}

pub(crate) fn to_rfc3339(when: SystemTime) -> String {
    OffsetDateTime::from(when)
        .format(&Rfc3339)
        .unwrap_or_default()
}

/// `None` also for the year 1, which is how Go writes "never".
pub(crate) fn from_rfc3339(text: &str) -> Option<SystemTime> {
    OffsetDateTime::parse(text, &Rfc3339)
        .ok()
        .filter(|when| when.unix_timestamp() > 0)
        .map(Into::into)
}
