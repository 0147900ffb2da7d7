//! A cell's write lock, which panics on re-entry instead of deadlocking. A *cell* holds the value
//! behind a watch.
//!
//! A cell stays locked while its change propagates to the watches that are derived from it. If a
//! function that computes one of those watches published to the same cell, its thread would wait
//! for a lock that it already holds.

use std::cell::RefCell;

use parking_lot::{Mutex, MutexGuard};

thread_local! {
    /// The addresses of the write locks that this thread holds.
    static HELD_LOCKS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

pub(super) const REENTRY_MESSAGE: &str =
    "a function that computes a watch has published to a watch that it is computed from";

/// Returns whether this thread holds any cell's write lock, and so is in the middle of a change.
pub(super) fn holds_any() -> bool {
    HELD_LOCKS.with_borrow(|locks| !locks.is_empty())
}

/// Lets one thread at a time change a cell.
#[derive(Default)]
pub(super) struct WriteLock(Mutex<()>);

/// Holds a [`WriteLock`]. Guards must be dropped in the reverse of the order in which they were
/// taken, or all together, because dropping a guard removes the last address from `HELD_LOCKS`.
pub(super) struct WriteGuard<'a> {
    _guard: MutexGuard<'a, ()>,
}

impl WriteLock {
    /// Takes the lock, and panics if this thread already holds it. If the panic happens while a
    /// derived cell is being computed, that cell catches and logs the panic, keeps its last value,
    /// and reports itself as stale.
    pub(super) fn lock(&self) -> WriteGuard<'_> {
        assert!(!self.is_held_by_this_thread(), "{REENTRY_MESSAGE}");
        let guard = self.0.lock();
        HELD_LOCKS.with_borrow_mut(|locks| locks.push(self.address()));
        WriteGuard { _guard: guard }
    }

    pub(super) fn is_held_by_this_thread(&self) -> bool {
        HELD_LOCKS.with_borrow(|locks| locks.contains(&self.address()))
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Drop for WriteGuard<'_> {
    fn drop(&mut self) {
        HELD_LOCKS.with_borrow_mut(Vec::pop);
    }
}
