//! Weighted choice, without a lock.

use std::sync::atomic::{AtomicU32, Ordering};

#[derive(Debug)]
pub(crate) struct Balancer<T> {
    items: Vec<T>,
    /// The running total of the weights.
    bounds: Vec<u64>,
    turn: AtomicU32,
}

impl<T> Balancer<T> {
    pub(crate) fn new(items: Vec<T>, weight: impl Fn(&T) -> u32) -> Self {
        // In lowest terms, so that the shares are exact after the shortest round.
        let weight = |item| u64::from(weight(item).max(1));
        let (unit, mut total) = (items.iter().map(weight).fold(0, greatest_common_divisor), 0);
        let running = |item| {
            total += weight(item) / unit;
            total
        };
        Self {
            bounds: items.iter().map(running).collect(),
            items,
            turn: fastrand::u32(..1 << 16).into(),
        }
    }

    pub(crate) fn items(&self) -> &[T] {
        &self.items
    }

    /// Round robin.
    pub(crate) fn next(&self) -> Option<&T> {
        // A prime stride visits every position once a round, with a heavy item's turns spread out.
        const STRIDE: u64 = 2_654_435_761;
        match self.items.as_slice() {
            [only] => Some(only),
            _ => self.at(u64::from(self.turn.fetch_add(1, Ordering::Relaxed)) * STRIDE),
        }
    }

    pub(crate) fn random(&self) -> Option<&T> {
        self.at(fastrand::u64(..))
    }

    fn at(&self, position: u64) -> Option<&T> {
        let position = position % self.bounds.last()?;
        self.items
            .get(self.bounds.partition_point(|bound| *bound <= position))
    }
}

fn greatest_common_divisor(first: u64, second: u64) -> u64 {
    if second == 0 {
        first
    } else {
        greatest_common_divisor(second, first % second)
    }
}
