//! [`WeakCache`]: shares one value for each key among its users, for as long as it has any.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::error::Result;

/// A map that does not keep its values alive.
pub(crate) struct WeakCache<K, T>(Mutex<HashMap<K, Weak<T>>>);

impl<K: Hash + Eq, T> WeakCache<K, T> {
    pub(crate) fn get(&self, key: &K) -> Option<Arc<T>> {
        self.0.lock().get(key).and_then(Weak::upgrade)
    }

    /// Returns the value of `key`, and calls `create` if none is in use. `create` runs under the
    /// cache's lock, so it is called only once however many callers arrive together.
    pub(crate) fn get_or_create(&self, key: K, create: impl FnOnce() -> Arc<T>) -> Arc<T> {
        let mut values = self.0.lock();
        // Remove unused entries only when the map would otherwise grow, to amortise the cost.
        if values.len() == values.capacity() {
            values.retain(|_, value| value.strong_count() > 0);
            let in_use = values.len();
            values.reserve(in_use);
        }
        let entry = values.entry(key).or_default();
        let value = entry.upgrade().unwrap_or_else(create);
        *entry = Arc::downgrade(&value);
        value
    }

    /// Returns the value of `key`. If none is in use, awaits `inputs`, and passes its result to
    /// `create` unless another caller has created the value meanwhile.
    pub(crate) async fn get_or_open<I>(
        &self,
        key: K,
        inputs: impl Future<Output = Result<I>>,
        create: impl FnOnce(I) -> T,
    ) -> Result<Arc<T>> {
        if let Some(value) = self.get(&key) {
            return Ok(value);
        }
        let inputs = inputs.await?;
        Ok(self.get_or_create(key, || Arc::new(create(inputs))))
    }

    /// Forgets every value. Their users keep them, but later callers get new ones.
    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }
}

impl<K, T> Default for WeakCache<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}
