//! Limits the connections on a port that unauthenticated clients can reach.
//!
//! Anyone could fill such a port with idle connections. So when the port is nearly full, each new
//! connection evicts the oldest connection that has not authenticated.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::sync::Notify;

use crate::runtime::{
    accept::open_file_limit,
    capacity::{Capacity, ConnectionPermit, ShedCounter},
    limits::Limits,
};

/// The connection limit of one port.
pub(super) struct ConnectionLimiter {
    capacity: Capacity,
    /// Above this many connections, each new connection evicts the oldest unauthenticated one.
    soft_limit: usize,
    /// Signals an eviction. Every connection waits on this `Notify`, which wakes its waiters in
    /// order, so the oldest connection is woken first.
    evict_oldest: Notify,
}

/// One connection's share of the limit, which is released when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct ConnectionSlot(Arc<SlotInner>);

struct SlotInner {
    _permit: ConnectionPermit,
    limiter: Arc<ConnectionLimiter>,
    is_authenticated: AtomicBool,
    is_evicted: AtomicBool,
}

impl ConnectionLimiter {
    /// Creates a limiter. `port` names the port in the log, and `shed` counts the connections that
    /// are rejected or evicted.
    pub(crate) fn new(port: &'static str, limits: &Limits, shed: &ShedCounter) -> Arc<Self> {
        let capacity = Capacity::new(port, limits, shed);
        // If the process's file descriptors would run out before the limit is reached, the port makes do
        // with a quarter of them. Eviction starts at seven eighths of the resulting limit.
        let max_connections = if limits.max_connections < open_file_limit() {
            limits.max_connections
        } else {
            open_file_limit() / 4
        };
        Arc::new(Self {
            capacity,
            soft_limit: max_connections - max_connections / 8,
            evict_oldest: Notify::new(),
        })
    }

    /// Takes a slot for a new connection, or returns `None` if the port is full.
    pub(super) fn try_acquire(self: &Arc<Self>) -> Option<ConnectionSlot> {
        if self.capacity.in_use() > self.soft_limit {
            self.evict_oldest.notify_one();
        }
        let permit = self.capacity.try_acquire().ok()?;
        Some(ConnectionSlot(Arc::new(SlotInner {
            _permit: permit,
            limiter: self.clone(),
            is_authenticated: false.into(),
            is_evicted: false.into(),
        })))
    }
}

impl ConnectionSlot {
    /// Resolves when this connection should close to make room for a newer one. Never resolves for
    /// an authenticated connection.
    pub(crate) async fn evicted(&self) {
        self.0.limiter.evict_oldest.notified().await;
        if self.0.is_authenticated.load(Relaxed) {
            // Pass the eviction on to the next oldest connection.
            self.0.limiter.evict_oldest.notify_one();
            std::future::pending::<()>().await;
        }
        self.0.limiter.capacity.count_shed();
        self.0.is_evicted.store(true, Relaxed);
    }

    /// Exempts this connection from eviction, because its client has sent a valid token or needs
    /// none.
    pub(super) fn mark_authenticated(&self) {
        self.0.is_authenticated.store(true, Relaxed);
    }

    pub(super) fn is_evicted(&self) -> bool {
        self.0.is_evicted.load(Relaxed)
    }
}
