//! Config entries in the store, at `config/<partition>/<kind>/<namespace>/<name>`.
//!
//! A set of changes too large for one transaction is stored whole at `config/pending`, and is in force
//! from then on. It is then spread into the entries' own records, which readers cannot notice.

use std::{
    collections::{BTreeMap, HashSet},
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
        validation::ProposedConfig,
    },
    runtime::{
        BoxFuture,
        error::{Result, error},
        ready,
        watch::{Batch, Freshness, Topics, Watch},
    },
};

const PENDING: &str = "config/pending";

pub(crate) struct StoredConfig {
    pub(crate) table: Arc<ConfigTable>,
    pub(crate) replica: Arc<Replica>,
}

pub(crate) struct ConfigTable {
    state: Mutex<ConfigState>,
    freshness: Arc<Freshness>,
}

#[derive(Default)]
struct ConfigState {
    /// What is in force: `recorded`, with `pending` laid over it.
    entries: ConfigIndex,
    /// The entries' own records, each with its create index.
    recorded: BTreeMap<Arc<str>, (ConfigEntry, u64)>,
    pending: PendingChanges,
    single: Topics<ConfigKey, Option<ConfigEntry>>,
    lists: Topics<(ConfigKind, Partition), Vec<ConfigEntry>>,
    partitions: Topics<(), Vec<Partition>>,
}

/// The set that is being spread, if any.
#[derive(Default)]
struct PendingChanges {
    /// By record key. `None` deletes.
    changes: BTreeMap<Arc<str>, Option<ConfigEntry>>,
    index: u64,
}

impl Config for StoredConfig {
    fn entries(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> BoxFuture<'_, Result<Watch<Vec<ConfigEntry>>>> {
        let ConfigState { entries, lists, .. } = &mut *self.table.state.lock();
        let current = || entries.list(kind, &partition).cloned().collect();
        ready(Ok(lists.watch(
            (kind, partition.clone()),
            &self.table.freshness,
            current,
        )))
    }

    fn entry(&self, key: ConfigKey) -> BoxFuture<'_, Result<Watch<Option<ConfigEntry>>>> {
        let ConfigState {
            entries, single, ..
        } = &mut *self.table.state.lock();
        ready(Ok(single.watch(key.clone(), &self.table.freshness, || {
            entries.get(&key).cloned()
        })))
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
            let left_pending = loop {
                match self
                    .replica
                    .write(|writer| self.plan(writer, &changes))
                    .await?
                {
                    Some(left_pending) => break left_pending,
                    None => self.spread().await?,
                }
            };
            if left_pending && let Err(error) = self.spread().await {
                tracing::warn!(%error, "the config entries are in force; the next write will finish filing them");
            }
            Ok(())
        })
    }
}

impl StoredConfig {
    /// Says whether it leaves a pending set. `None` if an earlier one has to be spread first.
    fn plan(&self, writer: &mut Writer<'_>, changes: &[ConfigChange]) -> Result<Option<bool>> {
        if writer.record(PENDING).is_some() {
            return Ok(None);
        }
        // Every config write takes this guard, so it also covers the records that are only compared.
        writer.exclusive("config");
        ProposedConfig::check(&self.table.state.lock().entries, changes)?;
        let mut differing = BTreeMap::new();
        for ConfigChange { key, entry, .. } in changes {
            let (key, json) = (record_key(key), entry.as_ref().map(to_json).transpose()?);
            let old = writer
                .scan(&key)
                .next()
                .filter(|(found, _)| ***found == *key);
            if old.map(|(_, record)| &*record.payload) != json.as_deref().map(str::as_bytes) {
                differing.insert(key, json);
            }
        }
        if differing.len() > Writer::MAX_RECORDS {
            return writer.put(PENDING, &differing).map(|()| Some(true));
        }
        differing
            .into_iter()
            .try_for_each(|(key, json)| writer.set(&key, json.map(Bytes::from)))?;
        Ok(Some(false))
    }

    async fn spread(&self) -> Result<()> {
        while self
            .replica
            .write(|writer| self.spread_some(writer))
            .await?
        {}
        Ok(())
    }

    /// Says whether there is more to do.
    fn spread_some(&self, writer: &mut Writer<'_>) -> Result<bool> {
        // Guards the set, so that a writer that is behind cannot spread one that is long gone.
        writer.record(PENDING);
        let ConfigState {
            entries,
            recorded,
            pending,
            ..
        } = &*self.table.state.lock();
        let left = pending.changes.keys().filter(|key| {
            recorded.get(*key).map(|(entry, _)| entry.modify_index())
                != entries.0.get(*key).map(ConfigEntry::modify_index)
        });
        let part: Vec<_> = left.take(Writer::MAX_RECORDS).collect();
        for &key in &part {
            let Some(entry) = entries.0.get(key) else {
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
        if part.is_empty() {
            writer.delete(PENDING)?;
        }
        Ok(!part.is_empty())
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
            Ok((
                entry.with_indexes(record.create_index, record.modify_index),
                record.create_index,
            ))
        };
        let (sets, own): (Vec<&Update>, Vec<_>) =
            updates.iter().partition(|update| *update.key == *PENDING);
        let parsed = own
            .iter()
            .map(|update| update.parse(parse))
            .collect::<Result<Vec<_>>>()?;
        let set = sets
            .last()
            .map(|update| update.parse(PendingChanges::parse))
            .transpose()?;
        let ConfigState {
            entries,
            recorded,
            pending,
            single,
            lists,
            partitions,
        } = &mut *self.state.lock();
        let mut keys = HashSet::new();
        for (update, new) in own.iter().zip(parsed) {
            match new {
                Some(entry) => recorded.insert(update.key.clone(), entry),
                None => recorded.remove(&update.key),
            };
            keys.insert(update.key.clone());
        }
        if let Some(set) = set {
            keys.extend(
                std::mem::replace(pending, set.unwrap_or_default())
                    .changes
                    .into_keys(),
            );
            keys.extend(pending.changes.keys().cloned());
        }
        let mut touched = HashSet::new();
        for key in keys {
            let new = pending.over(&key, recorded.get(&key));
            let old = match &new {
                Some(entry) => entries.0.insert(key, entry.clone()),
                None => entries.0.remove(&key),
            };
            if let Some(key) = new.as_ref().or(old.as_ref()).map(ConfigEntry::key) {
                touched.insert((key.kind(), key.partition.clone()));
                single.refresh(key, batch, || new.clone());
            }
        }
        for list in touched {
            lists.refresh(&list, batch, || {
                entries.list(list.0, &list.1).cloned().collect()
            });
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

    /// What is in force at `key`, with the indexes that it will have in its own record.
    fn over(&self, key: &str, recorded: Option<&(ConfigEntry, u64)>) -> Option<ConfigEntry> {
        let Some(change) = self.changes.get(key) else {
            return recorded.map(|(entry, _)| entry.clone());
        };
        Some(change.clone()?.with_indexes(
            recorded.map_or(self.index, |(_, created)| *created),
            self.index,
        ))
    }
}

fn to_json(entry: &ConfigEntry) -> Result<String> {
    serde_json::to_string(&entry.clone().with_indexes(0, 0))
        .map_err(|cause| error!(Internal, "cannot encode {}: {cause}", entry.key()))
}
