//! Lock-free weighted selection, used both for traffic splits and for endpoints.

use std::sync::atomic::{AtomicU32, Ordering};

/// A fixed list of items that are picked in proportion to their weights.
#[derive(Debug)]
pub(crate) struct Balancer<T> {
    items: Vec<T>,
    /// The running total of the weights. Item `i` owns the positions from the previous total up to,
    /// but not including, `cumulative_weights[i]`.
    cumulative_weights: Vec<u64>,
    /// The round-robin counter. It starts at a random value.
    counter: AtomicU32,
}

impl<T> Balancer<T> {
    /// Creates a balancer over `items`. A weight of 0 is treated as 1.
    pub(crate) fn new(items: Vec<T>, weight: impl Fn(&T) -> u32) -> Self {
        // Divide the weights by their greatest common divisor, so that a full round, after which
        // every item has had exactly its share, is as short as possible.
        let weight = |item| u64::from(weight(item).max(1));
        let divisor = items.iter().map(weight).fold(0, greatest_common_divisor);
        let mut total = 0;
        let running_total = |item| {
            total += weight(item) / divisor;
            total
        };
        Self {
            cumulative_weights: items.iter().map(running_total).collect(),
            items,
            counter: fastrand::u32(..1 << 16).into(),
        }
    }

    pub(crate) fn items(&self) -> &[T] {
        &self.items
    }

    /// Picks the next item by weighted round robin. Returns `None` if there are no items.
    pub(crate) fn next(&self) -> Option<&T> {
        // Stepping by a large prime, modulo the total weight, visits every position once in each
        // round. For most totals, it also interleaves the items instead of picking each in a run.
        const STRIDE: u64 = 2_654_435_761;
        match self.items.as_slice() {
            [only] => Some(only),
            _ => self.item_at(u64::from(self.counter.fetch_add(1, Ordering::Relaxed)) * STRIDE),
        }
    }

    /// Picks an item at random, in proportion to its weight.
    pub(crate) fn random(&self) -> Option<&T> {
        self.item_at(fastrand::u64(..))
    }

    fn item_at(&self, position: u64) -> Option<&T> {
        let position = position % self.cumulative_weights.last()?;
        self.items.get(
            self.cumulative_weights
                .partition_point(|total| *total <= position),
        )
    }
}

fn greatest_common_divisor(first: u64, second: u64) -> u64 {
    if second == 0 {
        first
    } else {
        greatest_common_divisor(second, first % second)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a balancer whose items are the indexes of `weights`.
    fn balancer(weights: &[u32]) -> Balancer<usize> {
        Balancer::new((0..weights.len()).collect(), |index| weights[*index])
    }

    /// Returns how often each item is chosen in `picks` round-robin picks.
    fn count_picks(balancer: &Balancer<usize>, picks: usize) -> Vec<usize> {
        let mut counts = vec![0; balancer.items().len()];
        for _ in 0..picks {
            counts[*balancer.next().unwrap()] += 1;
        }
        counts
    }

    #[test]
    fn an_empty_balancer_picks_nothing() {
        assert_eq!(balancer(&[]).next(), None);
        assert_eq!(balancer(&[]).random(), None);
    }

    #[test]
    fn a_single_item_is_always_picked() {
        assert_eq!(count_picks(&balancer(&[7]), 3), [3]);
        assert_eq!(balancer(&[7]).random(), Some(&0));
    }

    #[test]
    fn shares_are_exact_after_every_shortest_round() {
        let balancer = balancer(&[500, 300, 200]);
        for _ in 0..5 {
            assert_eq!(count_picks(&balancer, 10), [5, 3, 2]);
        }
    }

    #[test]
    fn a_weight_of_zero_counts_as_one() {
        assert_eq!(count_picks(&balancer(&[0, 2]), 3), [1, 2]);
    }

    #[test]
    fn picks_are_interleaved_within_a_long_round() {
        let balancer = balancer(&[51, 49]);
        for _ in 0..20 {
            assert!(!count_picks(&balancer, 5).contains(&0));
        }
    }

    #[test]
    fn each_item_owns_as_many_positions_as_its_weight() {
        let balancer = balancer(&[1, 3, 2]);
        let owners: Vec<_> = (0..7)
            .map(|position| *balancer.item_at(position).unwrap())
            .collect();
        assert_eq!(owners, [0, 1, 1, 1, 2, 2, 0]);
    }

    #[test]
    fn the_largest_weights_do_not_overflow() {
        let balancer = balancer(&[u32::MAX, u32::MAX - 1]);
        balancer.counter.store(u32::MAX, Ordering::Relaxed);
        assert!(balancer.next().is_some());
        assert_eq!(balancer.item_at(u64::from(u32::MAX)), Some(&1));
    }

    #[test]
    fn random_picks_follow_the_weights() {
        fastrand::seed(1);
        let balancer = balancer(&[9, 1]);
        let light = (0..10_000)
            .filter(|_| balancer.random() == Some(&1))
            .count();
        assert!((800..1200).contains(&light), "{light}");
    }
}
