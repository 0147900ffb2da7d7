//! The [`Writer`], which turns the reads and writes of one plan into a store transaction. A *plan*
//! is the closure that is passed to [`Replica::write`](super::replica::Replica::write).
//!
//! Each record that the plan reads or writes becomes a compare-and-swap condition. Payloads that do
//! not fit into the transaction are written beforehand as chunks.
//!
//! A record's key in the store starts with the prefix of the current *generation*, which is the set
//! of records that a snapshot restore replaces as a whole. See the `generation` module.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    generation::{GENERATION_KEY, Generation},
    record::{Envelope, Record, StoredPayload, chunk_key, chunk_prefix, chunk_set_prefix},
    replica::{ReplicaContents, unreadable},
};
use crate::{
    parts::{
        store::{Outcome, Store},
        transaction::Transaction,
    },
    runtime::error::{Result, ensure, error},
};

/// The size of a chunk, and also the most payload that one transaction carries inline. It leaves
/// room for keys within [`Transaction::MAX_BYTES`].
pub(super) const CHUNK_BYTES: usize = 1 << 20;
/// The limit on the size of one record's payload, before it is split into chunks.
const MAX_RECORD_BYTES: usize = 64 << 20;

/// Collects the reads and writes of one attempt at a write.
///
/// Reads return the state before this write. The commit fails if any record that was read or
/// written has changed in the meantime.
pub(crate) struct Writer<'a> {
    contents: &'a ReplicaContents,
    /// The keys that must be unchanged at the commit.
    read_set: BTreeSet<String>,
    /// The keys of the guards that were taken with [`exclusive`](Self::exclusive).
    guards: BTreeSet<String>,
    /// The new payloads by key. `None` deletes the record.
    writes: BTreeMap<String, Option<Bytes>>,
    /// Explicit indexes by key, which replace the indexes that this write would assign.
    indexes: BTreeMap<String, RecordIndexes>,
    /// The lease IDs by key, for the records that are written under a lease.
    leases: BTreeMap<String, u64>,
    /// The prefixes to delete, as store keys.
    cleared_prefixes: Vec<Bytes>,
}

/// The indexes to store with a record. An index of 0 means the index of this write.
#[derive(Clone, Copy)]
struct RecordIndexes {
    create_index: u64,
    modify_index: u64,
}

/// A finished plan. It does not borrow the replica, so it can be committed without the replica's
/// lock.
pub(super) struct PreparedWrite {
    /// The conditions and the deletions. The puts are added at the commit.
    transaction: Transaction,
    puts: Vec<PreparedPut>,
    generation: Generation,
}

/// A record to write, whose payload has not been encoded or split into chunks yet.
struct PreparedPut {
    key: String,
    payload: Bytes,
    indexes: RecordIndexes,
    lease: Option<u64>,
}

impl<'a> Writer<'a> {
    /// The most records that one write may put or delete. Each record can take two operations: one
    /// for the record, and one to delete its old chunks. The margin leaves room for other
    /// operations, such as those on guards.
    pub(crate) const MAX_RECORDS: usize = Transaction::MAX_OPERATIONS / 2 - 8;

    pub(super) fn new(contents: &'a ReplicaContents) -> Self {
        Self {
            contents,
            read_set: BTreeSet::new(),
            guards: BTreeSet::new(),
            writes: BTreeMap::new(),
            indexes: BTreeMap::new(),
            leases: BTreeMap::new(),
            cleared_prefixes: Vec::new(),
        }
    }

    /// Reads the record at `key`. The write conflicts if that record changes, or is created.
    pub(crate) fn record(&mut self, key: &str) -> Option<&'a Record> {
        self.read_set.insert(key.into());
        self.contents.record(key)
    }

    /// Like [`record`](Self::record), but parses the payload as JSON.
    pub(crate) fn get<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.record(key)
            .map(Record::json)
            .transpose()
            .map_err(|error| unreadable(key, error))
    }

    /// Returns the records under `prefix`. Unlike other reads, this adds no conditions, so a change
    /// to those records does not make the write conflict.
    pub(crate) fn scan<'p>(
        &self,
        prefix: &'p str,
    ) -> impl Iterator<Item = (&'a Arc<str>, &'a Record)> + use<'a, 'p> {
        self.contents.records_under(prefix)
    }

    /// Makes this write conflict with every concurrent write that names the same `subject`.
    ///
    /// Use this for a rule that spans records which cannot be listed beforehand, such as "no other
    /// entry does X". Each subject has a *guard*: an empty record that acts as an optimistic lock.
    /// Every write that names the subject is conditional on the guard's revision, and rewrites the
    /// guard.
    pub(crate) fn exclusive(&mut self, subject: &str) {
        self.guards.insert(guard_key(subject));
    }

    /// Rewrites the guard of `subject` without comparing it. If this write commits first, a
    /// concurrent [`exclusive`](Self::exclusive) write on `subject` conflicts. The guard never
    /// makes this write conflict, unless this write calls `exclusive` too.
    ///
    /// Call this last, because it does nothing unless the write already changes something.
    pub(crate) fn invalidate_guard(&mut self, subject: &str) {
        if !self.writes.is_empty() || !self.cleared_prefixes.is_empty() {
            self.writes.insert(guard_key(subject), Some(Bytes::new()));
        }
    }

    /// Writes `value` as JSON, unless the record already has that payload.
    pub(crate) fn put(&mut self, key: &str, value: &impl Serialize) -> Result<()> {
        self.set(key, Some(to_json(value)?))
    }

    /// Writes a small record that is deleted when `lease` ends. The record is written even if its
    /// payload is unchanged.
    pub(crate) fn put_leased(
        &mut self,
        key: &str,
        value: &impl Serialize,
        lease: u64,
    ) -> Result<()> {
        self.leases.insert(key.into(), lease);
        self.force_put(key, to_json(value)?, 0);
        Ok(())
    }

    pub(crate) fn delete(&mut self, key: &str) -> Result<()> {
        self.set(key, None)
    }

    /// Writes `payload`, or deletes the record if `payload` is `None`. If the record is already in
    /// that state, nothing is written and its modify index stays the same.
    pub(crate) fn set(&mut self, key: &str, payload: Option<Bytes>) -> Result<()> {
        let size = payload.as_ref().map_or(0, Bytes::len);
        ensure!(
            size <= MAX_RECORD_BYTES,
            TooLarge,
            "a record is over {} MiB",
            MAX_RECORD_BYTES >> 20
        );
        if self.record(key).map(|record| &record.payload) == payload.as_ref() {
            self.writes.remove(key);
        } else {
            self.writes.insert(key.into(), payload);
        }
        Ok(())
    }

    /// Writes `record` with its own indexes instead of the index of this write. Use this to store a
    /// value that readers have already seen with those indexes.
    pub(crate) fn set_indexed(&mut self, key: &str, record: Record) -> Result<()> {
        let indexes = RecordIndexes {
            create_index: record.create_index,
            modify_index: record.modify_index,
        };
        self.indexes.insert(key.into(), indexes);
        self.set(key, Some(record.payload))
    }

    /// Writes a record even if its payload is unchanged. With a `create_index` of 0, the record
    /// counts as created by this write.
    pub(crate) fn force_put(&mut self, key: &str, payload: Bytes, create_index: u64) {
        self.read_set.insert(key.into());
        let indexes = RecordIndexes {
            create_index,
            modify_index: 0,
        };
        self.indexes.insert(key.into(), indexes);
        self.writes.insert(key.into(), Some(payload));
    }

    /// Returns the key, the stored record and the new payload of each existing record that this
    /// write replaces or deletes. The payload is `None` for a deletion. Records that are deleted by
    /// [`delete_prefix`](Self::delete_prefix) are not included.
    pub(crate) fn replaced(&self) -> impl Iterator<Item = (&str, &Record, Option<&Bytes>)> {
        self.writes.iter().filter_map(|(key, payload)| {
            let stored = self.contents.record(key)?;
            Some((key.as_str(), stored, payload.as_ref()))
        })
    }

    /// Deletes every record under `prefix`, including any that have not reached the replica yet.
    /// The same write must not put a record under `prefix`.
    pub(crate) fn delete_prefix(&mut self, prefix: &str) {
        self.cleared_prefixes
            .push(self.contents.generation.store_key(prefix));
    }

    /// Deletes everything in the generation that has the store prefix `prefix`.
    pub(super) fn clear_generation(&mut self, prefix: String) {
        self.cleared_prefixes.push(prefix.into());
    }

    /// Builds the transaction, or returns `None` if nothing was read or written.
    ///
    /// A write that seems to change nothing still gets a transaction with its conditions, because
    /// only the store can tell whether the plan read from a replica that was behind.
    pub(super) fn finish(self) -> Option<PreparedWrite> {
        let Self {
            contents,
            mut read_set,
            guards,
            mut writes,
            indexes,
            leases,
            cleared_prefixes,
        } = self;
        let generation = contents.generation.clone();
        let is_read_only = writes.is_empty() && cleared_prefixes.is_empty();
        if is_read_only && read_set.is_empty() && guards.is_empty() {
            return None;
        }
        // Without this condition, a write that was planned before a restore could land in the
        // generation that the restore has replaced.
        read_set.insert(GENERATION_KEY.into());
        let mut transaction = cleared_prefixes
            .into_iter()
            .fold(Transaction::default(), Transaction::delete_prefix);
        for key in read_set.iter().chain(&guards) {
            transaction = transaction.when(generation.store_key(key), contents.revision_of(key));
        }
        if is_read_only {
            return Some(PreparedWrite {
                transaction,
                puts: Vec::new(),
                generation,
            });
        }
        writes.extend(guards.into_iter().map(|key| (key, Some(Bytes::new()))));
        let mut puts = Vec::new();
        for (key, payload) in writes {
            // Delete the chunks of the old value, and any that an interrupted write left behind.
            let prefix = Bytes::from(chunk_prefix(&key));
            let chunks = contents
                .chunks
                .range(prefix.clone()..)
                .take_while(|(chunk, _)| chunk.starts_with(&prefix));
            let chunk_set_prefixes: BTreeSet<Bytes> = chunks
                .map(|(chunk, _)| generation.store_key(chunk_set_prefix(chunk)))
                .collect();
            transaction = chunk_set_prefixes
                .into_iter()
                .fold(transaction, Transaction::delete_prefix);
            let Some(payload) = payload else {
                transaction = transaction.delete(generation.store_key(key));
                continue;
            };
            let default_indexes = RecordIndexes {
                create_index: contents
                    .record(&key)
                    .map_or(0, |record| record.create_index),
                modify_index: 0,
            };
            puts.push(PreparedPut {
                payload,
                indexes: indexes.get(&key).copied().unwrap_or(default_indexes),
                lease: leases.get(&key).copied(),
                key,
            });
        }
        Some(PreparedWrite {
            transaction,
            puts,
            generation,
        })
    }
}

impl PreparedWrite {
    pub(super) fn is_read_only(&self) -> bool {
        self.puts.is_empty() && self.transaction.operations.is_empty()
    }

    /// Commits the transaction. A payload that does not fit inline is first written as chunks, each
    /// in a transaction of its own. Readers ignore those chunks until the final transaction
    /// commits.
    pub(super) async fn commit(self, store: &dyn Store) -> Result<Outcome> {
        let Self {
            mut transaction,
            puts,
            generation,
        } = self;
        let mut inline_bytes_left = CHUNK_BYTES;
        for PreparedPut {
            key,
            payload,
            indexes,
            lease,
        } in puts
        {
            let content = if payload.len() <= inline_bytes_left {
                inline_bytes_left -= payload.len();
                StoredPayload::Inline(payload)
            } else {
                // `set` is a random ID that is shared by all the chunks of this payload.
                let (_, set) = uuid::Uuid::new_v4().as_u64_pair();
                let mut chunks = 0;
                for piece in payload.chunks(CHUNK_BYTES) {
                    let chunk = generation.store_key(chunk_key(&key, set, chunks));
                    // Copy the chunk, because a slice would keep the caller's whole buffer alive in
                    // the store.
                    let piece = Bytes::copy_from_slice(piece);
                    let chunk_outcome = store
                        .commit(Transaction::default().put(chunk.clone(), piece, None))
                        .await?;
                    // A concurrent write to this key may mistake these chunks for leftovers and
                    // delete them. Such a write deletes the whole set, so checking the first chunk
                    // is enough.
                    if chunks == 0 {
                        transaction = transaction.when(chunk, chunk_outcome.revision);
                    }
                    chunks += 1;
                }
                StoredPayload::Chunked { set, chunks }
            };
            let value = Envelope {
                create_index: indexes.create_index,
                modify_index: indexes.modify_index,
                content,
            }
            .encode();
            transaction = transaction.put(generation.store_key(key), value, lease);
        }
        store.commit(transaction).await
    }
}

fn guard_key(subject: &str) -> String {
    format!("guard/{subject}")
}

pub(super) fn to_json(value: &impl Serialize) -> Result<Bytes> {
    let json = serde_json::to_vec(value);
    json.map(Bytes::from)
        .map_err(|cause| error!(Internal, "cannot encode a record: {cause}"))
}

#[cfg(test)]
mod tests {
    use futures_util::future::try_join_all;

    use super::*;
    use crate::{
        cluster::store::{memory::MemoryStore, record::CHUNK_SEPARATOR, replica::Replica},
        runtime::{
            error::ErrorKind,
            lifecycle::{Lifecycle, StopOnDrop},
        },
    };

    /// A replica of an in-memory store.
    struct Fixture {
        store: MemoryStore,
        replica: Arc<Replica>,
        _tasks: StopOnDrop,
    }

    impl Fixture {
        async fn new() -> Self {
            let store = MemoryStore::new();
            let (lifecycle, tasks) = Lifecycle::new(None);
            let replica = Replica::open(
                Arc::new(store.clone()),
                Vec::new(),
                Arc::default(),
                &lifecycle,
            )
            .await
            .unwrap();
            Self {
                store,
                replica,
                _tasks: tasks,
            }
        }

        /// Plans a write without committing it, so that the test can commit other writes first.
        fn prepare(&self, plan: impl FnOnce(&mut Writer<'_>) -> Result<()>) -> PreparedWrite {
            let contents = self.replica.contents.read();
            let mut writer = Writer::new(&contents);
            plan(&mut writer).unwrap();
            writer.finish().unwrap()
        }

        /// Commits `write` without retrying, and returns whether its conditions held.
        async fn commit(&self, write: PreparedWrite) -> bool {
            let outcome = write.commit(&self.store).await.unwrap();
            self.replica.wait_for_revision(outcome.revision).await;
            outcome.committed
        }

        async fn put(&self, key: &str, value: u32) {
            self.replica
                .write(|writer| writer.put(key, &value))
                .await
                .unwrap();
        }

        fn get(&self, key: &str) -> Option<u32> {
            self.replica
                .record(key)
                .map(|record| record.json().unwrap())
        }

        async fn revision(&self) -> u64 {
            self.store.snapshot().await.unwrap().revision
        }

        async fn chunk_count(&self) -> usize {
            let entries = self.store.snapshot().await.unwrap().entries;
            entries
                .iter()
                .filter(|entry| entry.key.contains(&CHUNK_SEPARATOR))
                .count()
        }
    }

    /// Returns a payload in which no two chunks are equal.
    fn payload(length: usize) -> Bytes {
        (0..251).cycle().take(length).collect()
    }

    #[tokio::test]
    async fn a_change_to_a_record_that_was_read_fails_the_whole_write() {
        let fixture = Fixture::new().await;
        fixture.put("present", 1).await;
        for key in ["present", "absent"] {
            let write = fixture.prepare(|writer| {
                writer.record(key);
                writer.put("result", &1)
            });
            fixture.put(key, 2).await;
            assert!(!fixture.commit(write).await, "{key}");
            assert_eq!(fixture.get("result"), None);
        }
    }

    #[tokio::test]
    async fn a_change_to_a_record_that_was_only_scanned_is_no_conflict() {
        let fixture = Fixture::new().await;
        fixture.put("items/a", 1).await;
        let write = fixture.prepare(|writer| {
            let count = writer.scan("items/").count();
            writer.put("count", &count)
        });
        fixture.put("items/a", 2).await;
        assert!(fixture.commit(write).await);
        assert_eq!(fixture.get("count"), Some(1));
    }

    #[tokio::test]
    async fn exclusive_writes_conflict_only_on_the_same_subject() {
        let fixture = Fixture::new().await;
        let prepare = |subject, key| {
            fixture.prepare(|writer| {
                writer.exclusive(subject);
                writer.put(key, &1)
            })
        };
        let first = prepare("names", "a");
        let same_subject = prepare("names", "b");
        let other_subject = prepare("ids", "c");
        assert!(fixture.commit(first).await);
        assert!(!fixture.commit(same_subject).await);
        assert!(fixture.commit(other_subject).await);
    }

    #[tokio::test]
    async fn rewriting_a_guard_fails_exclusive_writes_but_not_other_rewrites() {
        let fixture = Fixture::new().await;
        let exclusive = fixture.prepare(|writer| {
            writer.exclusive("names");
            writer.put("a", &1)
        });
        let [first, second] = ["b", "c"].map(|key| {
            fixture.prepare(|writer| {
                writer.put(key, &1)?;
                writer.invalidate_guard("names");
                Ok(())
            })
        });
        assert!(fixture.commit(first).await);
        assert!(fixture.commit(second).await);
        assert!(!fixture.commit(exclusive).await);
    }

    #[tokio::test]
    async fn a_write_that_was_planned_before_a_restore_conflicts() {
        let fixture = Fixture::new().await;
        let write = fixture.prepare(|writer| writer.put("a", &1));
        let snapshot = fixture.replica.snapshot_records();
        fixture
            .replica
            .restore(&snapshot, Vec::new())
            .await
            .unwrap();
        assert!(!fixture.commit(write).await);
    }

    #[tokio::test]
    async fn concurrent_increments_are_retried_until_none_is_lost() {
        let fixture = Fixture::new().await;
        let attempts = parking_lot::Mutex::new(0);
        let increment = |writer: &mut Writer<'_>| {
            *attempts.lock() += 1;
            let next = writer.get::<u32>("counter")?.unwrap_or(0) + 1;
            writer.put("counter", &next)?;
            Ok(next)
        };
        let mut results = try_join_all((0..10).map(|_| fixture.replica.write(increment)))
            .await
            .unwrap();
        results.sort_unstable();
        assert_eq!(results, (1..=10).collect::<Vec<_>>());
        assert_eq!(fixture.get("counter"), Some(10));
        // All ten plan against the same state. The nine losers retry in turn, so each retries once.
        assert_eq!(*attempts.lock(), 19);
    }

    #[tokio::test]
    async fn a_write_that_looks_redundant_on_a_stale_replica_is_retried() {
        let fixture = Fixture::new().await;
        fixture.put("a", 1).await;
        // The replica's task does not run between this commit and the first attempt below.
        let unseen = fixture.prepare(|writer| writer.put("a", &2));
        unseen.commit(&fixture.store).await.unwrap();

        let mut seen = Vec::new();
        let plan = |writer: &mut Writer<'_>| {
            seen.extend(writer.get::<u32>("a")?);
            writer.put("a", &1)
        };
        fixture.replica.write(plan).await.unwrap();
        assert_eq!(seen, [1, 2]);
        assert_eq!(fixture.get("a"), Some(1));
    }

    #[tokio::test]
    async fn an_unchanged_payload_is_not_written_and_an_update_keeps_the_create_index() {
        let fixture = Fixture::new().await;
        fixture.put("a", 1).await;
        let created = fixture.revision().await;
        fixture.put("a", 1).await;
        assert_eq!(fixture.revision().await, created);

        fixture.put("a", 2).await;
        let record = fixture.replica.record("a").unwrap();
        assert_eq!(record.create_index, created);
        assert_eq!(record.modify_index, created + 1);
    }

    #[tokio::test]
    async fn a_plan_that_fails_writes_nothing() {
        let fixture = Fixture::new().await;
        let before = fixture.revision().await;
        let oversized = Bytes::from(vec![0; MAX_RECORD_BYTES + 1]);
        let plan = |writer: &mut Writer<'_>| {
            writer.put("a", &1)?;
            writer.set("b", Some(oversized.clone()))
        };
        let error = fixture.replica.write(plan).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TooLarge);
        assert_eq!(fixture.revision().await, before);
    }

    #[tokio::test]
    async fn the_largest_batch_fits_one_transaction_even_if_every_record_had_chunks() {
        let fixture = Fixture::new().await;
        let keys: Vec<_> = (0..Writer::MAX_RECORDS)
            .map(|number| format!("items/{number}"))
            .collect();
        // The first record takes all of the inline space, so every item is written as a chunk.
        let write = fixture.prepare(|writer| {
            writer.set("first", Some(payload(CHUNK_BYTES)))?;
            keys.iter().try_for_each(|key| writer.put(key, &1))
        });
        assert!(fixture.commit(write).await);
        assert_eq!(fixture.chunk_count().await, keys.len());

        let before = fixture.revision().await;
        let write = fixture.prepare(|writer| keys.iter().try_for_each(|key| writer.put(key, &2)));
        assert!(fixture.commit(write).await);
        assert_eq!(fixture.revision().await, before + 1);
        assert!(keys.iter().all(|key| fixture.get(key) == Some(2)));
        assert_eq!(fixture.chunk_count().await, 0);
    }

    #[tokio::test]
    async fn a_large_payload_is_chunked_and_its_chunks_are_deleted_with_it() {
        let fixture = Fixture::new().await;
        let large = payload(2 * CHUNK_BYTES + 1);
        let write = fixture.prepare(|writer| writer.set("a", Some(large.clone())));
        assert!(fixture.commit(write).await);
        assert_eq!(fixture.chunk_count().await, 3);
        assert!(fixture.replica.record("a").unwrap().payload == large);

        assert!(
            fixture
                .commit(fixture.prepare(|writer| writer.delete("a")))
                .await
        );
        assert!(fixture.store.snapshot().await.unwrap().entries.is_empty());
    }

    #[tokio::test]
    async fn the_chunks_of_a_write_that_lost_are_invisible_and_the_next_write_deletes_them() {
        let fixture = Fixture::new().await;
        let loser = fixture.prepare(|writer| writer.set("a", Some(payload(CHUNK_BYTES + 1))));
        fixture.put("a", 1).await;
        assert!(!fixture.commit(loser).await);
        assert_eq!(fixture.get("a"), Some(1));
        assert_eq!(fixture.chunk_count().await, 2);

        fixture.put("a", 2).await;
        assert_eq!(fixture.chunk_count().await, 0);
    }
}
