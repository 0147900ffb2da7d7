//! A lock-free limit on the number of open connections.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use super::{
    error::{Result, error},
    limits::Limits,
    log,
};

/// Enforces `Limits::max_connections` for a listener by handing out [`ConnectionPermit`]s.
pub(crate) struct Capacity {
    /// How many more permits can be taken.
    free: Arc<AtomicUsize>,
    limit: usize,
    /// Names the kind of listener in log lines.
    port_kind: &'static str,
    shed: ShedCounter,
}

/// A slot for one open connection. Dropping the permit frees the slot.
pub(crate) struct ConnectionPermit(Arc<AtomicUsize>);

/// Counts the connections that were shed, which means rejected or closed to stay within the limit.
/// All the listeners of one workload, proxy or server share a counter.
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

    /// Returns the number of permits that are in use.
    pub(crate) fn in_use(&self) -> usize {
        self.limit - self.free.load(Relaxed)
    }

    /// Returns a permit for one connection. If the limit is reached, counts the connection as shed
    /// and fails.
    pub(crate) fn try_acquire(&self) -> Result<ConnectionPermit> {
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

    /// Counts and logs one connection that was rejected or closed because of the limit.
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
