//! A bound on open connections that takes no lock.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use super::{
    error::{Result, error},
    limits::Limits,
    log,
};

pub(crate) struct Capacity {
    free: Arc<AtomicUsize>,
    limit: usize,
    /// Which kind of port, for the log.
    port_kind: &'static str,
    shed: ShedCounter,
}

/// One connection's place, until it is dropped.
pub(crate) struct ConnectionPermit(Arc<AtomicUsize>);

/// How many connections have found no place or had to give theirs up, over all the ports of a workload, proxy or server.
#[derive(Clone, Default)]
pub(crate) struct ShedCounter(Arc<AtomicU64>);

impl Capacity {
    pub(crate) fn new(port_kind: &'static str, limits: &Limits, shed: &ShedCounter) -> Self {
        let limit = limits.max_connections;
        Self {
            free: Arc::new(limit.into()),
            limit,
            port_kind,
            shed: shed.clone(),
        }
    }

    pub(crate) fn taken(&self) -> usize {
        self.limit - self.free.load(Relaxed)
    }

    pub(crate) fn take(&self) -> Result<ConnectionPermit> {
        if self
            .free
            .fetch_update(Relaxed, Relaxed, |free| free.checked_sub(1))
            .is_ok()
        {
            return Ok(ConnectionPermit(self.free.clone()));
        }
        self.count_shed();
        Err(error!(
            Unavailable,
            "max_connections ({}) is reached", self.limit
        ))
    }

    pub(crate) fn count_shed(&self) {
        let shed = self.shed.0.fetch_add(1, Relaxed) + 1;
        log::limited!(
            warn,
            port = self.port_kind,
            limit = self.limit,
            shed,
            "connections are being closed to stay within max_connections"
        );
    }
}

impl ShedCounter {
    pub(crate) fn count(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.fetch_add(1, Relaxed);
    }
}
