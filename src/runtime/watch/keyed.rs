//! [`KeyedPublisher`]: a map whose keys are watched one by one.

use std::{collections::HashMap, fmt, hash::Hash, sync::Arc};

use parking_lot::Mutex;

use super::{
    Freshness, LivenessGuard, PublishBatch, Topics, Watch, batch::Batch, write_lock::WriteLock,
};

/// Publishes one value for each key, such as the instances of each service.
///
/// A change wakes only the watches of its own key. In contrast, watches that are made with
/// [`Watch::map`] from one published map are all recomputed on every change.
///
/// Every key can be watched. A key that has no value reads as the publisher's *default value*, and
/// takes no memory once its last watch is dropped. When the publisher is dropped, its watches
/// become stale.
///
/// ```
/// use meshpact::parts::KeyedPublisher;
///
/// let ports = KeyedPublisher::<&str, Vec<u16>>::default();
/// let db = ports.watch("db");
/// assert!(db.get().is_empty());
/// ports.publish("db", vec![5432]);
/// assert_eq!(*db.get(), [5432]);
/// ```
///
/// # Panics
///
/// Each change is a [`PublishBatch`], so it panics if it is made from inside the function of a
/// derived watch or of another update.
pub struct KeyedPublisher<K, T> {
    state: Mutex<KeyedState<K, T>>,
    default: Arc<T>,
    pub(super) liveness: LivenessGuard,
    /// Every change holds this lock, so a value cannot change while its successor is computed.
    pub(super) batch_lock: WriteLock,
}

struct KeyedState<K, T> {
    /// The values that differ from the default value.
    values: HashMap<K, Arc<T>>,
    topics: Topics<K, T>,
}

impl<K, T> KeyedPublisher<K, T>
where
    K: Clone + Hash + Eq + Send + Sync + 'static,
    T: Clone + PartialEq + Send + Sync + 'static,
{
    /// Creates a publisher in which every key has the value `default`.
    pub fn new(default: T) -> Self {
        Self {
            state: Mutex::new(KeyedState {
                values: HashMap::new(),
                topics: Topics::default(),
            }),
            default: Arc::new(default),
            liveness: LivenessGuard(Arc::new(Freshness::refusable())),
            batch_lock: WriteLock::default(),
        }
    }

    /// Returns a watch of the value of `key`.
    pub fn watch(&self, key: K) -> Watch<T> {
        let KeyedState { values, topics } = &mut *self.state.lock();
        let value = values.get(&key).unwrap_or(&self.default);
        topics.watch(key, &self.liveness.0, || T::clone(value))
    }

    /// Returns the keys whose value is not the default value, in no particular order.
    pub fn keys(&self) -> Vec<K> {
        self.state.lock().values.keys().cloned().collect()
    }

    /// Sets the value of `key`, and marks the values of all keys as up to date.
    pub fn publish(&self, key: K, value: T) {
        PublishBatch::run(|batch| batch.publish_key(self, key, value));
    }

    /// Like [`publish`](Self::publish), but computes the new value from the current value. No other
    /// change can come in between. `compute` must not block or publish.
    pub fn update(&self, key: K, compute: impl FnOnce(&T) -> T) {
        PublishBatch::run(|batch| batch.update_key(self, key, compute));
    }

    /// Resets `key` to the default value, and marks the values of all keys as up to date.
    pub fn remove(&self, key: K) {
        PublishBatch::run(|batch| batch.remove_key(self, key));
    }

    /// Marks the values of all keys as stale, until the next change or the next call to
    /// [`mark_fresh`](Self::mark_fresh).
    pub fn mark_stale(&self) {
        self.liveness.0.mark_stale();
    }

    /// Like [`Publisher::mark_refused`](super::Publisher::mark_refused), for all keys.
    pub fn mark_refused(&self) {
        self.liveness.0.mark_refused();
    }

    /// Marks the values of all keys as up to date, for a backend that has recovered and has no
    /// change to report.
    pub fn mark_fresh(&self) {
        self.liveness.0.mark_fresh();
    }

    pub(super) fn default_value(&self) -> T {
        T::clone(&self.default)
    }

    /// Changes the value of `key` as part of `batch`. The caller must hold `batch_lock`.
    pub(super) fn update_in(&self, key: K, compute: impl FnOnce(&T) -> T, batch: &mut Batch) {
        let old = self.state.lock().values.get(&key).cloned();
        // The state is not locked here, so that `compute` may open watches.
        let new = compute(old.as_ref().unwrap_or(&self.default));
        let KeyedState { values, topics } = &mut *self.state.lock();
        topics.refresh(&key, batch, || new.clone());
        if new == *self.default {
            values.remove(&key);
        } else {
            values.insert(key, Arc::new(new));
        }
    }
}

impl<K, T> Default for KeyedPublisher<K, T>
where
    K: Clone + Hash + Eq + Send + Sync + 'static,
    T: Clone + Default + PartialEq + Send + Sync + 'static,
{
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<K, T> fmt::Debug for KeyedPublisher<K, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys = self.state.lock().values.len();
        f.debug_struct("KeyedPublisher")
            .field("keys", &keys)
            .finish_non_exhaustive()
    }
}
