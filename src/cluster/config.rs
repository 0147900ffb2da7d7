//! The built-in [`Config`]: config entries in the store, at
//! `config/<partition>/<kind>/<namespace>/<name>`.
//!
//! A set of changes takes effect atomically. A set that is too large for one transaction is first
//! stored as a single record at `config/pending`, and is in effect from then on. This *pending set*
//! is then *flushed*: its entries are copied in batches into their own records. Readers see no
//! change during the flush.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::store::{
    record::Record,
    replica::{Replica, Table, Update},
    writer::Writer,
};
use crate::{
    model::{ConfigEntry, ConfigKey, ConfigKind, Partition, config::change::ConfigChange},
    parts::config::{Config, ConfigWriter},
    policy::{
        config_index::{ConfigIndex, record_key},
        config_snapshot::EntryMap,
        validation::ProposedConfig,
    },
    runtime::{
        BoxFuture,
        error::{Result, error},
        ready,
        watch::{Batch, Freshness, Topics, Watch},
    },
};

/// The key of the set of changes that is in effect but has not been flushed completely.
const PENDING_KEY: &str = "config/pending";

/// The built-in [`Config`]. It serves config entries from the in-memory `table`, and writes them
/// through `replica`, which is this server's copy of the store.
pub(crate) struct StoredConfig {
    pub(crate) table: Arc<ConfigTable>,
    pub(crate) replica: Arc<Replica>,
}

/// The config entries in memory, which the replica keeps current.
pub(crate) struct ConfigTable {
    state: Mutex<ConfigState>,
    freshness: Arc<Freshness>,
}

#[derive(Default)]
struct ConfigState {
    /// The entries in effect: `stored`, with `pending` applied on top.
    entries: ConfigIndex,
    /// The entries in their own records, by record key.
    stored: BTreeMap<Arc<str>, StoredEntry>,
    pending: PendingChanges,
    /// The same entries, by kind and partition.
    maps: HashMap<(ConfigKind, Partition), EntryMap>,
    /// The open watches on single entries.
    entry_topics: Topics<ConfigKey, Option<ConfigEntry>>,
    /// The open watches on all entries of one kind in one partition.
    list_topics: Topics<(ConfigKind, Partition), Vec<ConfigEntry>>,
    map_topics: Topics<(ConfigKind, Partition), EntryMap>,
    /// The open watch on the list of partitions.
    partitions: Topics<(), Vec<Partition>>,
}

/// An entry that has its own record, with that record's create index.
struct StoredEntry {
    entry: ConfigEntry,
    create_index: u64,
}

/// The result of planning a set of changes.
enum PlannedWrite {
    /// The changes are written to the entries' own records.
    Direct,
    /// The changes are written to [`PENDING_KEY`], and still have to be flushed.
    Pending,
    /// Nothing is written, because an earlier pending set has to be flushed first.
    Blocked,
}

/// The set of changes that is being flushed. It is empty if there is none.
#[derive(Default)]
struct PendingChanges {
    /// The new entries by record key. `None` deletes the entry.
    changes: BTreeMap<Arc<str>, Option<ConfigEntry>>,
    /// The index at which the set was written, which becomes the modify index of its entries.
    index: u64,
}

impl Config for StoredConfig {
    fn entries(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> BoxFuture<'_, Result<Watch<Vec<ConfigEntry>>>> {
        let ConfigState {
            entries,
            list_topics,
            ..
        } = &mut *self.table.state.lock();
        let current = || entries.list(kind, &partition).cloned().collect();
        ready(Ok(list_topics.watch(
            (kind, partition.clone()),
            &self.table.freshness,
            current,
        )))
    }

    fn entry_map(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> BoxFuture<'_, Result<Watch<EntryMap>>> {
        let ConfigState {
            maps, map_topics, ..
        } = &mut *self.table.state.lock();
        let list = (kind, partition);
        let current = maps.get(&list).cloned().unwrap_or_default();
        ready(Ok(map_topics.watch(list, &self.table.freshness, || current)))
    }

    fn entry(&self, key: ConfigKey) -> BoxFuture<'_, Result<Watch<Option<ConfigEntry>>>> {
        let ConfigState {
            entries,
            entry_topics,
            ..
        } = &mut *self.table.state.lock();
        ready(Ok(entry_topics.watch(
            key.clone(),
            &self.table.freshness,
            || entries.get(&key).cloned(),
        )))
    }

    fn partitions(&self) -> BoxFuture<'_, Result<Option<Watch<Vec<Partition>>>>> {
        let ConfigState {
            entries,
            partitions,
            ..
        } = &mut *self.table.state.lock();
        let current = || entries.partitions().cloned().collect();
        ready(Ok(Some(partitions.watch(
            (),
            &self.table.freshness,
            current,
        ))))
    }

    fn writer(&self) -> Option<&dyn ConfigWriter> {
        Some(self)
    }
}

impl ConfigWriter for StoredConfig {
    fn write(&self, changes: Vec<ConfigChange>) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            loop {
                match self
                    .replica
                    .write(|writer| self.plan(writer, &changes))
                    .await?
                {
                    PlannedWrite::Direct => return Ok(()),
                    PlannedWrite::Pending => break,
                    PlannedWrite::Blocked => self.flush_pending().await?,
                }
            }
            if let Err(error) = self.flush_pending().await {
                tracing::warn!(
                    %error,
                    "the config entries are in force, but not all are in their own records yet; \
                     the next config write will finish that"
                );
            }
            Ok(())
        })
    }
}

impl StoredConfig {
    /// Validates `changes`, and writes the changes that differ from the stored entries.
    fn plan(&self, writer: &mut Writer<'_>, changes: &[ConfigChange]) -> Result<PlannedWrite> {
        if writer.record(PENDING_KEY).is_some() {
            return Ok(PlannedWrite::Blocked);
        }
        // Every config write takes this optimistic lock, so any two concurrent config writes
        // conflict. The entries that are read below therefore need no compare-and-swap conditions
        // of their own.
        writer.exclusive("config");
        ProposedConfig::check(&self.table.state.lock().entries, changes)?;
        let mut changed = BTreeMap::new();
        for ConfigChange { key, entry, .. } in changes {
            let key = record_key(key);
            let json = entry.as_ref().map(to_json).transpose()?;
            // Read the record with `scan`, which unlike `record` adds no condition. A large set
            // then stays within a transaction's limit on conditions.
            let old = writer
                .scan(&key)
                .next()
                .filter(|(stored_key, _)| stored_key.as_ref() == key.as_str());
            if old.map(|(_, record)| &*record.payload) != json.as_deref().map(str::as_bytes) {
                changed.insert(key, json);
            }
        }
        if changed.len() > Writer::MAX_RECORDS {
            writer.put(PENDING_KEY, &changed)?;
            return Ok(PlannedWrite::Pending);
        }
        for (key, json) in changed {
            writer.set(&key, json.map(Bytes::from))?;
        }
        Ok(PlannedWrite::Direct)
    }

    /// Moves the whole pending set into the entries' own records.
    async fn flush_pending(&self) -> Result<()> {
        while self
            .replica
            .write(|writer| self.flush_pending_batch(writer))
            .await?
        {}
        Ok(())
    }

    /// Moves one batch of the pending set into the entries' own records, or deletes the set if
    /// nothing is left to move. Returns `true` if it moved a batch, in which case the caller must
    /// call this method again.
    fn flush_pending_batch(&self, writer: &mut Writer<'_>) -> Result<bool> {
        // Reading the record makes the write conditional on it. Otherwise a server that is behind
        // could flush a set that was deleted long ago.
        writer.record(PENDING_KEY);
        let ConfigState {
            entries,
            stored,
            pending,
            ..
        } = &*self.table.state.lock();
        let unflushed = pending.changes.keys().filter(|key| {
            stored.get(*key).map(|stored| stored.entry.modify_index())
                != entries
                    .get_by_record_key(key)
                    .map(ConfigEntry::modify_index)
        });
        let batch: Vec<_> = unflushed.take(Writer::MAX_RECORDS).collect();
        for &key in &batch {
            let Some(entry) = entries.get_by_record_key(key) else {
                writer.delete(key)?;
                continue;
            };
            let create_index = writer
                .record(key)
                .map_or(pending.index, |record| record.create_index);
            let payload = to_json(entry)?.into();
            writer.set_indexed(
                key,
                Record {
                    payload,
                    create_index,
                    modify_index: pending.index,
                },
            )?;
        }
        if batch.is_empty() {
            writer.delete(PENDING_KEY)?;
        }
        Ok(!batch.is_empty())
    }
}

impl ConfigTable {
    pub(crate) fn new(freshness: &Arc<Freshness>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            freshness: freshness.clone(),
        })
    }
}

impl Table for ConfigTable {
    fn prefix(&self) -> &'static str {
        "config/"
    }

    fn apply(&self, updates: &[&Update], batch: &mut Batch) -> Result<()> {
        let parse = |record: &Record| {
            let entry = ConfigEntry::from_json(&record.payload)?;
            Ok(StoredEntry {
                entry: entry.with_indexes(record.create_index, record.modify_index),
                create_index: record.create_index,
            })
        };
        // Parse everything first, so that nothing changes if a record is damaged.
        let (pending_updates, entry_updates): (Vec<&Update>, Vec<_>) = updates
            .iter()
            .partition(|update| *update.key == *PENDING_KEY);
        let parsed = entry_updates
            .iter()
            .map(|update| update.parse(parse))
            .collect::<Result<Vec<_>>>()?;
        let new_pending = pending_updates
            .last()
            .map(|update| update.parse(PendingChanges::parse))
            .transpose()?;
        let ConfigState {
            entries,
            stored,
            pending,
            maps,
            entry_topics,
            list_topics,
            map_topics,
            partitions,
        } = &mut *self.state.lock();
        let mut changed_keys = HashSet::new();
        for (update, new) in entry_updates.iter().zip(parsed) {
            match new {
                Some(entry) => stored.insert(update.key.clone(), entry),
                None => stored.remove(&update.key),
            };
            changed_keys.insert(update.key.clone());
        }
        if let Some(new_pending) = new_pending {
            let old_pending = std::mem::replace(pending, new_pending.unwrap_or_default());
            changed_keys.extend(old_pending.changes.into_keys());
            changed_keys.extend(pending.changes.keys().cloned());
        }
        let mut changed_lists = HashSet::new();
        for key in changed_keys {
            let new = pending.effective_entry(&key, stored.get(&key));
            let old = entries.set(key, new.clone());
            if let Some(key) = new.as_ref().or(old.as_ref()).map(ConfigEntry::key) {
                let list = (key.kind(), key.partition.clone());
                let map = maps.entry(list.clone()).or_default();
                map.set(key.clone(), new.clone());
                changed_lists.insert(list);
                entry_topics.refresh(key, batch, || new.clone());
            }
        }
        for list in changed_lists {
            let (kind, partition) = &list;
            list_topics.refresh(&list, batch, || {
                entries.list(*kind, partition).cloned().collect()
            });
            let map = maps.get(&list).cloned().unwrap_or_default();
            if map.is_empty() {
                maps.remove(&list);
            }
            map_topics.refresh(&list, batch, || map);
        }
        partitions.refresh(&(), batch, || entries.partitions().cloned().collect());
        Ok(())
    }
}

impl PendingChanges {
    fn parse(record: &Record) -> Result<Self> {
        let texts: BTreeMap<Arc<str>, Option<String>> = record.json()?;
        let changes = texts
            .into_iter()
            .map(|(key, json)| Ok((key, json.map(ConfigEntry::from_json).transpose()?)));
        Ok(Self {
            changes: changes.collect::<Result<_>>()?,
            index: record.modify_index,
        })
    }

    /// Returns the entry in effect at `key`: the pending change if there is one, or else `stored`.
    /// A pending entry gets the indexes that it will have once it is flushed.
    fn effective_entry(&self, key: &str, stored: Option<&StoredEntry>) -> Option<ConfigEntry> {
        let Some(change) = self.changes.get(key) else {
            return stored.map(|stored| stored.entry.clone());
        };
        let create_index = stored.map_or(self.index, |stored| stored.create_index);
        Some(change.clone()?.with_indexes(create_index, self.index))
    }
}

/// Encodes `entry` without its indexes, which are kept in the record instead.
fn to_json(entry: &ConfigEntry) -> Result<String> {
    serde_json::to_string(&entry.clone().with_indexes(0, 0))
        .map_err(|cause| error!(Internal, "cannot encode {}: {cause}", entry.key()))
}
