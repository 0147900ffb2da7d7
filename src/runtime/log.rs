//! Rate-limited logging, for lines that a caller, a peer or a retry loop can repeat without end.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How many lines one log statement may write in each [`WINDOW`].
const LINES_PER_WINDOW: u32 = 20;
const WINDOW: Duration = Duration::from_secs(10);

/// Logs like the `tracing` macro of the given level, but with a separate rate limit for each log
/// statement. After lines have been dropped, the next line gives their number in its `suppressed`
/// field.
macro_rules! limited {
    ($level:ident, $($event:tt)+) => {{
        static LIMIT: $crate::runtime::log::RateLimit = $crate::runtime::log::RateLimit::new();
        if let Some(suppressed) = LIMIT.admit() {
            tracing::$level!(suppressed = (suppressed > 0).then_some(suppressed), $($event)+);
        }
    }};
}

pub(crate) use limited;

/// The rate limit of one log statement.
pub(crate) struct RateLimit(Mutex<Window>);

/// The counters of the current [`WINDOW`].
struct Window {
    /// When the window started. This uses the real clock rather than tokio's, because the log is
    /// written in real time even when tokio's clock is paused.
    started_at: Option<Instant>,
    written: u32,
    /// The number of lines that were dropped since the last line that was written.
    suppressed: u64,
}

impl RateLimit {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(Window {
            started_at: None,
            written: 0,
            suppressed: 0,
        }))
    }

    /// Returns `None` if the line must be dropped. Otherwise returns how many lines were dropped
    /// since the last line that was written.
    pub(crate) fn admit(&self) -> Option<u64> {
        let mut window = self.0.lock();
        if window
            .started_at
            .is_none_or(|started_at| started_at.elapsed() >= WINDOW)
        {
            window.started_at = Some(Instant::now());
            window.written = 0;
        }
        if window.written == LINES_PER_WINDOW {
            window.suppressed += 1;
            return None;
        }
        window.written += 1;
        Some(std::mem::take(&mut window.suppressed))
    }
}
