//! Decides whether a TCP call to one endpoint gets a *dedicated* connection, or a stream on a *carrier*,
//! which is an HTTP/2 connection that many calls share.
//!
//! A stream saves a handshake and most of a connection's memory, but adds a little to the latency and to
//! the cost of each byte. So calls are multiplexed only while the endpoint has many of them.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::OnceCell, time::Instant};

use super::http2::client::{Connection, MAX_STREAMS};
use crate::{runtime::error::Result, tls::chain_cache::VerifiedChain};

/// Once a carrier has this many open calls, a further call prefers another carrier, so
/// that one lost connection does not take all of a busy caller's calls.
const PREFERRED_STREAMS: usize = 16;
/// The most calls that a carrier takes in its life. h2 closes a connection on which too many streams have
/// had late frames, however long that has taken.
const CALLS_PER_CARRIER: usize = 10_000;
/// The same limit for a carrier through a gateway. A gateway chooses an instance for each connection, and
/// cannot see the calls in it. It must choose often, or its balancing and health checks would not apply.
const CALLS_PER_GATEWAY_CARRIER: usize = 8;
/// For how long a carrier through a gateway takes calls, for the same reason.
pub(crate) const GATEWAY_CARRIER_LIFETIME: Duration = Duration::from_secs(1);
/// The period over which the rate of calls is measured.
const RATE_PERIOD: Duration = Duration::from_secs(1);

/// The carriers to one endpoint.
#[derive(Default)]
pub(crate) struct CarrierPool(Mutex<PoolState>);

#[derive(Default)]
struct PoolState {
    /// The carriers that take calls.
    entries: Vec<Entry>,
    /// Each open dedicated connection holds a reference to this value.
    dedicated: Weak<()>,
    /// When the current period began, and how many calls it has had.
    period: Option<(Instant, usize)>,
    /// Whether the endpoint has declined to multiplex since the last sweep.
    has_declined: bool,
}

struct Entry {
    /// Each open call holds a further reference.
    carrier: Arc<Carrier>,
    calls_left: usize,
    was_used: bool,
}

/// A carrier. The first call opens it, while the others wait. It is `None` if the endpoint has declined.
pub(crate) type Carrier = OnceCell<Result<Option<OpenCarrier>>>;

pub(crate) struct OpenCarrier {
    pub(crate) connection: Arc<Connection>,
    pub(crate) server: Arc<VerifiedChain>,
}

impl CarrierPool {
    /// Returns the carrier for a new call, which the call must hold until it ends. Returns `None` if the
    /// call should have a dedicated connection, of which `max_dedicated` may be open, and may be opened
    /// in a second.
    pub(crate) fn choose(
        &self,
        max_dedicated: usize,
        is_gateway: bool,
        now: Instant,
    ) -> Option<Arc<Carrier>> {
        let state = &mut *self.0.lock();
        state
            .period
            .take_if(|(start, _)| now - *start >= RATE_PERIOD);
        let (_, calls) = state.period.get_or_insert((now, 0));
        *calls += 1;
        // A carrier through a gateway is short-lived, so only frequent calls could share one.
        let has_many_open = !is_gateway && state.dedicated.strong_count() >= max_dedicated;
        if state.has_declined || (*calls <= max_dedicated && !has_many_open) {
            return None;
        }
        let index = state.find_room().unwrap_or_else(|| {
            state.entries.push(Entry {
                carrier: Arc::default(),
                calls_left: if is_gateway {
                    CALLS_PER_GATEWAY_CARRIER
                } else {
                    CALLS_PER_CARRIER
                },
                was_used: true,
            });
            state.entries.len() - 1
        });
        let entry = &mut state.entries[index];
        entry.was_used = true;
        entry.calls_left -= 1;
        Some(match entry.calls_left {
            0 => state.entries.remove(index).carrier,
            _ => entry.carrier.clone(),
        })
    }

    /// Returns a guard that counts as a dedicated connection until it is dropped.
    pub(crate) fn count_dedicated(&self) -> Arc<()> {
        let dedicated = &mut self.0.lock().dedicated;
        let guard = dedicated.upgrade().unwrap_or_default();
        *dedicated = Arc::downgrade(&guard);
        guard
    }

    /// Gives `carrier` no more calls. It closes once its last call has ended.
    pub(crate) fn retire(&self, carrier: &Arc<Carrier>) {
        let entries = &mut self.0.lock().entries;
        entries.retain(|entry| !Arc::ptr_eq(&entry.carrier, carrier));
    }

    /// Gives every call a dedicated connection until the next sweep.
    pub(crate) fn mark_declined(&self) {
        self.0.lock().has_declined = true;
    }

    /// Retires the carriers that have had no call since the last sweep, and those that `is_fresh` rejects
    /// by the time at which they were opened.
    pub(super) fn sweep(&self, is_fresh: impl Fn(Instant) -> bool) {
        let state = &mut *self.0.lock();
        state.has_declined = false;
        state.entries.retain_mut(|entry| {
            let is_in_use = std::mem::take(&mut entry.was_used) || entry.open_calls() > 0;
            match entry.carrier.get() {
                Some(Ok(Some(open))) => is_in_use && is_fresh(open.connection.opened_at),
                _ => is_in_use,
            }
        });
    }
}

impl PoolState {
    /// Returns the first carrier with few calls. Once there are two, they are filled before a third opens.
    fn find_room(&self) -> Option<usize> {
        let open_calls = || self.entries.iter().map(Entry::open_calls);
        open_calls()
            .position(|calls| calls < PREFERRED_STREAMS)
            .or_else(|| {
                let (index, calls) = open_calls().enumerate().min_by_key(|(_, calls)| *calls)?;
                (self.entries.len() > 1 && calls < MAX_STREAMS).then_some(index)
            })
    }
}

impl Entry {
    fn open_calls(&self) -> usize {
        Arc::strong_count(&self.carrier) - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes `count` calls at once, and returns how many each carrier has got.
    fn spread(count: usize, is_gateway: bool) -> Vec<usize> {
        let (pool, now) = (CarrierPool::default(), Instant::now());
        let calls: Vec<_> = (0..count)
            .filter_map(|_| pool.choose(0, is_gateway, now))
            .collect();
        let mut carriers: Vec<_> = calls.iter().map(Arc::as_ptr).collect();
        carriers.sort();
        let mut counts: Vec<_> = carriers.chunk_by(|a, b| a == b).map(<[_]>::len).collect();
        counts.sort();
        counts
    }

    #[test]
    fn a_busy_caller_spreads_its_calls_over_several_carriers() {
        assert_eq!(spread(16, false), [16]);
        assert_eq!(spread(40, false), [20, 20]);
        assert_eq!(spread(250, false), [50, 100, 100]);
        assert_eq!(spread(20, true), [4, 8, 8]);
    }

    #[test]
    fn calls_are_multiplexed_only_while_they_are_frequent_or_many_are_open() {
        let (pool, start) = (CarrierPool::default(), Instant::now());
        let is_multiplexed = |second, is_gateway| {
            pool.choose(2, is_gateway, start + RATE_PERIOD * second)
                .is_some()
        };
        assert_eq!(
            [0, 0, 0, 1].map(|second| is_multiplexed(second, false)),
            [false, false, true, false]
        );

        let open = [pool.count_dedicated(), pool.count_dedicated()];
        assert!(is_multiplexed(2, false));
        assert!(!is_multiplexed(3, true));
        drop(open);
        assert!(!is_multiplexed(4, false));
    }

    #[test]
    fn an_endpoint_that_has_declined_is_asked_again_after_a_sweep() {
        let pool = CarrierPool::default();
        pool.mark_declined();
        assert!(pool.choose(0, false, Instant::now()).is_none());
        pool.sweep(|_| true);
        assert!(pool.choose(0, false, Instant::now()).is_some());
    }
}
