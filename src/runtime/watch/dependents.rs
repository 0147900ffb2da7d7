//! The list of what depends on one cell.

use std::sync::{
    Weak,
    atomic::{AtomicUsize, Ordering, fence},
    mpsc,
};

use parking_lot::Mutex;

use super::batch::{Batch, Dependent};

/// Every connection subscribes here, so joining goes through a lock-free queue and never waits.
pub(super) struct Dependents {
    inbox: mpsc::Sender<Weak<dyn Dependent>>,
    /// How many more may join or leave before the dead ones are cleared out.
    until_sweep: AtomicUsize,
    roll: Mutex<Subscribers>,
}

struct Subscribers {
    inbox: mpsc::Receiver<Weak<dyn Dependent>>,
    members: Vec<Weak<dyn Dependent>>,
}

impl Dependents {
    const MIN_SWEEP: usize = 64;

    pub(super) fn new() -> Self {
        let (sender, inbox) = mpsc::channel();
        Self {
            inbox: sender,
            until_sweep: AtomicUsize::new(Self::MIN_SWEEP),
            roll: Mutex::new(Subscribers { inbox, members: Vec::new() }),
        }
    }

    pub(super) fn add(&self, dependent: Weak<dyn Dependent>) {
        _ = self.inbox.send(dependent);
        // With the fence in `schedule`: either the publisher sees us, or we see its value.
        fence(Ordering::SeqCst);
        self.count_turnover();
    }

    pub(super) fn count_turnover(&self) {
        let count_down = |left: usize| left.checked_sub(1);
        if self.until_sweep.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count_down).is_err()
            && let Some(mut roll) = self.roll.try_lock()
        {
            self.sweep(&mut roll);
        }
    }

    pub(super) fn schedule(&self, batch: &mut Batch) {
        fence(Ordering::SeqCst);
        let mut roll = self.roll.lock();
        self.sweep(&mut roll);
        for dependent in roll.members.iter().filter_map(Weak::upgrade) {
            batch.schedule(dependent);
        }
    }

    fn sweep(&self, Subscribers { inbox, members }: &mut Subscribers) {
        members.extend(inbox.try_iter());
        members.retain(|member| member.strong_count() > 0);
        let room = (members.len() / 2).max(Self::MIN_SWEEP);
        members.shrink_to(8 * room);
        self.until_sweep.store(room, Ordering::Relaxed);
    }
}
