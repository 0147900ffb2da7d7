//! [`PublishBatch`]: changes to several publishers that take effect together.
//!
//! This type adds locking to [`Batch`], whose users inside the crate have locks of their own. Each
//! publisher has a *batch lock*, which a batch holds until its changes have propagated. Batches
//! cannot deadlock, because they take those locks in the order of their memory addresses, and only
//! on a thread that holds no other lock of any watch.

use std::{fmt, hash::Hash, ptr};

use super::{
    Freshness, KeyedPublisher, Publisher,
    batch::Batch,
    write_lock::{self, WriteLock},
};

/// Changes to several values that take effect together.
///
/// A derived watch is recomputed once, after all of the changes, and readers are woken after that.
/// For example, if one batch moves an allow intention from one config entry to another, the open
/// connections that it allows are not closed in between.
///
/// ```
/// use meshpact::parts::{PublishBatch, Publisher};
///
/// let blue = Publisher::new(100);
/// let green = Publisher::new(0);
/// let total = blue.watch().combine(&green.watch(), |blue, green| blue + green);
/// PublishBatch::run(|batch| {
///     batch.publish(&blue, 10);
///     batch.publish(&green, 90);
/// });
/// assert_eq!(*total.get(), 100); // It has never been 10.
/// ```
///
/// Batches that have a publisher in common take effect one after the other. Two things can still
/// see a part of a batch while it is being applied: separate calls to
/// [`Watch::get`](super::Watch::get), and a derived watch that another thread is computing at that
/// moment, because the watch is new or another of its inputs has changed.
pub struct PublishBatch<'a> {
    changes: Vec<Change<'a>>,
}

struct Change<'a> {
    batch_lock: &'a WriteLock,
    freshness: &'a Freshness,
    store: Box<dyn FnOnce(&mut Batch) + 'a>,
}

impl<'a> PublishBatch<'a> {
    /// Calls `collect` to gather the changes, and then applies them in order. Each publisher that
    /// the batch writes to is marked as up to date. When this function returns, every derived watch
    /// has been recomputed.
    ///
    /// Nothing is locked or changed while `collect` runs, so it may use the publishers freely. To
    /// base a value on the current one, use [`update`](Self::update), which cannot lose a change
    /// that another thread makes.
    ///
    /// # Panics
    ///
    /// Panics, instead of risking a deadlock, if it is called from inside the function of a derived
    /// watch or of an update.
    pub fn run<R>(collect: impl FnOnce(&mut Self) -> R) -> R {
        assert!(
            !write_lock::holds_any(),
            "a function that computes a watch's value has started a batch"
        );
        let mut batch = Self {
            changes: Vec::new(),
        };
        let output = collect(&mut batch);
        batch.apply();
        output
    }

    /// Sets the value of `publisher`.
    pub fn publish<T>(&mut self, publisher: &'a Publisher<T>, value: T)
    where
        T: PartialEq + Send + Sync + 'static,
    {
        self.update(publisher, |_| value);
    }

    /// Computes the value of `publisher` from the value that it has when the batch is applied.
    /// `compute` must not block or publish. If it panics, the earlier changes of the batch still
    /// take effect.
    pub fn update<T>(&mut self, publisher: &'a Publisher<T>, compute: impl FnOnce(&T) -> T + 'a)
    where
        T: PartialEq + Send + Sync + 'static,
    {
        self.changes.push(Change {
            batch_lock: &publisher.batch_lock,
            freshness: &publisher.liveness.0,
            store: Box::new(move |batch| publisher.cell.update_in(compute, batch)),
        });
    }

    /// Sets the value of one key of `publisher`.
    pub fn publish_key<K, T>(&mut self, publisher: &'a KeyedPublisher<K, T>, key: K, value: T)
    where
        K: Clone + Hash + Eq + Send + Sync + 'static,
        T: Clone + PartialEq + Send + Sync + 'static,
    {
        self.update_key(publisher, key, |_| value);
    }

    /// Like [`update`](Self::update), for one key of `publisher`.
    pub fn update_key<K, T>(
        &mut self,
        publisher: &'a KeyedPublisher<K, T>,
        key: K,
        compute: impl FnOnce(&T) -> T + 'a,
    ) where
        K: Clone + Hash + Eq + Send + Sync + 'static,
        T: Clone + PartialEq + Send + Sync + 'static,
    {
        self.changes.push(Change {
            batch_lock: &publisher.batch_lock,
            freshness: &publisher.liveness.0,
            store: Box::new(move |batch| publisher.update_in(key, compute, batch)),
        });
    }

    /// Resets one key of `publisher` to the default value.
    pub fn remove_key<K, T>(&mut self, publisher: &'a KeyedPublisher<K, T>, key: K)
    where
        K: Clone + Hash + Eq + Send + Sync + 'static,
        T: Clone + PartialEq + Send + Sync + 'static,
    {
        self.publish_key(publisher, key, publisher.default_value());
    }

    fn apply(self) {
        let mut publishers: Vec<_> = self
            .changes
            .iter()
            .map(|change| (change.batch_lock, change.freshness))
            .collect();
        publishers.sort_by_key(|(lock, _)| ptr::from_ref(*lock));
        publishers.dedup_by_key(|(lock, _)| ptr::from_ref(*lock));

        let guards: Vec<_> = publishers.iter().map(|(lock, _)| lock.lock()).collect();
        let mut batch = Batch::default();
        for change in self.changes {
            (change.store)(&mut batch);
        }
        // Dropping the batch recomputes the derived watches, which must happen under the locks.
        drop(batch);
        drop(guards);

        for (_, freshness) in publishers {
            freshness.mark_fresh();
        }
    }
}

impl fmt::Debug for PublishBatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PublishBatch")
            .field("changes", &self.changes.len())
            .finish()
    }
}
