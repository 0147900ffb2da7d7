//! [`PersistentMap`]: a sorted map whose versions share their memory, and can be compared in time
//! proportional to their differences.
//!
//! The map is a treap: a binary search tree in which a node's random priority is never below its
//! children's. A change copies only the nodes on the path to its key. The crates that offer such a
//! map either cannot list differences or have a copyleft licence.
//!
//! - `changes` compares two versions.
//! - `list_index` keeps a map in step with a list, and `projection` with another map.

mod changes;
mod list_index;
mod projection;

use std::{borrow::Borrow, cmp::Ordering, fmt, sync::Arc};

pub use self::changes::MapChange;
pub(crate) use self::{
    list_index::{ListIndex, differing_ranges},
    projection::Projection,
};

/// A sorted map that is cheap to clone, to change, and to compare with an earlier clone.
///
/// A part publishes a large collection as a `PersistentMap`, so that the mesh can find out what has
/// changed without reading the whole collection. For that to work, derive each value that you publish
/// from a clone of the previous one.
///
/// ```
/// use meshpact::parts::PersistentMap;
///
/// let old: PersistentMap<_, _> = [("api", 80), ("db", 5432)].into_iter().collect();
/// let mut new = old.clone();
/// new.insert("api", 443);
/// let changed: Vec<_> = new.changes_since(&old).map(|change| *change.key).collect();
/// assert_eq!(changed, ["api"]);
/// ```
pub struct PersistentMap<K, V> {
    root: Subtree<K, V>,
    len: usize,
}

type Subtree<K, V> = Option<Arc<Node<K, V>>>;

struct Node<K, V> {
    entry: Arc<(K, V)>,
    priority: u32,
    left: Subtree<K, V>,
    right: Subtree<K, V>,
}

impl<K, V> PersistentMap<K, V> {
    /// Returns the number of entries.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the map has no entries.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the entries in the order of their keys.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        let mut ancestors = Vec::new();
        let mut next = self.root.as_deref();
        std::iter::from_fn(move || {
            while let Some(node) = next {
                ancestors.push(node);
                next = node.left.as_deref();
            }
            let node = ancestors.pop()?;
            next = node.right.as_deref();
            Some((&node.entry.0, &node.entry.1))
        })
    }

    /// Returns the keys in order.
    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.iter().map(|(key, _)| key)
    }

    /// Returns the values in the order of their keys.
    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.iter().map(|(_, value)| value)
    }
}

impl<K: Ord, V> PersistentMap<K, V> {
    /// Returns the value of `key`.
    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        let mut node = self.root.as_deref()?;
        loop {
            node = match key.cmp(node.entry.0.borrow()) {
                Ordering::Less => node.left.as_deref()?,
                Ordering::Equal => return Some(&node.entry.1),
                Ordering::Greater => node.right.as_deref()?,
            };
        }
    }

    /// Returns whether `key` has a value.
    pub fn contains_key<Q: Ord + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.get(key).is_some()
    }

    /// Adds or replaces the value of `key`.
    pub fn insert(&mut self, key: K, value: V) {
        let is_new = insert(&mut self.root, Arc::new((key, value)));
        self.len += usize::from(is_new);
    }

    /// Removes the value of `key`, if it has one.
    pub fn remove<Q: Ord + ?Sized>(&mut self, key: &Q)
    where
        K: Borrow<Q>,
    {
        // Look first, so that no path is copied in vain.
        if self.contains_key(key) {
            remove(&mut self.root, key);
            self.len -= 1;
        }
    }

    /// Gives `key` the `value`, or removes it for `None`. An equal value is left in place, so that
    /// this version goes on sharing it with earlier ones.
    pub(crate) fn set(&mut self, key: K, value: Option<V>)
    where
        V: PartialEq,
    {
        match value {
            None => self.remove(&key),
            Some(value) if self.get(&key) != Some(&value) => self.insert(key, value),
            Some(_) => {}
        }
    }
}

/// Returns whether the entry's key was not in `subtree` before.
fn insert<K: Ord, V>(subtree: &mut Subtree<K, V>, entry: Arc<(K, V)>) -> bool {
    let Some(node) = subtree else {
        *subtree = Some(Arc::new(Node {
            entry,
            priority: fastrand::u32(..),
            left: None,
            right: None,
        }));
        return true;
    };
    let node = Arc::make_mut(node);
    let side = entry.0.cmp(&node.entry.0);
    if side == Ordering::Equal {
        node.entry = entry;
        return false;
    }
    let is_new = insert(node.child(side), entry);
    // A child with a higher priority is rotated into its parent's place.
    let priority = node.priority;
    if let Some(mut child) = node.child(side).take_if(|child| child.priority > priority) {
        let inner = Arc::make_mut(&mut child).child(side.reverse());
        *node.child(side) = inner.take();
        *inner = subtree.take();
        *subtree = Some(child);
    }
    is_new
}

fn remove<K: Borrow<Q>, V, Q: Ord + ?Sized>(subtree: &mut Subtree<K, V>, key: &Q) {
    let Some(node) = subtree.as_mut().map(Arc::make_mut) else {
        return;
    };
    match key.cmp(node.entry.0.borrow()) {
        Ordering::Equal => *subtree = join(node.left.take(), node.right.take()),
        side => remove(node.child(side), key),
    }
}

/// Joins two subtrees. Every key in `left` must be less than every key in `right`.
fn join<K, V>(left: Subtree<K, V>, right: Subtree<K, V>) -> Subtree<K, V> {
    match (left, right) {
        (Some(mut left), Some(right)) if left.priority > right.priority => {
            let node = Arc::make_mut(&mut left);
            node.right = join(node.right.take(), Some(right));
            Some(left)
        }
        (left @ Some(_), Some(mut right)) => {
            let node = Arc::make_mut(&mut right);
            node.left = join(left, node.left.take());
            Some(right)
        }
        (left, right) => left.or(right),
    }
}

impl<K, V> Node<K, V> {
    /// Returns the left child for `Less`, and otherwise the right child.
    fn child(&mut self, side: Ordering) -> &mut Subtree<K, V> {
        if side == Ordering::Less {
            &mut self.left
        } else {
            &mut self.right
        }
    }
}

impl<K, V> Clone for Node<K, V> {
    fn clone(&self) -> Self {
        Self {
            entry: self.entry.clone(),
            priority: self.priority,
            left: self.left.clone(),
            right: self.right.clone(),
        }
    }
}

impl<K, V> Clone for PersistentMap<K, V> {
    fn clone(&self) -> Self {
        Self {
            root: self.root.clone(),
            len: self.len,
        }
    }
}

impl<K, V> Default for PersistentMap<K, V> {
    fn default() -> Self {
        Self { root: None, len: 0 }
    }
}

impl<K: Ord, V> FromIterator<(K, V)> for PersistentMap<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut map = Self::default();
        for (key, value) in entries {
            map.insert(key, value);
        }
        map
    }
}

impl<K: Ord, V: PartialEq> PartialEq for PersistentMap<K, V> {
    fn eq(&self, other: &Self) -> bool {
        self.len == other.len && self.changes_since(other).next().is_none()
    }
}

impl<K: fmt::Debug, V: fmt::Debug> fmt::Debug for PersistentMap<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::{
        collections::{BTreeMap, BTreeSet},
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
    };

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_version_and_difference_matches_a_btree_map(
            edits in prop::collection::vec((0..40_u8, prop::option::of(0..3_u8)), 0..120),
        ) {
            let mut map = PersistentMap::default();
            let mut model = BTreeMap::new();
            let mut versions = vec![(map.clone(), model.clone())];
            for (key, value) in edits {
                map.set(key, value);
                match value {
                    Some(value) => model.insert(key, value),
                    None => model.remove(&key),
                };
                versions.push((map.clone(), model.clone()));
            }
            for (old, old_model) in &versions {
                prop_assert!(old.iter().eq(old_model) && old.len() == old_model.len());
                let keys: BTreeSet<_> = model.keys().chain(old_model.keys()).collect();
                let expected = keys
                    .into_iter()
                    .map(|key| (key, old_model.get(key), model.get(key)))
                    .filter(|(_, old, new)| old != new);
                let changes = map.changes_since(old);
                prop_assert!(changes.map(|change| (change.key, change.old, change.new)).eq(expected));
            }
        }
    }

    #[test]
    fn comparing_two_versions_skips_what_they_share() {
        static COMPARISONS: AtomicUsize = AtomicUsize::new(0);
        #[derive(PartialEq, Eq)]
        struct Counted(u32);
        impl Ord for Counted {
            fn cmp(&self, other: &Self) -> Ordering {
                COMPARISONS.fetch_add(1, Relaxed);
                self.0.cmp(&other.0)
            }
        }
        impl PartialOrd for Counted {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        let old: PersistentMap<_, _> = (0..20_000).map(|key| (Counted(2 * key), ())).collect();
        let mut new = old.clone();
        new.insert(Counted(1001), ());
        new.remove(&Counted(30_000));
        COMPARISONS.store(0, Relaxed);
        assert_eq!(new.changes_since(&old).count(), 2);
        assert!(COMPARISONS.load(Relaxed) < 500);
    }
}
