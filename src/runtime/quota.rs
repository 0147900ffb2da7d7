//! A limited resource that callers share fairly, such as connections or bytes of buffer space.
//!
//! Nothing is set aside for a caller in advance. Instead, what a caller may hold depends on how much
//! is still free, as with the "dynamic thresholds" by which network switches share packet memory. A
//! caller that takes all it can therefore always leaves some of the resource to a newcomer.
//!
//! Each caller is a *member* of a *group*: a service belongs to a peer, for example. The group's use
//! counts against each of its members, so a peer gains little by inventing more services.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use foldhash::HashMap;
use parking_lot::Mutex;

/// How much of a resource one caller may take while no other caller wants any.
#[derive(Clone, Copy)]
pub(crate) enum MaxShare {
    /// A third for one member, and half for a whole group.
    Third,
    /// Eight ninths for one member, and sixteen seventeenths for a whole group.
    Most,
}

/// A resource, and the shares of the callers that use it.
pub(crate) struct Quota {
    total: Arc<Total>,
    /// The hasher has a random key, so a caller cannot choose a name that collides with another's.
    hasher: RandomState,
    groups: Mutex<WeakMap<AtomicUsize>>,
    members: Mutex<WeakMap<Member>>,
}

struct Total {
    limit: usize,
    used: AtomicUsize,
    /// A member's use plus its group's use must stay within this multiple of the free amount.
    free_multiple: usize,
}

/// One member's access to a [`Quota`].
#[derive(Clone)]
pub(crate) struct Share(Arc<Member>);

struct Member {
    used: AtomicUsize,
    group_used: Arc<AtomicUsize>,
    total: Arc<Total>,
}

/// An amount of the resource, which counts against a [`Share`] until this value is dropped.
pub(crate) struct Hold {
    share: Share,
    amount: usize,
}

/// Values by the hash of their key, each kept for as long as someone else refers to it.
struct WeakMap<T>(HashMap<u64, Weak<T>>);

impl Quota {
    pub(crate) fn new(limit: usize, max_share: MaxShare) -> Self {
        let free_multiple = match max_share {
            MaxShare::Third => 1,
            MaxShare::Most => 16,
        };
        Self {
            total: Arc::new(Total {
                limit,
                used: 0.into(),
                free_multiple,
            }),
            hasher: RandomState::new(),
            groups: Mutex::new(WeakMap(HashMap::default())),
            members: Mutex::new(WeakMap(HashMap::default())),
        }
    }

    pub(crate) fn limit(&self) -> usize {
        self.total.limit
    }

    /// Returns the amount that all members hold together.
    pub(crate) fn used(&self) -> usize {
        self.total.used.load(Relaxed)
    }

    /// Returns the share of `member` in `group`.
    pub(crate) fn share(&self, group: impl Hash, member: impl Hash) -> Share {
        let group_id = self.hasher.hash_one(group);
        let member_id = self.hasher.hash_one((group_id, member));
        Share(self.members.lock().get_or_insert(member_id, || Member {
            used: 0.into(),
            group_used: self.groups.lock().get_or_insert(group_id, || 0.into()),
            total: self.total.clone(),
        }))
    }
}

impl Share {
    /// Returns the amount that the member holds.
    pub(crate) fn used(&self) -> usize {
        self.0.used.load(Relaxed)
    }

    /// Returns the amount that all members may hold together.
    pub(crate) fn limit(&self) -> usize {
        self.0.total.limit
    }

    /// Returns the amount that the member's whole group holds.
    pub(crate) fn used_by_group(&self) -> usize {
        self.0.group_used.load(Relaxed)
    }

    /// Returns whether the member holds more than it may, given how much is free.
    pub(crate) fn is_exceeded(&self) -> bool {
        let Member {
            used,
            group_used,
            total,
        } = &*self.0;
        let free = total.limit.saturating_sub(total.used.load(Relaxed));
        used.load(Relaxed) + group_used.load(Relaxed) > free.saturating_mul(total.free_multiple)
    }

    /// Takes one unit, unless the member has exceeded its share or no unit is free.
    pub(crate) fn try_take(&self) -> Option<Hold> {
        if self.is_exceeded() {
            return None;
        }
        self.take_any_free()
    }

    /// Takes one unit if any is free, however many the member holds already.
    pub(crate) fn take_any_free(&self) -> Option<Hold> {
        let total = &self.0.total;
        let add_one = |used| (used < total.limit).then(|| used + 1);
        total.used.fetch_update(Relaxed, Relaxed, add_one).ok()?;
        self.0.used.fetch_add(1, Relaxed);
        self.0.group_used.fetch_add(1, Relaxed);
        Some(Hold {
            share: self.clone(),
            amount: 1,
        })
    }

    /// Counts an `amount` that is in use already, even if that exceeds the share.
    pub(crate) fn hold(&self, amount: usize) -> Hold {
        let mut hold = Hold {
            share: self.clone(),
            amount: 0,
        };
        hold.resize(amount);
        hold
    }
}

impl Hold {
    /// Resizes the hold, unless that would make it grow while its share is exceeded. Returns whether
    /// it has been resized.
    pub(crate) fn resize_within_share(&mut self, amount: usize) -> bool {
        let is_allowed = amount < self.amount || !self.share.is_exceeded();
        if is_allowed {
            self.resize(amount);
        }
        is_allowed
    }

    pub(crate) fn resize(&mut self, amount: usize) {
        // A decrease wraps around here, and wraps back when it is added to a counter.
        let change = amount.wrapping_sub(std::mem::replace(&mut self.amount, amount));
        if change != 0 {
            let member = &self.share.0;
            for counter in [&member.used, &*member.group_used, &member.total.used] {
                counter.fetch_add(change, Relaxed);
            }
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.resize(0);
    }
}

impl<T> WeakMap<T> {
    fn get_or_insert(&mut self, id: u64, create: impl FnOnce() -> T) -> Arc<T> {
        if let Some(value) = self.0.get(&id).and_then(Weak::upgrade) {
            return value;
        }
        // Remove the dead entries only when the map would have to grow, and then leave it half empty.
        // That keeps the average cost of an insertion constant.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, value| value.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        let value = Arc::new(create());
        self.0.insert(id, Arc::downgrade(&value));
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_all(quota: &Quota, group: &str, member: impl Hash) -> Vec<Hold> {
        let share = quota.share(group, member);
        std::iter::from_fn(|| share.try_take()).collect()
    }

    #[test]
    fn a_greedy_member_leaves_some_to_its_group_and_to_other_groups() {
        let quota = Quota::new(900, MaxShare::Most);
        let greedy = take_all(&quota, "west", "web");
        assert_eq!(greedy.len(), 801);
        assert_eq!(take_all(&quota, "west", "cron").len(), 44);
        assert_eq!(take_all(&quota, "north", "web").len(), 89);
    }

    #[test]
    fn a_group_cannot_take_everything_by_inventing_members() {
        let quota = Quota::new(1000, MaxShare::Third);
        let _holds: Vec<_> = (0..5000)
            .map(|name| take_all(&quota, "west", name))
            .collect();
        assert_eq!(quota.used(), 501);
        assert_eq!(take_all(&quota, "north", "web").len(), 167);
    }

    #[test]
    fn one_member_can_use_all_of_a_small_limit() {
        for limit in 0..=9 {
            let quota = Quota::new(limit, MaxShare::Most);
            assert_eq!(take_all(&quota, "west", "web").len(), limit);
            assert_eq!(quota.used(), 0);
        }
    }

    #[test]
    fn a_hold_counts_for_every_handle_of_its_member_until_it_shrinks() {
        let quota = Quota::new(300, MaxShare::Third);
        let mut hold = quota.share("west", "web").hold(101);
        assert!(quota.share("west", "web").is_exceeded());
        assert!(!quota.share("west", "cron").is_exceeded());
        hold.resize(100);
        assert!(!quota.share("west", "web").is_exceeded());
    }

    #[test]
    fn members_that_hold_nothing_are_forgotten() {
        let quota = Quota::new(10, MaxShare::Most);
        for name in 0..10_000 {
            quota.share(name, name);
        }
        assert!(quota.members.lock().0.capacity() < 100);
        assert!(quota.groups.lock().0.capacity() < 100);
    }
}
