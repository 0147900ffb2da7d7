//! The derived watches and access `Permit`s that depend on one cell, which is one value in the
//! graph of watches. This file calls them the cell's dependents, or its subscribers.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::batch::{Batch, Dependent};

/// The list of a cell's dependents.
///
/// The lock orders a subscription against a change: a publisher stores its value before it takes
/// the lock, and a subscriber reads the value after it has released the lock. So either the
/// publisher sees the subscriber, or the subscriber sees the new value.
pub(super) struct Dependents(Mutex<Subscribers>);

struct Subscribers {
    entries: Vec<Weak<dyn Dependent>>,
    /// How many more subscribers may be added or dropped before the next sweep, which removes the
    /// entries of dropped subscribers.
    changes_until_sweep: usize,
}

impl Dependents {
    /// Keeps a short list from being swept every time that a subscriber is added or dropped.
    const MIN_CHANGES_BETWEEN_SWEEPS: usize = 64;

    pub(super) fn new() -> Self {
        Self(Mutex::new(Subscribers {
            entries: Vec::new(),
            changes_until_sweep: Self::MIN_CHANGES_BETWEEN_SWEEPS,
        }))
    }

    pub(super) fn add(&self, dependent: Weak<dyn Dependent>) {
        let mut subscribers = self.0.lock();
        subscribers.entries.push(dependent);
        subscribers.sweep_if_due();
    }

    /// Notes that a subscriber has been dropped. Its entry holds memory until the next sweep.
    pub(super) fn note_dropped(&self) {
        self.0.lock().sweep_if_due();
    }

    /// Adds every live subscriber to `batch`.
    pub(super) fn schedule(&self, batch: &mut Batch) {
        for dependent in self.live() {
            batch.schedule(dependent);
        }
    }

    /// Returns whether this thread is computing a subscriber, or a watch that is derived from one.
    pub(super) fn any_computing_on_this_thread(&self) -> bool {
        self.live()
            .iter()
            .any(|dependent| dependent.is_computing_on_this_thread())
    }

    /// Returns the subscribers that still exist. They are collected into a `Vec` so that the caller
    /// uses them without the lock held: dropping the last reference to a subscriber takes the lock
    /// again.
    fn live(&self) -> Vec<Arc<dyn Dependent>> {
        let mut subscribers = self.0.lock();
        subscribers.sweep();
        subscribers
            .entries
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }
}

impl Subscribers {
    /// Counts one added or dropped subscriber, and sweeps once enough have been counted.
    fn sweep_if_due(&mut self) {
        match self.changes_until_sweep.checked_sub(1) {
            Some(remaining) => self.changes_until_sweep = remaining,
            None => self.sweep(),
        }
    }

    /// Removes the entries of dropped subscribers. The distance to the next sweep grows with the
    /// list, so that the amortized cost of adding or dropping a subscriber stays constant.
    fn sweep(&mut self) {
        self.entries.retain(|entry| entry.strong_count() > 0);
        self.changes_until_sweep =
            (self.entries.len() / 2).max(Dependents::MIN_CHANGES_BETWEEN_SWEEPS);
        self.entries.shrink_to(8 * self.changes_until_sweep);
    }
}
