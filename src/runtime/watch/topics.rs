//! A map of watches in which a value is computed only while its key is being watched.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{Freshness, Watch, batch::Batch, cell::Cell};

/// One watch for each key that is being watched.
///
/// The owner of this map, such as the catalog's in-memory table, keeps the map behind its own lock,
/// which orders the updates. The inner mutex is needed because the last watcher of a key may be
/// dropped at any time, which removes the key. That removal takes the inner mutex, so no cell may
/// be dropped while the mutex is held.
pub(crate) struct Topics<K, T>(Arc<Cells<K, T>>);

type Cells<K, T> = Mutex<HashMap<K, Weak<Cell<T>>>>;

/// Removes a key from the map when the key's cell is dropped.
struct RemoveOnDrop<K: Hash + Eq, T> {
    key: K,
    cells: Weak<Cells<K, T>>,
}

impl<K: Clone + Hash + Eq + Send + Sync + 'static, T: PartialEq + Send + Sync + 'static>
    Topics<K, T>
{
    /// Returns a watch of `key`. Calls `current_value` only if the key is not being watched yet.
    pub(crate) fn watch(
        &mut self,
        key: K,
        freshness: &Arc<Freshness>,
        current_value: impl FnOnce() -> T,
    ) -> Watch<T> {
        Watch::from_cell(self.live_cell(&key).unwrap_or_else(|| {
            let guard = RemoveOnDrop {
                key: key.clone(),
                cells: Arc::downgrade(&self.0),
            };
            let cell = Cell::source_with_guard(current_value(), freshness.clone(), guard);
            self.0.lock().insert(key, Arc::downgrade(&cell));
            cell
        }))
    }

    /// Updates the value of `key` as part of `batch`. Does nothing if the key is not being watched.
    pub(crate) fn refresh(&self, key: &K, batch: &mut Batch, current_value: impl FnOnce() -> T) {
        self.refresh_shared(key, batch, || Arc::new(current_value()));
    }

    /// Like [`refresh`](Self::refresh), for a value that the owner keeps too.
    pub(crate) fn refresh_shared(
        &self,
        key: &K,
        batch: &mut Batch,
        current_value: impl FnOnce() -> Arc<T>,
    ) {
        let Some(cell) = self.live_cell(key) else {
            return;
        };
        let value = current_value();
        if **cell.value.load() != *value {
            cell.store_shared(value, batch);
        }
    }

    fn live_cell(&self, key: &K) -> Option<Arc<Cell<T>>> {
        self.0.lock().get(key).and_then(Weak::upgrade)
    }
}

impl<K, T> Default for Topics<K, T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Hash + Eq, T> Drop for RemoveOnDrop<K, T> {
    fn drop(&mut self) {
        let Some(cells) = self.cells.upgrade() else {
            return;
        };
        let mut cells = cells.lock();
        // The key may have been watched again meanwhile, in which case it belongs to a new cell.
        if cells
            .get(&self.key)
            .is_some_and(|cell| cell.strong_count() == 0)
        {
            cells.remove(&self.key);
            let capacity = 64.max(4 * cells.len());
            cells.shrink_to(capacity);
        }
    }
}
