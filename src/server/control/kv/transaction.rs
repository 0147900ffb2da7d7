//! Buffers the changes of a key-value transaction, so that each operation sees the effects of the
//! earlier ones before anything is written.

use std::collections::{BTreeMap, BTreeSet};

use super::table::KvRecord;
use crate::{cluster::store::writer::Writer, runtime::error::Result};

/// A placeholder for the index of the write, which is not known until the commit. No real record
/// has this index.
pub(super) const PENDING_INDEX: u64 = u64::MAX;

/// The uncommitted changes of one transaction. All keys are record keys, which are the full keys in
/// the store, including the partition and namespace.
pub(super) struct KvTransaction<'w, 'a> {
    pub(super) writer: &'w mut Writer<'a>,
    /// The new entries by key. `None` deletes the key.
    changes: BTreeMap<String, Option<KvRecord>>,
    /// The prefix of each deleted *tree*, which is the set of keys under one prefix. An entry in
    /// `changes` overrides a deleted tree.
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

    /// Returns the entry at `key`, including this transaction's changes.
    pub(super) fn get(&mut self, key: &str) -> Result<Option<KvRecord>> {
        match self.changes.get(key) {
            Some(changed) => Ok(changed.clone()),
            None if self.is_cleared(key) => Ok(None),
            None => self.writer.record(key).map(KvRecord::decode).transpose(),
        }
    }

    /// Returns the entries under `prefix`, including this transaction's changes.
    pub(super) fn tree(&self, prefix: &str) -> Result<BTreeMap<String, KvRecord>> {
        let is_untouched = |key: &str| !self.changes.contains_key(key) && !self.is_cleared(key);
        let stored = self
            .writer
            .scan(prefix)
            .filter(|(key, _)| is_untouched(key));
        let stored = stored.map(|(key, record)| Ok((key.to_string(), KvRecord::decode(record)?)));
        let changed = self
            .changes
            .iter()
            .filter(|(key, _)| key.starts_with(prefix));
        stored
            .chain(changed.filter_map(|(key, entry)| Some(Ok((key.clone(), entry.clone()?)))))
            .collect()
    }

    /// Sets `key` to `entry`, and returns the entry with its indexes filled in. If the entry equals
    /// the current one, nothing is written and the indexes stay the same.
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

    /// Deletes every key under `prefix`.
    pub(super) fn clear(&mut self, prefix: &str) {
        self.changes.retain(|key, _| !key.starts_with(prefix));
        self.cleared_prefixes.insert(prefix.into());
    }

    /// Passes the buffered changes to the writer.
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
        // One store transaction cannot both put a key and delete a prefix of that key. So delete
        // the largest subtrees that contain no key that is being put. For example, if `a/bc` is
        // put while `a/` is cleared, the stored key `a/x` is deleted as a subtree. The stored key
        // `a/b` is a prefix of `a/bc`, so it is deleted only as a single key.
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
            writer.delete_prefix(subtree);
        }
        for (key, change) in &changes {
            match change {
                // The key is new. A create index of 0 stands for the index of this write.
                Some(entry) if entry.create_index == PENDING_INDEX => {
                    writer.force_put(key, entry.encode(), 0)
                }
                Some(entry) => writer.force_put(key, entry.encode(), entry.create_index),
                None => writer.delete(key)?,
            }
        }
        Ok(())
    }

    /// Returns whether `key` is in a tree that this transaction has deleted.
    fn is_cleared(&self, key: &str) -> bool {
        self.cleared_prefixes
            .iter()
            .any(|prefix| key.starts_with(prefix))
    }
}
