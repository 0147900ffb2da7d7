//! The connections of a port that anyone can use, and so anyone could fill with idle ones.

use std::sync::Arc;

use tokio::sync::Notify;

use crate::base::{
    capacity::{Capacity, Place},
    limits::Limits,
};

pub(super) struct Crowd {
    capacity: Capacity,
    /// With fewer places left, each newcomer has the oldest asked to leave.
    reserve: usize,
    oldest_first: Arc<Notify>,
}

pub(super) struct Seat {
    _place: Place,
    oldest_first: Arc<Notify>,
}

impl Crowd {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            capacity: Capacity::new(limits),
            reserve: limits.max_connections / 8,
            oldest_first: Arc::default(),
        }
    }

    pub(super) fn seat(&self) -> Option<Seat> {
        if self.capacity.free() < self.reserve {
            self.oldest_first.notify_one();
        }
        Some(Seat { _place: self.capacity.take().ok()?, oldest_first: self.oldest_first.clone() })
    }
}

impl Seat {
    /// Resolves when its connection should close, once that has finished what it is doing.
    pub(super) async fn wanted(&self) {
        self.oldest_first.notified().await;
    }
}
