//! Copies all records out of the replica for a snapshot, and restores such a copy atomically.
//!
//! A restore writes the records into a new [`Generation`] in many transactions. One last
//! transaction makes that generation current and deletes the old generation.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    generation::{GENERATION_KEY, Generation, is_runtime_key},
    record::{Envelope, Record, StoredPayload, chunk_key},
    replica::Replica,
    writer::{CHUNK_BYTES, Writer, to_json},
};
use crate::{
    parts::transaction::Transaction,
    runtime::{
        clock,
        error::{Result, ensure},
    },
};

/// The key that holds the prefix of the generation that a restore is filling. Every transaction of
/// the restore rewrites this key, which shows that the restore is still running.
const STAGING_KEY: &str = "~staging";
/// A restore that has written nothing for this long is treated as abandoned.
const ABANDON_TIMEOUT: Duration = Duration::from_secs(60);
/// The time limit for each transaction of a restore, and for loading the result.
const STEP_TIMEOUT: Duration = Duration::from_secs(30);

/// A copy of the cluster's records at one index: the contents of a snapshot.
pub(crate) struct RecordSnapshot {
    pub(crate) index: u64,
    /// The records, sorted by key.
    pub(crate) records: Vec<(Arc<str>, Record)>,
}

/// A restore in progress, which writes records into a new generation in batches.
struct Staging<'a> {
    replica: &'a Replica,
    generation: Generation,
    /// The revision at which this restore last wrote [`STAGING_KEY`]. Each transaction is
    /// conditional on that revision, so this restore stops if another restore has started.
    revision: u64,
    /// The puts that have not been committed yet.
    batch: Transaction,
    /// The total size of the keys and values in `batch`.
    batch_bytes: usize,
}

/// A condition on a restore: one record must still be at its present revision when the restore
/// takes effect. It protects current records that the restore keeps because the snapshot lacks
/// them, such as the CA's record.
pub(crate) struct RestoreCondition {
    store_key: Bytes,
    revision: u64,
}

impl RecordSnapshot {
    /// Creates a snapshot with no records. `index` comes from a snapshot file, so it is checked to
    /// be below 2^53, a value that no server's index reaches.
    pub(crate) fn new(index: u64) -> Result<Self> {
        ensure!(
            index < 1 << 53,
            Invalid,
            "it has an index that no server writes"
        );
        Ok(Self {
            index,
            records: Vec::new(),
        })
    }

    /// Appends a record from a snapshot file. Refuses a record whose key, order or indexes show
    /// that no server wrote it.
    pub(crate) fn push(&mut self, key: Arc<str>, record: Record) -> Result<()> {
        let indexes = 1..=self.index;
        let is_valid = key.starts_with(|letter: char| letter.is_ascii_lowercase())
            && key.len() <= 64 << 10
            && self.records.last().is_none_or(|(last, _)| *last < key)
            && indexes.contains(&record.create_index)
            && indexes.contains(&record.modify_index);
        ensure!(is_valid, Invalid, "it holds a record that no server writes");
        self.records.push((key, record));
        Ok(())
    }
}

impl Replica {
    /// Copies all records except the runtime state of the servers.
    pub(crate) fn snapshot_records(&self) -> RecordSnapshot {
        self.read_consistent(|index| {
            let contents = self.contents.read();
            let records = contents
                .records_under("")
                .filter(|(key, _)| !is_runtime_key(key.as_bytes()));
            RecordSnapshot {
                index,
                records: records
                    .map(|(key, record)| (key.clone(), record.clone()))
                    .collect(),
            }
        })
    }

    /// Returns the condition that the record at `key` stays as it is now, or stays absent.
    pub(crate) fn require_unchanged(&self, key: &str) -> RestoreCondition {
        let contents = self.contents.read();
        RestoreCondition {
            store_key: contents.generation.store_key(key),
            revision: contents.revision_of(key),
        }
    }

    /// Replaces all records with the records of `snapshot`, provided that `conditions` still hold.
    /// Only the last transaction changes what readers see, so an earlier failure leaves the records
    /// as they were.
    pub(crate) async fn restore(
        &self,
        snapshot: &RecordSnapshot,
        conditions: Vec<RestoreCondition>,
    ) -> Result<()> {
        let (_, id) = uuid::Uuid::new_v4().as_u64_pair();
        let prefix = format!("@{id:016x}/");
        let begin = |writer: &mut Writer<'_>| {
            // Take over from any earlier restore, and delete what it has written.
            if let Some(earlier_prefix) = writer.get::<String>(STAGING_KEY)? {
                writer.clear_generation(earlier_prefix);
            }
            writer.put(STAGING_KEY, &prefix)
        };
        let ((), index) = self.write_with_index(begin).await?;
        let old_generation = self.contents.read().generation.clone();
        // An index is a store revision plus the generation's offset. The new offset is large enough
        // that later indexes exceed both the present index and the snapshot's.
        let revision = index.saturating_sub(old_generation.offset);
        let generation = Generation {
            prefix,
            offset: old_generation
                .offset
                .max(snapshot.index.saturating_sub(revision)),
        };
        let mut staging = Staging {
            replica: self,
            generation,
            revision,
            batch: Transaction::default(),
            batch_bytes: 0,
        };
        for (key, record) in &snapshot.records {
            staging.add_record(key, record).await?;
        }
        staging.flush().await?;

        let old_prefixes: Vec<Bytes> = if old_generation.prefix.is_empty() {
            // The first generation has no prefix, but all of its keys start with a letter.
            (b'a'..=b'z')
                .map(|first_letter| vec![first_letter].into())
                .collect()
        } else {
            vec![old_generation.prefix.into()]
        };
        let mut switch = old_prefixes
            .into_iter()
            .fold(Transaction::default(), Transaction::delete_prefix)
            .delete(STAGING_KEY)
            .put(GENERATION_KEY, encode(&staging.generation)?, None);
        for condition in conditions {
            switch = switch.when(condition.store_key, condition.revision);
        }
        staging.commit(switch).await?;
        clock::with_timeout(
            STEP_TIMEOUT,
            // On a timeout, this text is followed by "took more than" and the limit.
            "the snapshot is in force, but loading it",
            async {
                self.wait_for_revision(staging.revision).await;
                Ok(())
            },
        )
        .await
    }

    /// Periodically deletes the partial generation of a restore whose server has died. Never
    /// returns.
    pub(crate) async fn clear_abandoned_restores(self: Arc<Self>) {
        loop {
            let index_before_sleep = self.record(STAGING_KEY).map(|record| record.modify_index);
            tokio::time::sleep(ABANDON_TIMEOUT).await;
            // The restore is abandoned only if it has not rewritten the key during the sleep.
            let clear = |writer: &mut Writer<'_>| {
                if let Some(record) = writer
                    .record(STAGING_KEY)
                    .filter(|record| Some(record.modify_index) == index_before_sleep)
                {
                    writer.clear_generation(record.json()?);
                    writer.delete(STAGING_KEY)?;
                }
                Ok(())
            };
            if index_before_sleep.is_some()
                && let Err(error) = self.write(clear).await
            {
                tracing::warn!(%error, "cannot delete the data of an abandoned restore");
            }
        }
    }
}

impl Staging<'_> {
    /// Adds a record to the batch, in chunks if the record is large.
    async fn add_record(&mut self, key: &str, record: &Record) -> Result<()> {
        let Record {
            payload,
            create_index,
            modify_index,
        } = record.clone();
        let content = if payload.len() <= CHUNK_BYTES {
            StoredPayload::Inline(payload)
        } else {
            // The key is new in this generation, so its chunk set can always have the ID 0.
            let mut chunks = 0;
            for piece in payload.chunks(CHUNK_BYTES) {
                self.add(&chunk_key(key, 0, chunks), Bytes::copy_from_slice(piece))
                    .await?;
                chunks += 1;
            }
            StoredPayload::Chunked { set: 0, chunks }
        };
        self.add(
            key.as_bytes(),
            Envelope {
                create_index,
                modify_index,
                content,
            }
            .encode(),
        )
        .await
    }

    /// Adds one put to the batch. Commits the batch first if the put would not fit.
    async fn add(&mut self, key: &[u8], value: Bytes) -> Result<()> {
        let size = key.len() + value.len();
        // One operation is reserved for the write to `STAGING_KEY`.
        if self.batch.operations.len() + 1 == Transaction::MAX_OPERATIONS
            || self.batch_bytes + size > CHUNK_BYTES
        {
            self.flush().await?;
        }
        self.batch =
            std::mem::take(&mut self.batch).put(self.generation.store_key(key), value, None);
        self.batch_bytes += size;
        Ok(())
    }

    /// Commits the batch.
    async fn flush(&mut self) -> Result<()> {
        let step = std::mem::take(&mut self.batch).put(
            STAGING_KEY,
            encode(&self.generation.prefix)?,
            None,
        );
        self.batch_bytes = 0;
        self.commit(step).await
    }

    /// Commits `step`, unless another restore has taken over.
    async fn commit(&mut self, step: Transaction) -> Result<()> {
        let commit = self
            .replica
            .store
            .commit(step.when(STAGING_KEY, self.revision));
        let outcome = clock::with_timeout(STEP_TIMEOUT, "writing to the store", commit).await?;
        ensure!(
            outcome.committed,
            Conflict,
            "the restore is aborted: another restore has begun, \
             or what it was to keep has changed"
        );
        self.revision = outcome.revision;
        Ok(())
    }
}

/// Encodes `value` as a small record. Its indexes are 0, which a reader replaces with the index of
/// the write that stored the record.
fn encode(value: &impl serde::Serialize) -> Result<Bytes> {
    Ok(Envelope {
        create_index: 0,
        modify_index: 0,
        content: StoredPayload::Inline(to_json(value)?),
    }
    .encode())
}
