//! Lists the differences between two versions of a [`PersistentMap`].
//!
//! Both trees are walked in the order of their keys. A subtree that the versions share is skipped
//! without being entered.

use std::{cmp::Ordering, sync::Arc};

use super::{Node, PersistentMap};

/// A key whose value differs between two versions of a [`PersistentMap`].
#[derive(Debug)]
#[non_exhaustive]
pub struct MapChange<'a, K, V> {
    /// The key.
    pub key: &'a K,
    /// The earlier value, or `None` if the key has been added.
    pub old: Option<&'a V>,
    /// The later value, or `None` if the key has been removed.
    pub new: Option<&'a V>,
}

/// The part of a tree that has not been visited yet. The last step is the next one.
struct Walk<'a, K, V>(Vec<Step<'a, K, V>>);

enum Step<'a, K, V> {
    Subtree(&'a Node<K, V>),
    Entry(&'a Arc<(K, V)>),
}

impl<K: Ord, V: PartialEq> PersistentMap<K, V> {
    /// Returns the keys whose values differ from those in `old`, in order.
    ///
    /// This takes time in proportion to the number of changes if one map was derived from a clone of
    /// the other. Unrelated maps are compared entry by entry.
    pub fn changes_since<'a>(&'a self, old: &'a Self) -> impl Iterator<Item = MapChange<'a, K, V>> {
        let mut old = Walk::new(old);
        let mut new = Walk::new(self);
        std::iter::from_fn(move || next_change(&mut old, &mut new))
    }
}

fn next_change<'a, K: Ord, V: PartialEq>(
    old: &mut Walk<'a, K, V>,
    new: &mut Walk<'a, K, V>,
) -> Option<MapChange<'a, K, V>> {
    loop {
        // `Less` means that only the old map has the next key, and `Greater` that only the new does.
        let order = match (old.0.last(), new.0.last()) {
            (None, None) => return None,
            (Some(Step::Subtree(first)), Some(Step::Subtree(second))) => {
                if std::ptr::eq(*first, *second) {
                    old.0.pop();
                    new.0.pop();
                } else if first.priority > second.priority {
                    // Only the subtree with the higher priority can contain the other.
                    old.enter();
                } else {
                    new.enter();
                }
                continue;
            }
            (Some(Step::Subtree(_)), _) => {
                old.enter();
                continue;
            }
            (_, Some(Step::Subtree(_))) => {
                new.enter();
                continue;
            }
            (Some(Step::Entry(first)), Some(Step::Entry(second))) => first.0.cmp(&second.0),
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
        };
        let before = order.is_le().then(|| old.take_entry()).flatten();
        let after = order.is_ge().then(|| new.take_entry()).flatten();
        let is_same = before
            .zip(after)
            .is_some_and(|(before, after)| Arc::ptr_eq(before, after) || before.1 == after.1);
        if !is_same {
            return Some(MapChange {
                key: &after.or(before)?.0,
                old: before.map(|entry| &entry.1),
                new: after.map(|entry| &entry.1),
            });
        }
    }
}

impl<'a, K, V> Walk<'a, K, V> {
    fn new(map: &'a PersistentMap<K, V>) -> Self {
        Self(map.root.as_deref().map(Step::Subtree).into_iter().collect())
    }

    /// Replaces the next step, which must be a subtree, with its children and its entry.
    fn enter(&mut self) {
        if let Some(Step::Subtree(node)) = self.0.pop() {
            self.0.extend(node.right.as_deref().map(Step::Subtree));
            self.0.push(Step::Entry(&node.entry));
            self.0.extend(node.left.as_deref().map(Step::Subtree));
        }
    }

    fn take_entry(&mut self) -> Option<&'a Arc<(K, V)>> {
        match self.0.pop()? {
            Step::Entry(entry) => Some(entry),
            Step::Subtree(_) => None,
        }
    }
}
