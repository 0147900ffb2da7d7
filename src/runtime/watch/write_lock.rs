//! Turns a deadlock into a clear failure.
//!
//! A cell stays locked while its change spreads to the watches that are derived from it. If a function that computes
//! one of those publishes to the same cell, its thread would wait for itself.

use std::cell::RefCell;

use parking_lot::{Mutex, MutexGuard};

thread_local! {
    /// The addresses of the write locks that this thread holds.
    static HELD_LOCKS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

/// Lets one thread at a time change a cell.
#[derive(Default)]
pub(super) struct WriteLock(Mutex<()>);

pub(super) struct WriteGuard<'a> {
    _guard: MutexGuard<'a, ()>,
}

impl WriteLock {
    /// Panics if this thread holds the lock already. The cell whose function has caused that catches the panic,
    /// logs it, keeps its last value and reports itself as stale.
    pub(super) fn lock(&self) -> WriteGuard<'_> {
        let address = std::ptr::from_ref(self).addr();
        assert!(
            !HELD_LOCKS.with_borrow(|locks| locks.contains(&address)),
            "a function that computes a watch has published to a watch that it is computed from"
        );
        let guard = self.0.lock();
        HELD_LOCKS.with_borrow_mut(|locks| locks.push(address));
        WriteGuard { _guard: guard }
    }
}

impl Drop for WriteGuard<'_> {
    fn drop(&mut self) {
        HELD_LOCKS.with_borrow_mut(Vec::pop);
    }
}
