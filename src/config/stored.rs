//! Config entries in the store, at `config/<partition>/<kind>/<namespace>/<name>`.

use std::{
    collections::{BTreeMap, HashSet},
    ops::Bound,
    sync::Arc,
};

use parking_lot::Mutex;

use super::{Config, ConfigChange, ConfigWriter, rules::Proposal};
use crate::{
    base::{
        BoxFuture,
        error::Result,
        ready,
        watch::{Batch, Freshness, Topics, Watch},
    },
    model::{ConfigEntry, ConfigKey, ConfigKind, Partition},
    store::{Record, Replica, Table, Update, Writer},
};

pub(crate) struct StoredConfig {
    pub(crate) table: Arc<ConfigTable>,
    pub(crate) replica: Arc<Replica>,
}

pub(crate) struct ConfigTable {
    state: Mutex<State>,
    freshness: Arc<Freshness>,
}

#[derive(Default)]
struct State {
    entries: Entries,
    single: Topics<ConfigKey, Option<ConfigEntry>>,
    lists: Topics<(ConfigKind, Partition), Vec<ConfigEntry>>,
}

/// By record key, which sorts each kind together.
#[derive(Default)]
pub(super) struct Entries(BTreeMap<Arc<str>, ConfigEntry>);

impl Config for StoredConfig {
    fn entries(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> BoxFuture<'_, Result<Watch<Vec<ConfigEntry>>>> {
        let State { entries, lists, .. } = &mut *self.table.state.lock();
        let current = || entries.list(kind, &partition).cloned().collect();
        ready(Ok(lists.watch((kind, partition.clone()), &self.table.freshness, current)))
    }

    fn entry(&self, key: ConfigKey) -> BoxFuture<'_, Result<Watch<Option<ConfigEntry>>>> {
        let State { entries, single, .. } = &mut *self.table.state.lock();
        ready(Ok(single.watch(key.clone(), &self.table.freshness, || entries.get(&key).cloned())))
    }

    fn writer(&self) -> Option<&dyn ConfigWriter> {
        Some(self)
    }
}

impl ConfigWriter for StoredConfig {
    fn write(&self, changes: Vec<ConfigChange>) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            // A set too large for one transaction goes in parts, each checked with all that follows it.
            for start in (0..changes.len()).step_by(Writer::MAX_RECORDS) {
                self.replica.write(|writer| self.write_first_part(writer, &changes[start..])).await?;
            }
            Ok(())
        })
    }
}

impl StoredConfig {
    fn write_first_part(&self, writer: &mut Writer<'_>, changes: &[ConfigChange]) -> Result<()> {
        writer.exclusive("config");
        Proposal::check(&self.table.state.lock().entries, changes)?;
        for ConfigChange { key, entry, .. } in changes.iter().take(Writer::MAX_RECORDS) {
            match entry {
                Some(entry) => writer.put(&record_key(key), &entry.clone().with_indexes(0, 0))?,
                None => writer.delete(&record_key(key))?,
            }
        }
        Ok(())
    }
}

impl ConfigTable {
    pub(crate) fn new(freshness: &Arc<Freshness>) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), freshness: freshness.clone() })
    }
}

impl Table for ConfigTable {
    fn prefix(&self) -> &'static str {
        "config/"
    }

    fn apply(&self, updates: &[&Update], batch: &mut Batch) -> Result<()> {
        let parse = |record: &Record| {
            Ok(ConfigEntry::from_json(&record.payload)?
                .with_indexes(record.create_index, record.modify_index))
        };
        let parsed = updates.iter().map(|update| update.parse(parse)).collect::<Result<Vec<_>>>()?;
        let State { entries, single, lists } = &mut *self.state.lock();
        let mut touched = HashSet::new();
        for (update, new) in updates.iter().zip(parsed) {
            let old = match &new {
                Some(entry) => entries.0.insert(update.key.clone(), entry.clone()),
                None => entries.0.remove(&update.key),
            };
            if let Some(key) = new.as_ref().or(old.as_ref()).map(ConfigEntry::key) {
                touched.insert((key.kind(), key.partition.clone()));
                single.refresh(key, batch, || new.clone());
            }
        }
        for list in touched {
            lists.refresh(&list, batch, || entries.list(list.0, &list.1).cloned().collect());
        }
        Ok(())
    }
}

impl Entries {
    pub(super) fn get(&self, key: &ConfigKey) -> Option<&ConfigEntry> {
        self.0.get(record_key(key).as_str())
    }

    pub(super) fn list<'a>(
        &'a self,
        kind: ConfigKind,
        partition: &Partition,
    ) -> impl Iterator<Item = &'a ConfigEntry> + use<'a> {
        let prefix = format!("config/{partition}/{kind}/");
        let from = self.0.range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded));
        from.take_while(move |(key, _)| key.starts_with(&prefix)).map(|(_, entry)| entry)
    }
}

fn record_key(key: &ConfigKey) -> String {
    format!("config/{}/{}/{}/{}", key.partition, key.kind(), key.namespace, key.name().to_ascii_lowercase())
}
