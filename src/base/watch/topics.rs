//! Watches by key, computed only for the keys that somebody is watching.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
};

use super::{Batch, Freshness, Watch, cell::Cell};

/// Lives inside a table's lock, which orders its updates.
pub(crate) struct Topics<K, T> {
    cells: HashMap<K, Weak<Cell<T>>>,
    sweep_at: usize,
}

impl<K: Hash + Eq, T: PartialEq + Send + Sync + 'static> Topics<K, T> {
    pub(crate) fn watch(
        &mut self,
        key: K,
        freshness: &Arc<Freshness>,
        current: impl FnOnce() -> T,
    ) -> Watch<T> {
        if let Some(cell) = self.cells.get(&key).and_then(Weak::upgrade) {
            return Watch::of(cell);
        }
        if self.cells.len() >= self.sweep_at {
            self.cells.retain(|_, cell| cell.strong_count() > 0);
            self.sweep_at = 64.max(2 * self.cells.len());
        }
        let cell = Cell::source(current(), freshness.clone());
        self.cells.insert(key, Arc::downgrade(&cell));
        Watch::of(cell)
    }

    pub(crate) fn refresh(&self, key: &K, batch: &mut Batch, current: impl FnOnce() -> T) {
        let Some(cell) = self.cells.get(key).and_then(Weak::upgrade) else { return };
        let value = current();
        if **cell.value.load() != value {
            cell.store(value, batch);
        }
    }
}

impl<K, T> Default for Topics<K, T> {
    fn default() -> Self {
        Self { cells: HashMap::new(), sweep_at: 0 }
    }
}
