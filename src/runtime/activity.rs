//! Tracks whether a connection is doing any work, so that an idle one can give way to a newcomer.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The number of pieces of work, such as requests, that one connection has in progress.
#[derive(Clone, Default)]
pub(crate) struct Activity(Arc<AtomicUsize>);

/// Counts as one piece of work until it is dropped.
pub(crate) struct Busy(Activity);

impl Activity {
    pub(crate) fn begin(&self) -> Busy {
        self.0.fetch_add(1, Relaxed);
        Busy(self.clone())
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.0.load(Relaxed) == 0
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}
