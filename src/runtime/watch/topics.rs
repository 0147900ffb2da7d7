//! Watches by key, computed only for the keys that somebody is watching.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{Freshness, Watch, batch::Batch, cell::Cell};

/// Lives inside a table's lock, which orders its updates. Its own lock is for the last watcher of a key, who may
/// leave at any time. No cell is dropped under that one.
pub(crate) struct Topics<K, T>(Arc<Cells<K, T>>);

type Cells<K, T> = Mutex<HashMap<K, Weak<Cell<T>>>>;

/// Takes a key off the list when its cell goes.
struct TopicEntry<K: Hash + Eq, T>(K, Weak<Cells<K, T>>);

impl<K: Clone + Hash + Eq + Send + Sync + 'static, T: PartialEq + Send + Sync + 'static>
    Topics<K, T>
{
    pub(crate) fn watch(
        &mut self,
        key: K,
        freshness: &Arc<Freshness>,
        current: impl FnOnce() -> T,
    ) -> Watch<T> {
        Watch::of(self.watched(&key).unwrap_or_else(|| {
            let listing = TopicEntry(key.clone(), Arc::downgrade(&self.0));
            let cell = Cell::source_holding(current(), freshness.clone(), listing);
            self.0.lock().insert(key, Arc::downgrade(&cell));
            cell
        }))
    }

    pub(crate) fn refresh(&self, key: &K, batch: &mut Batch, current: impl FnOnce() -> T) {
        let Some(cell) = self.watched(key) else {
            return;
        };
        let value = current();
        if **cell.value.load() != value {
            cell.store(value, batch);
        }
    }

    fn watched(&self, key: &K) -> Option<Arc<Cell<T>>> {
        self.0.lock().get(key).and_then(Weak::upgrade)
    }
}

impl<K, T> Default for Topics<K, T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Hash + Eq, T> Drop for TopicEntry<K, T> {
    fn drop(&mut self) {
        let Some(cells) = self.1.upgrade() else {
            return;
        };
        let mut cells = cells.lock();
        // A newer cell may have the key by now.
        if cells
            .get(&self.0)
            .is_some_and(|cell| cell.strong_count() == 0)
        {
            cells.remove(&self.0);
            let room = 64.max(4 * cells.len());
            cells.shrink_to(room);
        }
    }
}
