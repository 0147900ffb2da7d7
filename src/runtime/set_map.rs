//! [`SetMap`]: a map from each key to a set of values.

use std::{
    collections::{BTreeSet, HashMap},
    hash::Hash,
};

/// A map of sets, in which a key exists only while its set has a value.
pub(crate) struct SetMap<K, V>(HashMap<K, BTreeSet<V>>);

impl<K: Hash + Eq, V: Ord> SetMap<K, V> {
    /// Returns the values of `key`, in order.
    pub(crate) fn get(&self, key: &K) -> impl Iterator<Item = &V> + use<'_, K, V> {
        self.0.get(key).into_iter().flatten()
    }

    pub(crate) fn contains_key(&self, key: &K) -> bool {
        self.0.contains_key(key)
    }

    pub(crate) fn insert(&mut self, key: K, value: V) {
        self.0.entry(key).or_default().insert(value);
    }

    pub(crate) fn remove(&mut self, key: &K, value: &V) {
        if let Some(values) = self.0.get_mut(key)
            && values.remove(value)
            && values.is_empty()
        {
            self.0.remove(key);
        }
    }
}

impl<K, V> Default for SetMap<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}
