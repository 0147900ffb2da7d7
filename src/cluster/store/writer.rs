//! A write in the making: it remembers what it read, and fits large values into small transactions.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    generation::{Generation, POINTER},
    record::{Envelope, Record, StoredPayload, chunk_key, chunk_prefix, set_prefix},
    replica::{ReplicaContents, unreadable},
};
use crate::{
    parts::{
        store::{Outcome, Store},
        transaction::Transaction,
    },
    runtime::error::{Result, ensure, error},
};

/// The size of a chunk, and the most that one transaction carries inline.
pub(super) const CHUNK_BYTES: usize = 1 << 20;
const MAX_RECORD_BYTES: usize = 64 << 20;

/// Reads show the state before this write. Every key read or written must still be so at commit.
pub(crate) struct Writer<'a> {
    contents: &'a ReplicaContents,
    guarded: BTreeSet<String>,
    exclusive: BTreeSet<String>,
    /// `None` deletes.
    writes: BTreeMap<String, Option<Bytes>>,
    /// Create and modify indexes, where they are not this write's to choose.
    indexes: BTreeMap<String, (u64, u64)>,
    leases: BTreeMap<String, u64>,
    /// Prefixes, as they stand in the store.
    cleared: Vec<Bytes>,
}

/// A finished plan, free of the replica's lock.
pub(crate) struct PreparedWrite {
    transaction: Transaction,
    /// An index of 0 stands for that of this write.
    puts: Vec<(String, Record, Option<u64>)>,
    generation: Generation,
}

impl<'a> Writer<'a> {
    /// How many records one write may put or delete. Each can take two operations.
    pub(crate) const MAX_RECORDS: usize = Transaction::MAX_OPERATIONS / 2 - 8;

    pub(crate) fn new(contents: &'a ReplicaContents) -> Self {
        Self {
            contents,
            guarded: BTreeSet::new(),
            exclusive: BTreeSet::new(),
            writes: BTreeMap::new(),
            indexes: BTreeMap::new(),
            leases: BTreeMap::new(),
            cleared: Vec::new(),
        }
    }

    pub(crate) fn record(&mut self, key: &str) -> Option<&'a Record> {
        self.guarded.insert(key.into());
        self.contents.records.get(key).map(|(record, _)| record)
    }

    pub(crate) fn get<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.record(key)
            .map(Record::json)
            .transpose()
            .map_err(|error| unreadable(key, error))
    }

    /// The records under `prefix`. They are not guarded.
    pub(crate) fn scan<'p>(
        &self,
        prefix: &'p str,
    ) -> impl Iterator<Item = (&'a Arc<str>, &'a Record)> + use<'a, 'p> {
        self.contents.under(prefix)
    }

    /// Makes this write conflict with every other that names `subject`. For rules that span records
    /// which cannot be listed beforehand, such as "no other entry does X".
    pub(crate) fn exclusive(&mut self, subject: &str) {
        self.exclusive.insert(format!("guard/{subject}"));
    }

    /// Fails the [`exclusive`](Self::exclusive) writes on `subject` that are in flight, without
    /// conflicting with other writes that do the same. Call it last.
    pub(crate) fn disturb(&mut self, subject: &str) {
        if !self.writes.is_empty() || !self.cleared.is_empty() {
            self.writes
                .insert(format!("guard/{subject}"), Some(Bytes::new()));
        }
    }

    pub(crate) fn put(&mut self, key: &str, value: &impl Serialize) -> Result<()> {
        self.set(key, Some(to_json(value)?))
    }

    /// Writes a small record that ends with `lease`, even if it is already so.
    pub(crate) fn put_leased(
        &mut self,
        key: &str,
        value: &impl Serialize,
        lease: u64,
    ) -> Result<()> {
        self.leases.insert(key.into(), lease);
        to_json(value).map(|json| self.rewrite(key, json, 0))
    }

    pub(crate) fn delete(&mut self, key: &str) -> Result<()> {
        self.set(key, None)
    }

    /// Writes, or with `None` deletes. What is already so changes nothing, not even the index.
    pub(crate) fn set(&mut self, key: &str, payload: Option<Bytes>) -> Result<()> {
        let size = payload.as_ref().map_or(0, Bytes::len);
        ensure!(
            size <= MAX_RECORD_BYTES,
            TooLarge,
            "a record is over {} MiB",
            MAX_RECORD_BYTES >> 20
        );
        match self.record(key).map(|record| &record.payload) == payload.as_ref() {
            true => self.writes.remove(key),
            false => self.writes.insert(key.into(), payload),
        };
        Ok(())
    }

    /// Writes a record whose indexes readers have already seen.
    pub(crate) fn set_indexed(&mut self, key: &str, record: Record) -> Result<()> {
        self.indexes
            .insert(key.into(), (record.create_index, record.modify_index));
        self.set(key, Some(record.payload))
    }

    /// Writes a record even if it is already so. A `create_index` of 0 makes it a new one.
    pub(crate) fn rewrite(&mut self, key: &str, payload: Bytes, create_index: u64) {
        self.guarded.insert(key.into());
        self.indexes.insert(key.into(), (create_index, 0));
        self.writes.insert(key.into(), Some(payload));
    }

    /// The stored records that this write replaces or deletes one by one, each with what it becomes.
    pub(crate) fn replaced(&self) -> impl Iterator<Item = (&str, &Record, Option<&Bytes>)> {
        self.writes.iter().filter_map(|(key, new)| {
            Some((
                key.as_str(),
                &self.contents.records.get(key.as_str())?.0,
                new.as_ref(),
            ))
        })
    }

    /// Deletes every record under `prefix`, even those that the replica has yet to hear of. Nothing may
    /// be put there in the same write.
    pub(crate) fn clear(&mut self, prefix: &str) {
        self.cleared.push(self.contents.generation.stored(prefix));
    }

    pub(super) fn clear_generation(&mut self, prefix: String) {
        self.cleared.push(prefix.into());
    }

    /// `None` if nothing was read or written. A write that seems to change nothing still has its
    /// conditions, because only the store can tell whether the replica is behind.
    pub(crate) fn finish(self) -> Option<PreparedWrite> {
        let Self {
            contents,
            mut guarded,
            exclusive,
            mut writes,
            indexes,
            leases,
            cleared,
        } = self;
        let generation = contents.generation.clone();
        let only_reads = writes.is_empty() && cleared.is_empty();
        if only_reads && guarded.is_empty() && exclusive.is_empty() {
            return None;
        }
        // Or a write planned before a restore could land in the generation that it has replaced.
        guarded.insert(POINTER.into());
        let mut transaction = cleared
            .into_iter()
            .fold(Transaction::default(), Transaction::delete_prefix);
        for key in guarded.iter().chain(&exclusive) {
            let revision = contents
                .records
                .get(key.as_str())
                .map_or(0, |(_, revision)| *revision);
            transaction = transaction.when(generation.stored(key), revision);
        }
        if only_reads {
            return Some(PreparedWrite {
                transaction,
                puts: Vec::new(),
                generation,
            });
        }
        writes.extend(exclusive.into_iter().map(|key| (key, Some(Bytes::new()))));
        let mut puts = Vec::new();
        for (key, payload) in writes {
            // The chunks of the old value, and any that an interrupted write left behind.
            let prefix = Bytes::from(chunk_prefix(&key));
            let chunks = contents
                .chunks
                .range(prefix.clone()..)
                .take_while(|(chunk, _)| chunk.starts_with(&prefix));
            let sets: BTreeSet<Bytes> = chunks
                .map(|(chunk, _)| generation.stored(set_prefix(chunk)))
                .collect();
            transaction = sets
                .into_iter()
                .fold(transaction, Transaction::delete_prefix);
            let create_index = contents
                .records
                .get(key.as_str())
                .map_or(0, |(record, _)| record.create_index);
            let (create_index, modify_index) =
                indexes.get(&key).copied().unwrap_or((create_index, 0));
            match payload {
                Some(payload) => {
                    let lease = leases.get(&key).copied();
                    puts.push((
                        key,
                        Record {
                            payload,
                            create_index,
                            modify_index,
                        },
                        lease,
                    ));
                }
                None => transaction = transaction.delete(generation.stored(key)),
            }
        }
        Some(PreparedWrite {
            transaction,
            puts,
            generation,
        })
    }
}

impl PreparedWrite {
    pub(super) fn only_reads(&self) -> bool {
        self.puts.is_empty() && self.transaction.operations.is_empty()
    }

    pub(crate) async fn commit(self, store: &dyn Store) -> Result<Outcome> {
        let Self {
            mut transaction,
            puts,
            generation,
        } = self;
        let mut room = CHUNK_BYTES;
        for (
            key,
            Record {
                payload,
                create_index,
                modify_index,
            },
            lease,
        ) in puts
        {
            let content = if payload.len() <= room {
                room -= payload.len();
                StoredPayload::Inline(payload)
            } else {
                let (set, mut chunks) = (uuid::Uuid::new_v4().as_u64_pair().1, 0);
                for piece in payload.chunks(CHUNK_BYTES) {
                    let chunk = generation.stored(chunk_key(&key, set, chunks));
                    // A slice would keep the whole of the caller's buffer alive in the store.
                    let piece = Bytes::copy_from_slice(piece);
                    let staged = store
                        .commit(Transaction::default().put(chunk.clone(), piece, None))
                        .await?;
                    // Another writer may take the set for a leftover, and deletes it from the start.
                    if chunks == 0 {
                        transaction = transaction.when(chunk, staged.revision);
                    }
                    chunks += 1;
                }
                StoredPayload::Staged { set, chunks }
            };
            let value = Envelope {
                create_index,
                modify_index,
                content,
            }
            .encode();
            transaction = transaction.put(generation.stored(key), value, lease);
        }
        store.commit(transaction).await
    }
}

pub(super) fn to_json(value: &impl Serialize) -> Result<Bytes> {
    let json = serde_json::to_vec(value);
    json.map(Bytes::from)
        .map_err(|cause| error!(Internal, "cannot encode a record: {cause}"))
}
