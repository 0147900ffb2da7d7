//! Weighted round robin, without a lock.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::base::error::{Error, Result};

/// How many endpoints one call tries before it gives up.
const MAX_ATTEMPTS: usize = 4;

#[derive(Debug)]
pub(crate) struct Balancer<T> {
    items: Vec<T>,
    /// The running total of the weights.
    bounds: Vec<u64>,
    turn: AtomicU32,
}

impl<T> Balancer<T> {
    pub(crate) fn new(items: Vec<T>, weight: impl Fn(&T) -> u16) -> Self {
        let mut total = 0;
        let running = |item| {
            total += u64::from(weight(item).max(1));
            total
        };
        Self { bounds: items.iter().map(running).collect(), items, turn: fastrand::u32(..1 << 16).into() }
    }

    pub(crate) fn items(&self) -> &[T] {
        &self.items
    }

    /// Runs `attempt` on the item whose turn it is, then on the next few, until one succeeds.
    pub(crate) async fn first_success<'a, F, U>(
        &'a self,
        if_empty: impl FnOnce() -> Error,
        attempt: impl Fn(&'a T) -> F,
    ) -> Result<U>
    where
        F: Future<Output = Result<U>>,
    {
        let mut failure = None;
        for item in self.candidates() {
            match attempt(item).await {
                Ok(value) => return Ok(value),
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.unwrap_or_else(if_empty))
    }

    fn candidates(&self) -> impl Iterator<Item = &T> {
        // A prime stride visits every position once a round, with a heavy item's turns spread out.
        const STRIDE: u64 = 2_654_435_761;
        let position =
            u64::from(self.turn.fetch_add(1, Ordering::Relaxed)) * STRIDE % self.bounds.last().unwrap_or(&1);
        let (before, from) = self.items.split_at(self.bounds.partition_point(|bound| *bound <= position));
        from.iter().chain(before).take(MAX_ATTEMPTS)
    }
}
