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
    comfortable: usize,
    oldest_first: Notify,
}

/// Clones stand for the same connection.
#[derive(Clone)]
pub(super) struct ConnectionSlot(Arc<SlotInner>);

struct SlotInner {
    _place: ConnectionPermit,
    crowd: Arc<ConnectionLimiter>,
    is_known: AtomicBool,
    is_leaving: AtomicBool,
}

impl ConnectionLimiter {
    pub(crate) fn new(port: &'static str, limits: &Limits, shed: &ShedCounter) -> Arc<Self> {
        let (capacity, room) = (
            Capacity::new(port, limits, shed),
            limits.max_connections.min(open_file_limit() / 4),
        );
        Arc::new(Self {
            capacity,
            comfortable: room - room / 8,
            oldest_first: Notify::new(),
        })
    }

    pub(super) fn seat(self: &Arc<Self>) -> Option<ConnectionSlot> {
        if self.capacity.taken() > self.comfortable {
            self.oldest_first.notify_one();
        }
        let (_place, crowd) = (self.capacity.take().ok()?, self.clone());
        Some(ConnectionSlot(Arc::new(SlotInner {
            _place,
            crowd,
            is_known: false.into(),
            is_leaving: false.into(),
        })))
    }
}

impl ConnectionSlot {
    /// Resolves when its connection should make room, which one that is known never has to.
    pub(crate) async fn wanted(&self) {
        self.0.crowd.oldest_first.notified().await;
        if self.0.is_known.load(Relaxed) {
            self.0.crowd.oldest_first.notify_one();
            std::future::pending::<()>().await;
        }
        self.0.crowd.capacity.count_shed();
        self.0.is_leaving.store(true, Relaxed);
    }

    /// Its client has shown a token, or needs none.
    pub(super) fn mark_known(&self) {
        self.0.is_known.store(true, Relaxed);
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.0.is_leaving.load(Relaxed)
    }
}
