//! Keeps one [`PersistentMap`] in step with another.

use super::PersistentMap;
use crate::runtime::error::Result;

/// A map `M` that has one entry for each entry of a source map `S`.
#[derive(Default)]
pub(crate) struct Projection<S, M> {
    source: S,
    map: M,
}

impl<K: Ord, V: PartialEq, L: Ord, W: PartialEq>
    Projection<PersistentMap<K, V>, PersistentMap<L, W>>
{
    /// Returns the map for `source`. `project` converts one entry, or returns `None` to leave it out,
    /// and is called only for the entries that have changed. No two entries may give the same key.
    ///
    /// If `project` fails, nothing changes.
    pub(crate) fn update(
        &mut self,
        source: &PersistentMap<K, V>,
        project: impl Fn(&K, &V) -> Result<Option<(L, W)>>,
    ) -> Result<PersistentMap<L, W>> {
        let mut map = self.map.clone();
        for change in source.changes_since(&self.source) {
            let project = |value: Option<&V>| value.map_or(Ok(None), |it| project(change.key, it));
            let new = project(change.new)?;
            if let Some((old_key, _)) = project(change.old)?
                && new.as_ref().is_none_or(|(key, _)| *key != old_key)
            {
                map.remove(&old_key);
            }
            if let Some((key, value)) = new {
                map.set(key, Some(value));
            }
        }
        self.source = source.clone();
        self.map = map.clone();
        Ok(map)
    }
}
