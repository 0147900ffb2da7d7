//! Keeps a [`PersistentMap`] in step with a list of which only whole versions are available.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use super::PersistentMap;

/// The elements of the latest version of a list, by key. `L` is the type of the list.
pub(crate) struct ListIndex<L: ?Sized, K, V> {
    list: Option<Arc<L>>,
    map: PersistentMap<K, V>,
}

impl<L: ?Sized, K: Ord + Clone, V: PartialEq> ListIndex<L, K, V> {
    /// Returns the map for `list`. `entry` gives the key and value of an element, or `None` to leave
    /// the element out. If several elements have the same key, the first one counts.
    ///
    /// Usually `entry` is called only for the elements between the first and the last that differ
    /// from the previous list.
    pub(crate) fn update<T: PartialEq>(
        &mut self,
        list: &Arc<L>,
        entry: impl Fn(&T) -> Option<(K, V)>,
    ) -> &PersistentMap<K, V>
    where
        L: AsRef<[T]>,
    {
        let previous = self.list.replace(list.clone());
        if previous.as_ref().is_some_and(|old| Arc::ptr_eq(old, list)) {
            return &self.map;
        }
        let old = previous.as_deref().map_or(&[][..], L::as_ref);
        let new = L::as_ref(list);
        // Looking at a part of the list is enough only while each element has a key of its own.
        if self.map.len() == old.len() {
            let (removed, added) = differing_ranges(old, new);
            let old_keys = old[removed].iter().filter_map(&entry).map(|(key, _)| key);
            self.replace(old_keys, new[added].iter().filter_map(&entry));
            if self.map.len() == new.len() {
                return &self.map;
            }
        }
        let old_map = self.map.clone();
        self.replace(old_map.keys().cloned(), new.iter().filter_map(&entry));
        &self.map
    }

    fn replace(
        &mut self,
        old_keys: impl Iterator<Item = K>,
        entries: impl DoubleEndedIterator<Item = (K, V)>,
    ) {
        let mut changes: BTreeMap<_, _> = old_keys.map(|key| (key, None)).collect();
        changes.extend(entries.rev().map(|(key, value)| (key, Some(value))));
        for (key, value) in changes {
            self.map.set(key, value);
        }
    }
}

/// Returns what is left of `old` and of `new` without the elements with which both lists start, and
/// those with which both end.
pub(crate) fn differing_ranges<T: PartialEq>(old: &[T], new: &[T]) -> (Range<usize>, Range<usize>) {
    let is_equal = |(old, new): &(&T, &T)| old == new;
    let start = old.iter().zip(new).take_while(is_equal).count();
    let from_end = old[start..].iter().rev().zip(new[start..].iter().rev());
    let suffix = from_end.take_while(is_equal).count();
    (start..old.len() - suffix, start..new.len() - suffix)
}

impl<L: ?Sized, K, V> Default for ListIndex<L, K, V> {
    fn default() -> Self {
        Self {
            list: None,
            map: PersistentMap::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_map_follows_lists_with_repeated_and_skipped_keys(
            lists in prop::collection::vec(prop::collection::vec((0..7_u8, 0..2_u8), 0..5), 1..12),
        ) {
            let entry = |&(key, value): &(u8, u8)| (key > 0).then_some((key, value));
            let mut index = ListIndex::default();
            for list in lists {
                let mut expected = BTreeMap::new();
                expected.extend(list.iter().rev().filter_map(entry));
                prop_assert!(index.update(&Arc::new(list), entry).iter().eq(&expected));
            }
        }
    }
}
