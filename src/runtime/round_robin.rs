//! Shares the process's CPU time fairly between callers.
//!
//! tokio runs ready tasks in the order of their arrival. If one caller has hundreds of requests or
//! connections ready, each step of another caller's request waits for them all. So a caller gets only
//! a *quantum* of work done in each *round* of the event loop, in which tokio runs the ready tasks and
//! looks for I/O. The caller's other work is its *backlog*, which sits out some rounds.
//!
//! A round with nothing else to do takes microseconds, so a caller that is alone is not slowed down.
//! No task waits for another, so a task that is stuck or no longer polled cannot block its caller.

use std::{
    hash::Hash,
    pin::pin,
    task::{Context, Poll},
};

use super::quota::{Hold, MaxShare, Quota, Share};

/// Work is measured by the number of bytes that could be forwarded in the same time. This is the
/// work of starting a request, which is also the least work for which a task waits.
const REQUEST: usize = 16 << 10;
/// The work of a read or a write, apart from its bytes.
const SYSTEM_CALL: usize = 4 << 10;
/// The work that one caller may do in a round.
const QUANTUM: usize = 16 * REQUEST;
/// The work that all the callers of a group may do in a round.
const GROUP_QUANTUM: usize = 4 * QUANTUM;
/// The most rounds that a task sits out. Each costs a poll, which must stay cheap beside the work.
const MAX_ROUNDS: usize = 64;

/// The backlogs of all callers.
pub(crate) struct RoundRobin(Quota);

/// One caller's work that is waiting for its turn.
pub(crate) struct Backlog(Share);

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
        Self(Quota::new(usize::MAX, MaxShare::Most))
    }
}

impl RoundRobin {
    /// Returns the backlog of `member` in `group`. See [`Quota`] for those terms.
    pub(crate) fn backlog(&self, group: impl Hash, member: impl Hash) -> Backlog {
        Backlog(self.0.share(group, member))
    }
}

impl WorkMeter {
    /// Counts a new request, and returns the turn that it has to wait for.
    pub(crate) fn start_request(&mut self, backlog: &Backlog) -> Turn {
        self.0 += REQUEST;
        self.next_turn(backlog, REQUEST)
    }

    /// Joins `backlog` with `work`, if the caller has a backlog or the connection has used a quantum.
    fn next_turn(&mut self, Backlog(share): &Backlog, work: usize) -> Turn {
        if self.0 < REQUEST || (self.0 < QUANTUM && share.used() == 0) {
            return Turn::default();
        }
        self.0 = 0;
        let rounds_ahead = (share.used() / QUANTUM).max(share.used_by_group() / GROUP_QUANTUM);
        Turn {
            rounds_left: MAX_ROUNDS.min(rounds_ahead + 1),
            work: Some(share.hold(work)),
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
    pub(crate) fn new(backlog: Backlog) -> Self {
        Self {
            backlog,
            meter: WorkMeter::default(),
            turn: Turn::default(),
        }
    }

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
