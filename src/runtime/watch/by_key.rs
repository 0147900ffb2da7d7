//! [`ByKey`]: watches of single keys in a watched map, each of which is recomputed only when its own
//! key changes.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::SystemTime,
};

use parking_lot::Mutex;

use super::{
    RefusedSince, Watch,
    batch::{Batch, Dependent},
    cell::{Cell, Input},
    dependents::Dependents,
};
use crate::runtime::persistent_map::PersistentMap;

/// A watched map whose keys can be watched one by one.
pub(crate) struct ByKey<K, V> {
    map: Watch<PersistentMap<K, V>>,
    state: Mutex<State<K, V>>,
}

struct State<K, V> {
    /// The version of the map whose changes were last passed on.
    seen: Arc<PersistentMap<K, V>>,
    dependents: BTreeMap<K, Weak<Dependents>>,
}

/// One key of the map, as the input of a derived watch.
struct KeyInput<K: Ord, V>(Arc<WatchedKey<K, V>>);

struct WatchedKey<K: Ord, V> {
    by_key: Arc<ByKey<K, V>>,
    key: K,
    dependents: Arc<Dependents>,
}

impl<K, V> ByKey<K, V>
where
    K: Ord + Clone + Send + Sync + 'static,
    V: Clone + PartialEq + Send + Sync + 'static,
{
    pub(crate) fn new(map: Watch<PersistentMap<K, V>>) -> Arc<Self> {
        let by_key = Arc::new(Self {
            state: Mutex::new(State {
                seen: Arc::default(),
                dependents: BTreeMap::new(),
            }),
            map,
        });
        by_key.map.subscribe(Arc::downgrade(&by_key) as _);
        by_key.state.lock().seen = by_key.map.get();
        by_key
    }

    /// Watches the whole map. The watch keeps this `ByKey` alive.
    pub(crate) fn watch_all(self: &Arc<Self>) -> Watch<PersistentMap<K, V>> {
        self.map.clone().attach(self.clone())
    }

    /// Watches the value of `key`.
    pub(crate) fn watch(self: &Arc<Self>, key: K) -> Watch<Option<V>> {
        let dependents = {
            let mut state = self.state.lock();
            let slot = state.dependents.entry(key.clone()).or_default();
            let dependents = slot.upgrade().unwrap_or_else(|| Dependents::new().into());
            *slot = Arc::downgrade(&dependents);
            dependents
        };
        let input = KeyInput(Arc::new(WatchedKey {
            by_key: self.clone(),
            key: key.clone(),
            dependents,
        }));
        let map = self.map.clone();
        let compute = move || map.peek().get(&key).cloned();
        Watch::from_cell(Cell::derived(&[&input], compute, PartialEq::eq))
    }
}

impl<K, V> Dependent for ByKey<K, V>
where
    K: Ord + Send + Sync + 'static,
    V: PartialEq + Send + Sync + 'static,
{
    fn rank(&self) -> usize {
        self.map.rank() + 1
    }

    fn refresh(self: Arc<Self>, batch: &mut Batch) {
        let changed: Vec<_> = {
            let state = &mut *self.state.lock();
            let old = std::mem::replace(&mut state.seen, self.map.get());
            let changes = state.seen.changes_since(&old);
            changes
                .filter_map(|change| state.dependents.get(change.key)?.upgrade())
                .collect()
        };
        for dependents in changed {
            dependents.schedule(batch);
        }
    }
}

impl<K, V> Input for KeyInput<K, V>
where
    K: Ord + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    fn subscribe(&self, dependent: Weak<dyn Dependent>) {
        self.0.dependents.add(dependent);
    }

    fn dependent_dropped(&self) {
        self.0.dependents.note_dropped();
    }

    fn rank(&self) -> usize {
        self.0.by_key.map.rank() + 1
    }

    fn version(&self) -> usize {
        self.0.by_key.map.version()
    }

    fn stale_since(&self) -> Option<SystemTime> {
        self.0.by_key.map.stale_since()
    }

    fn collect_refusal_flags(&self, flags: &mut Vec<Watch<RefusedSince>>) {
        self.0.by_key.map.collect_refusal_flags(flags);
    }

    fn boxed(&self) -> Box<dyn Input> {
        Box::new(Self(self.0.clone()))
    }
}

impl<K: Ord, V> Drop for WatchedKey<K, V> {
    fn drop(&mut self) {
        let mut state = self.by_key.state.lock();
        // Let go of the list under the lock, so that exactly one watch finds itself to be the last.
        self.dependents = Dependents::new().into();
        let slot = state.dependents.get(&self.key);
        if slot.is_some_and(|dependents| dependents.strong_count() == 0) {
            state.dependents.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::watch::Publisher;

    #[test]
    fn a_key_changes_together_with_the_map_and_is_forgotten_once_unwatched() {
        let publisher = Publisher::new(PersistentMap::default());
        let by_key = ByKey::new(publisher.watch());
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = seen.clone();
        let both = by_key
            .watch("db")
            .combine(&publisher.watch(), move |port, map| {
                log.lock().push((*port, map.len()));
            });
        publisher.publish([("db", 5432)].into_iter().collect());
        publisher.publish(PersistentMap::default());
        assert_eq!(*seen.lock(), [(None, 0), (Some(5432), 1), (None, 0)]);
        drop(both);
        assert!(by_key.state.lock().dependents.is_empty());
    }
}
