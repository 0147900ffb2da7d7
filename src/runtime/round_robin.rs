//! Shares the process's CPU time fairly between callers.
//!
//! tokio runs ready tasks in the order of their arrival. If one caller has hundreds of requests or
//! connections ready, each step of another caller's request waits for them all. So a caller gets only
//! a *quantum* of work done in each *round* of the event loop, in which tokio runs the ready tasks and
//! looks for I/O. The caller's other work is its *backlog*, which sits out some rounds.
//!
//! A round with nothing else to do takes microseconds, so no CPU time is left unused. Short rounds do
//! batch fewer writes, so a caller that has been alone for a while does not wait at all. No task ever
//! waits for another task, so one that is stuck or no longer polled cannot block its caller.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use super::quota::{Hold, MaxShare, Quota, Share};

/// Work is measured by the number of bytes that could be forwarded in the same time. This is the
/// work of starting a request, which is also the least work for which a task waits.
const REQUEST: usize = 16 << 10;
/// The work of a read or a write, apart from its bytes.
const SYSTEM_CALL: usize = 4 << 10;
/// The work that one caller may do in a round.
const QUANTUM: usize = 4 * REQUEST;
/// The work that all the callers of a group may do in a round.
const GROUP_QUANTUM: usize = 4 * QUANTUM;
/// The most rounds that a task sits out. Each costs a poll, which must stay cheap beside the work.
const MAX_ROUNDS: usize = 128;
/// A caller counts as alone once it has asked for this many turns in a row, which takes seconds.
const TURNS_UNTIL_ALONE: u32 = 1 << 16;

/// The backlogs of all callers.
pub(crate) struct RoundRobin {
    backlogs: Quota,
    hasher: RandomState,
    streak: Arc<Streak>,
}

/// The caller that asked for the latest turn, and how many more it needs to count as alone.
#[derive(Default)]
struct Streak {
    /// The hash of the caller, or 0 before the first turn.
    caller: AtomicU64,
    turns_left: AtomicU32,
}

/// One caller's work that is waiting for its turn.
pub(crate) struct Backlog {
    work: Share,
    caller: u64,
    streak: Arc<Streak>,
}

/// Counts the work that one connection has done since it last waited.
#[derive(Default)]
pub(crate) struct WorkMeter(usize);

/// A place in a [`Backlog`]. The default value does not have to wait.
#[derive(Default)]
pub(crate) struct Turn {
    rounds_left: usize,
    work: Option<Hold>,
}

/// Makes the reads and writes of a byte stream wait for their caller's turn.
pub(crate) struct IoPacer {
    backlog: Backlog,
    meter: WorkMeter,
    turn: Turn,
}

impl Default for RoundRobin {
    fn default() -> Self {
        Self {
            backlogs: Quota::new(usize::MAX, MaxShare::Most),
            hasher: RandomState::new(),
            streak: Arc::default(),
        }
    }
}

impl RoundRobin {
    /// Returns the backlog for the new requests of `member` in `group`. See [`Quota`] for those terms.
    pub(crate) fn request_backlog(&self, group: impl Hash, member: impl Hash) -> Backlog {
        self.backlog("requests", group, member)
    }

    /// Returns the pacer for one connection from `member` in `group`. Reads and writes have a backlog
    /// of their own, so that responses do not wait behind requests that have not even started.
    pub(crate) fn io_pacer(&self, group: impl Hash, member: impl Hash) -> IoPacer {
        let backlog = self.backlog("I/O", group, member);
        // A short connection never asks for a turn, but other callers are no longer alone.
        self.streak.extend(backlog.caller);
        IoPacer {
            backlog,
            meter: WorkMeter::default(),
            turn: Turn::default(),
        }
    }

    fn backlog(&self, kind: &str, group: impl Hash, member: impl Hash) -> Backlog {
        Backlog {
            caller: self.hasher.hash_one((&group, &member)),
            work: self.backlogs.share((kind, group), member),
            streak: self.streak.clone(),
        }
    }
}

impl Streak {
    /// Notes that `caller` asks for a turn, and returns whether it has the process to itself.
    fn extend(&self, caller: u64) -> bool {
        let previous = self.caller.load(Relaxed);
        if previous != caller {
            self.caller.store(caller, Relaxed);
            let turns = if previous == 0 { 0 } else { TURNS_UNTIL_ALONE };
            self.turns_left.store(turns, Relaxed);
        }
        self.turns_left
            .fetch_update(Relaxed, Relaxed, |turns| turns.checked_sub(1))
            .is_err()
    }
}

impl WorkMeter {
    /// Counts a new request, and returns the turn that it has to wait for.
    pub(crate) fn start_request(&mut self, backlog: &Backlog) -> Turn {
        self.0 += REQUEST;
        self.next_turn(backlog, REQUEST)
    }

    /// Adds `work` to `backlog`, if there is one already or the connection has used up a quantum.
    fn next_turn(&mut self, backlog: &Backlog, work: usize) -> Turn {
        let waiting = &backlog.work;
        if self.0 < REQUEST {
            return Turn::default();
        }
        let is_alone = backlog.streak.extend(backlog.caller);
        if self.0 < QUANTUM && waiting.used() == 0 {
            return Turn::default();
        }
        self.0 = 0;
        if is_alone {
            return Turn::default();
        }
        let rounds_ahead = (waiting.used() / QUANTUM).max(waiting.used_by_group() / GROUP_QUANTUM);
        Turn {
            rounds_left: MAX_ROUNDS.min(rounds_ahead + 1),
            work: Some(waiting.hold(work)),
        }
    }
}

impl Turn {
    /// Resolves once the turn has come.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.rounds_left == 0 {
            self.work = None;
            return Poll::Ready(());
        }
        self.rounds_left -= 1;
        // The first poll of this future has the task woken in the next round.
        pin!(tokio::task::yield_now()).poll(cx)
    }
}

impl IoPacer {
    /// Resolves once the stream may read or write.
    pub(crate) fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.turn.work.is_none() {
            self.turn = self.meter.next_turn(&self.backlog, self.meter.0);
        }
        self.turn.poll(cx)
    }

    /// Counts a read or a write of `bytes`.
    pub(crate) fn record(&mut self, bytes: usize) {
        self.meter.0 += SYSTEM_CALL + bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Starts `count` requests on one connection, and returns their turns.
    fn burst(backlog: &Backlog, count: usize) -> Vec<Turn> {
        let mut meter = WorkMeter::default();
        (0..count).map(|_| meter.start_request(backlog)).collect()
    }

    fn rounds(turns: &[Turn]) -> Vec<usize> {
        turns.iter().map(|turn| turn.rounds_left).collect()
    }

    #[test]
    fn a_burst_is_spread_over_rounds_only_while_its_caller_is_not_alone() {
        let round_robin = RoundRobin::default();
        let west = round_robin.request_backlog("west", "web");
        let north = round_robin.request_backlog("north", "web");
        assert_eq!(rounds(&burst(&west, 12)), [0; 12]);

        burst(&north, 4);
        let turns = burst(&west, 12);
        assert_eq!(rounds(&turns), [0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3]);
        assert_eq!(rounds(&burst(&north, 3)), [0; 3]);

        drop(turns);
        burst(&west, TURNS_UNTIL_ALONE as usize);
        assert_eq!(rounds(&burst(&west, 12)), [0; 12]);
    }

    #[test]
    fn a_peer_gains_little_by_spreading_a_burst_over_names() {
        let round_robin = RoundRobin::default();
        let turns: Vec<_> = (0..100)
            .flat_map(|name| burst(&round_robin.request_backlog("west", name), 7))
            .collect();
        assert_eq!(turns.last().unwrap().rounds_left, 25);
    }

    #[test]
    fn a_stream_sits_out_a_round_after_a_quantum() {
        let round_robin = RoundRobin::default();
        burst(&round_robin.request_backlog("north", "web"), 4);
        let mut pacer = round_robin.io_pacer("west", "web");
        let mut cx = Context::from_waker(std::task::Waker::noop());
        let is_ready = [QUANTUM / 2, QUANTUM / 2, 0, 0].map(|bytes| {
            pacer.record(bytes);
            pacer.poll_ready(&mut cx).is_ready()
        });
        assert_eq!(is_ready, [true, false, true, true]);
    }
}
