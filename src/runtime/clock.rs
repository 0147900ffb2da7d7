//! Wall-clock time and deadlines.

use std::time::{Duration, SystemTime};

use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use super::error::{Result, error};

/// A duration that is long enough to mean "no timeout", but can be added to an `Instant` without
/// overflow.
pub(crate) const EFFECTIVELY_FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// Returns the wall-clock time, shifted by the difference between tokio's clock and the real one.
///
/// In production that difference is zero. Under `tokio::time::pause`, the shift makes certificates
/// and tokens age together with the timers, both in this crate's tests and in a host application's.
pub(crate) fn now() -> SystemTime {
    let real = std::time::Instant::now();
    let simulated = tokio::time::Instant::now().into_std();
    SystemTime::now() + simulated.saturating_duration_since(real)
        - real.saturating_duration_since(simulated)
}

/// Returns the time that has passed since `then`, or zero if `then` is in the future.
pub(crate) fn since(then: SystemTime) -> Duration {
    now().duration_since(then).unwrap_or_default()
}

/// Sleeps until the wall clock reaches `when`. It checks the clock at least once a minute, because
/// a timer does not count the time during which the machine is suspended.
pub(crate) async fn sleep_until(when: SystemTime) {
    while let Ok(remaining) = when.duration_since(now()) {
        tokio::time::sleep(remaining.clamp(Duration::from_millis(1), Duration::from_secs(60)))
            .await;
    }
}

/// Runs `work` with a timeout. If the timeout passes, returns an `Unavailable` error that names
/// `operation`.
pub(crate) async fn with_timeout<T>(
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

/// Formats `when` as an RFC 3339 timestamp in UTC, or returns an empty string if the format cannot
/// represent it.
pub(crate) fn to_rfc3339(when: SystemTime) -> String {
    OffsetDateTime::from(when)
        .format(&Rfc3339)
        .unwrap_or_default()
}

/// Parses an RFC 3339 timestamp. Returns `None` if the text is invalid or the time is not after the
/// Unix epoch. That includes the year 1, which is how Go writes an unset time.
pub(crate) fn from_rfc3339(text: &str) -> Option<SystemTime> {
    OffsetDateTime::parse(text, &Rfc3339)
        .ok()
        .filter(|when| when.unix_timestamp() > 0)
        .map(Into::into)
}
