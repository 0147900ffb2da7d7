//! A clock that does not advance while this process is not running.
//!
//! A server that was paused, swapped out or migrated could not receive heartbeats, session renewals
//! or TTL reports during that time. The deadlines that it sets for other processes are therefore
//! measured on this clock, so that its own pause does not make them expire.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::runtime::lifecycle::Lifecycle;

/// How often a background task reads the clock, so that a long gap between readings means a pause.
const TICK_INTERVAL: Duration = Duration::from_millis(500);
/// The most that the clock advances between two readings. Any time beyond this counts as a pause,
/// and is not added to the clock.
const MAX_GAP: Duration = Duration::from_secs(1);

/// A handle to the clock. All clones show the same time.
#[derive(Clone)]
pub(crate) struct RunningClock(Arc<Mutex<Reading>>);

/// The time for which the process has been running since the clock started.
pub(crate) type Uptime = Duration;

/// The most recent reading of the clock.
struct Reading {
    uptime: Uptime,
    read_at: Instant,
    /// The same moment as `read_at`, but on the operating system's monotonic clock instead of
    /// tokio's. A gap counts as a pause only if both show it. When a test advances only tokio's
    /// clock, the jump is therefore added to `uptime`.
    system_read_at: std::time::Instant,
}

impl RunningClock {
    pub(crate) fn start(lifecycle: &Lifecycle) -> Self {
        let reading = Reading {
            uptime: Uptime::ZERO,
            read_at: Instant::now(),
            system_read_at: std::time::Instant::now(),
        };
        let clock = Self(Arc::new(Mutex::new(reading)));
        let ticking = clock.clone();
        lifecycle.spawn(async move {
            loop {
                tokio::time::sleep(TICK_INTERVAL).await;
                ticking.now();
            }
        });
        clock
    }

    /// Returns the current uptime, leaving out any pause since the previous reading.
    pub(crate) fn now(&self) -> Uptime {
        let mut last = self.0.lock();
        let read_at = Instant::now();
        let system_read_at = std::time::Instant::now();
        let gap = read_at - last.read_at;
        let pause = gap
            .min(system_read_at - last.system_read_at)
            .saturating_sub(MAX_GAP);
        *last = Reading {
            uptime: last.uptime + gap - pause,
            read_at,
            system_read_at,
        };
        last.uptime
    }

    pub(crate) async fn sleep_until(&self, deadline: Uptime) {
        while let Some(remaining) = deadline
            .checked_sub(self.now())
            .filter(|remaining| !remaining.is_zero())
        {
            tokio::time::sleep(remaining).await;
        }
    }

    /// Waits until `event` completes, or until `deadline` if there is one.
    pub(crate) async fn wait_until(&self, deadline: Option<Uptime>, event: impl Future) {
        tokio::select! {
            _ = event => {}
            () = self.sleep_until(deadline.unwrap_or_default()), if deadline.is_some() => {}
        }
    }
}
