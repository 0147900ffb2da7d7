//! The connections of a port that anyone can use, and so anyone could fill.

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

pub(super) struct ConnectionLimiter {
    capacity: Capacity,
    /// Beyond this many, each newcomer has the oldest stranger asked to leave.
    soft_limit: usize,
    evict_oldest: Notify,
}

/// Clones stand for the same connection.
#[derive(Clone)]
pub(super) struct ConnectionSlot(Arc<SlotInner>);

struct SlotInner {
    _permit: ConnectionPermit,
    limiter: Arc<ConnectionLimiter>,
    is_authenticated: AtomicBool,
    is_evicted: AtomicBool,
}

impl ConnectionLimiter {
    pub(crate) fn new(port: &'static str, limits: &Limits, shed: &ShedCounter) -> Arc<Self> {
        let capacity = Capacity::new(port, limits, shed);
        let max_connections = limits.max_connections.min(open_file_limit() / 4);
        Arc::new(Self {
            capacity,
            soft_limit: max_connections - max_connections / 8,
            evict_oldest: Notify::new(),
        })
    }

    pub(super) fn try_acquire(self: &Arc<Self>) -> Option<ConnectionSlot> {
        if self.capacity.taken() > self.soft_limit {
            self.evict_oldest.notify_one();
        }
        let permit = self.capacity.take().ok()?;
        Some(ConnectionSlot(Arc::new(SlotInner {
            _permit: permit,
            limiter: self.clone(),
            is_authenticated: false.into(),
            is_evicted: false.into(),
        })))
    }
}

impl ConnectionSlot {
    /// Resolves when its connection should make room, which one that is known never has to.
    pub(crate) async fn evicted(&self) {
        self.0.limiter.evict_oldest.notified().await;
        if self.0.is_authenticated.load(Relaxed) {
            self.0.limiter.evict_oldest.notify_one();
            std::future::pending::<()>().await;
        }
        self.0.limiter.capacity.count_shed();
        self.0.is_evicted.store(true, Relaxed);
    }

    /// Its client has shown a token, or needs none.
    pub(super) fn mark_authenticated(&self) {
        self.0.is_authenticated.store(true, Relaxed);
    }

    pub(super) fn is_evicted(&self) -> bool {
        self.0.is_evicted.load(Relaxed)
    }
}
