//! The connections of a port that anyone can use, and so anyone could fill.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::sync::Notify;

use crate::base::{
    admission::open_file_limit,
    capacity::{Capacity, Place, Shed},
    limits::Limits,
};

pub(super) struct Crowd {
    capacity: Capacity,
    /// Beyond this many, each newcomer has the oldest stranger asked to leave.
    comfortable: usize,
    oldest_first: Arc<Notify>,
}

/// Clones stand for the same connection.
#[derive(Clone)]
pub(super) struct Seat(Arc<Occupant>);

struct Occupant {
    _place: Place,
    oldest_first: Arc<Notify>,
    is_known: AtomicBool,
    is_leaving: AtomicBool,
}

impl Crowd {
    pub(super) fn new(port: &'static str, limits: &Limits, shed: &Shed) -> Self {
        let room = limits.max_connections.min(open_file_limit() / 4);
        Self {
            capacity: Capacity::new(port, limits, shed),
            comfortable: room - room / 8,
            oldest_first: Arc::default(),
        }
    }

    pub(super) fn seat(&self) -> Option<Seat> {
        if self.capacity.taken() > self.comfortable {
            self.oldest_first.notify_one();
        }
        let (_place, oldest_first) = (self.capacity.take().ok()?, self.oldest_first.clone());
        Some(Seat(Arc::new(Occupant {
            _place,
            oldest_first,
            is_known: false.into(),
            is_leaving: false.into(),
        })))
    }
}

impl Seat {
    /// Resolves when its connection should make room, which one that is known never has to.
    pub(super) async fn wanted(&self) {
        self.0.oldest_first.notified().await;
        if self.0.is_known.load(Relaxed) {
            self.0.oldest_first.notify_one();
            std::future::pending::<()>().await;
        }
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
