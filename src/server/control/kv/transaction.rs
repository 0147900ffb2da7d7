//! Changes to keys that later operations see, before any is written.

use std::collections::{BTreeMap, BTreeSet};

use super::table::KvRecord;
use crate::{cluster::store::writer::Writer, runtime::error::Result};

/// Stands for the index that the write will take. No client can have been given it.
pub(super) const PENDING_INDEX: u64 = u64::MAX;

/// By record key.
pub(super) struct KvTransaction<'w, 'a> {
    pub(super) writer: &'w mut Writer<'a>,
    changes: BTreeMap<String, Option<KvRecord>>,
    cleared_prefixes: BTreeSet<String>,
}

impl<'w, 'a> KvTransaction<'w, 'a> {
    pub(super) fn new(writer: &'w mut Writer<'a>) -> Self {
        Self {
            writer,
            changes: BTreeMap::new(),
            cleared_prefixes: BTreeSet::new(),
        }
    }

    pub(super) fn get(&mut self, key: &str) -> Result<Option<KvRecord>> {
        match self.changes.get(key) {
            Some(changed) => Ok(changed.clone()),
            None if self.is_cleared(key) => Ok(None),
            None => self.writer.record(key).map(KvRecord::decode).transpose(),
        }
    }

    pub(super) fn tree(&self, prefix: &str) -> Result<BTreeMap<String, KvRecord>> {
        let untouched = |key: &str| !self.changes.contains_key(key) && !self.is_cleared(key);
        let stored = self.writer.scan(prefix).filter(|(key, _)| untouched(key));
        let stored = stored.map(|(key, record)| Ok((key.to_string(), KvRecord::decode(record)?)));
        let changed = self
            .changes
            .iter()
            .filter(|(key, _)| key.starts_with(prefix));
        stored
            .chain(changed.filter_map(|(key, entry)| Some(Ok((key.clone(), entry.clone()?)))))
            .collect()
    }

    /// Returns `entry` with its indexes, which stay as they are if nothing else differs.
    pub(super) fn put(&mut self, key: &str, entry: KvRecord) -> Result<KvRecord> {
        let old = self.get(key)?;
        let (create_index, modify_index) =
            old.as_ref().map_or((PENDING_INDEX, PENDING_INDEX), |old| {
                (old.create_index, old.modify_index)
            });
        let mut entry = KvRecord {
            create_index,
            modify_index,
            ..entry
        };
        if old.as_ref() != Some(&entry) {
            entry.modify_index = PENDING_INDEX;
            self.changes.insert(key.into(), Some(entry.clone()));
        }
        Ok(entry)
    }

    pub(super) fn delete(&mut self, key: &str) {
        self.changes.insert(key.into(), None);
    }

    pub(super) fn clear(&mut self, prefix: &str) {
        self.changes.retain(|key, _| !key.starts_with(prefix));
        self.cleared_prefixes.insert(prefix.into());
    }

    pub(super) fn finish(self) -> Result<()> {
        let Self {
            writer,
            changes,
            cleared_prefixes,
        } = self;
        let put_keys: Vec<_> = changes
            .iter()
            .filter(|(_, new)| new.is_some())
            .map(|(key, _)| key)
            .collect();
        let covers_no_put_key = |prefix: &&str| !put_keys.iter().any(|key| key.starts_with(prefix));
        // A store cannot put a key and delete a prefix of it at once, so delete around those that are put.
        let mut subtrees = BTreeSet::new();
        for prefix in &cleared_prefixes {
            let to_delete = writer
                .scan(prefix)
                .filter(|(key, _)| !changes.contains_key(&***key));
            for (key, _) in to_delete {
                let shortest_safe_prefix = (prefix.len()..=key.len())
                    .filter_map(|end| key.get(..end))
                    .find(covers_no_put_key);
                match shortest_safe_prefix {
                    Some(subtree) => _ = subtrees.insert(subtree),
                    None => writer.delete(key)?,
                }
            }
        }
        for subtree in subtrees {
            writer.clear(subtree);
        }
        for (key, change) in &changes {
            match change {
                Some(entry) if entry.create_index == PENDING_INDEX => {
                    writer.rewrite(key, entry.encode(), 0)
                }
                Some(entry) => writer.rewrite(key, entry.encode(), entry.create_index),
                None => writer.delete(key)?,
            }
        }
        Ok(())
    }

    fn is_cleared(&self, key: &str) -> bool {
        self.cleared_prefixes
            .iter()
            .any(|prefix| key.starts_with(prefix))
    }
}
