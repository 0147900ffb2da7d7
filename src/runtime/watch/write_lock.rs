//! A cell's write lock, which panics on re-entry instead of deadlocking.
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

/// Lets one thread at a time change a cell.
#[derive(Default)]
pub(super) struct WriteLock(Mutex<()>);

pub(super) struct WriteGuard<'a> {
    _guard: MutexGuard<'a, ()>,
}

impl WriteLock {
    /// Takes the lock, and panics if this thread already holds it. The derived cell whose function
    /// caused the panic catches and logs it, keeps its last value, and reports itself as stale.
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
