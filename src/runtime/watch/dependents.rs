//! The derived watches and permits that depend on one cell.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::batch::{Batch, Dependent};

/// The lock orders a subscription against a change: a publisher stores its value before it takes the lock, and a
/// subscriber reads the value after it has released the lock. So either the publisher sees the subscriber, or the
/// subscriber sees the new value.
pub(super) struct Dependents(Mutex<Subscribers>);

struct Subscribers {
    members: Vec<Weak<dyn Dependent>>,
    /// How many more subscribers may come or go before the list is cleared of those that were dropped.
    until_sweep: usize,
}

impl Dependents {
    const MIN_SWEEP: usize = 64;

    pub(super) fn new() -> Self {
        Self(Mutex::new(Subscribers {
            members: Vec::new(),
            until_sweep: Self::MIN_SWEEP,
        }))
    }

    pub(super) fn add(&self, dependent: Weak<dyn Dependent>) {
        let mut subscribers = self.0.lock();
        subscribers.members.push(dependent);
        subscribers.count_turnover();
    }

    /// Notes that a subscriber has been dropped. Its entry holds memory until the next sweep.
    pub(super) fn count_turnover(&self) {
        self.0.lock().count_turnover();
    }

    /// Adds every live subscriber to `batch`.
    pub(super) fn schedule(&self, batch: &mut Batch) {
        let live: Vec<Arc<dyn Dependent>> = {
            let mut subscribers = self.0.lock();
            subscribers.sweep();
            subscribers
                .members
                .iter()
                .filter_map(Weak::upgrade)
                .collect()
        };
        // The lock is free by now, because dropping the last reference to a subscriber takes it.
        for dependent in live {
            batch.schedule(dependent);
        }
    }
}

impl Subscribers {
    fn count_turnover(&mut self) {
        match self.until_sweep.checked_sub(1) {
            Some(left) => self.until_sweep = left,
            None => self.sweep(),
        }
    }

    fn sweep(&mut self) {
        self.members.retain(|member| member.strong_count() > 0);
        self.until_sweep = (self.members.len() / 2).max(Dependents::MIN_SWEEP);
        self.members.shrink_to(8 * self.until_sweep);
    }
}
