//! A bound on open connections that takes no lock.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{
    error::{Result, error},
    limits::Limits,
};

pub(crate) struct Capacity {
    free: Arc<AtomicUsize>,
    limit: usize,
}

/// One connection's place, until it is dropped.
pub(crate) struct Place(Arc<AtomicUsize>);

impl Capacity {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self { free: Arc::new(limits.max_connections.into()), limit: limits.max_connections }
    }

    pub(crate) fn taken(&self) -> usize {
        self.limit - self.free.load(Relaxed)
    }

    pub(crate) fn take(&self) -> Result<Place> {
        let limit = self.limit;
        let free = self.free.fetch_update(Relaxed, Relaxed, |free| free.checked_sub(1));
        if free.map_err(|_| error!(Unavailable, "max_connections ({limit}) is reached"))? == 1 {
            tracing::warn!(limit, "max_connections is reached; further connections are closed");
        }
        Ok(Place(self.free.clone()))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_add(1, Relaxed);
    }
}
