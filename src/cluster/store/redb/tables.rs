//! The schema of the redb database, and the functions that read and write [`Contents`] in it.

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use redb::{Database, Error, ReadableDatabase, ReadableTable, TableDefinition};

use crate::cluster::store::local::contents::{Contents, StoreChange, StoredValue};

/// A key's revision, lease and value.
type Row<'a> = (u64, Option<u64>, &'a [u8]);

const KEYS: TableDefinition<&[u8], Row> = TableDefinition::new("keys");
/// Maps a lease's ID to its time to live in milliseconds.
const LEASES: TableDefinition<u64, u64> = TableDefinition::new("leases");
/// Maps a counter's name to its value. The three constants below are the names.
const COUNTERS: TableDefinition<&str, u64> = TableDefinition::new("counters");

const COMMITS: &str = "commits";
const LAST_LEASE: &str = "last_lease";
const REVISION: &str = "revision";

/// The rows that have to be written or removed.
#[derive(Default)]
pub(super) struct DirtyRows {
    keys: BTreeSet<Bytes>,
    leases: BTreeSet<u64>,
}

impl DirtyRows {
    pub(super) fn from_changes(changes: &[StoreChange]) -> Self {
        let mut dirty = Self::default();
        for change in changes {
            dirty.keys.extend(
                change
                    .written
                    .iter()
                    .map(|(key, _)| key)
                    .chain(&change.deleted)
                    .cloned(),
            );
            dirty.leases.extend(
                change
                    .granted_lease
                    .map(|(lease, _)| lease)
                    .into_iter()
                    .chain(change.revoked_lease),
            );
        }
        dirty
    }

    pub(super) fn merge(&mut self, mut other: Self) {
        self.keys.append(&mut other.keys);
        self.leases.append(&mut other.leases);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.leases.is_empty()
    }
}

/// Reads the whole database. Returns the contents and the number of the last commit.
pub(super) fn read(database: &Database) -> Result<(Contents, u64), Error> {
    let mut contents = Contents {
        revision: counter(database, REVISION)?,
        last_lease: counter(database, LAST_LEASE)?,
        ..Contents::default()
    };
    let transaction = database.begin_read()?;
    for row in transaction.open_table(KEYS)?.iter()? {
        let (key, row) = row?;
        let (revision, lease, value) = row.value();
        let stored = StoredValue {
            value: Bytes::copy_from_slice(value),
            revision,
            lease,
        };
        contents
            .values
            .insert(Bytes::copy_from_slice(key.value()), stored);
    }
    for row in transaction.open_table(LEASES)?.iter()? {
        let (lease, ttl) = row?;
        contents
            .leases
            .insert(lease.value(), Duration::from_millis(ttl.value()));
    }
    Ok((contents, commit_count(database)?))
}

/// Returns the number of the last commit. Commits are counted apart from the store's revisions,
/// because one commit of the database can hold several writes.
pub(super) fn commit_count(database: &Database) -> Result<u64, Error> {
    counter(database, COMMITS)
}

/// Durably makes the `dirty` rows match `contents`, as commit number `commit`.
pub(super) fn write(
    database: &Database,
    contents: &Contents,
    dirty: &DirtyRows,
    commit: u64,
) -> Result<(), Error> {
    let mut transaction = database.begin_write()?;
    // Without two-phase commit, redb would mistake damage to the newest commit for a crash, and
    // would silently go back to the commit before it.
    transaction.set_two_phase_commit(true);
    {
        let mut keys = transaction.open_table(KEYS)?;
        for key in &dirty.keys {
            match contents.values.get(key) {
                Some(stored) => {
                    keys.insert(&key[..], (stored.revision, stored.lease, &stored.value[..]))?
                }
                None => keys.remove(&key[..])?,
            };
        }
        let mut leases = transaction.open_table(LEASES)?;
        for lease in &dirty.leases {
            match contents.leases.get(lease) {
                Some(ttl) => {
                    leases.insert(lease, u64::try_from(ttl.as_millis()).unwrap_or(u64::MAX))?
                }
                None => leases.remove(lease)?,
            };
        }
        let mut counters = transaction.open_table(COUNTERS)?;
        counters.insert(COMMITS, commit)?;
        counters.insert(LAST_LEASE, contents.last_lease)?;
        counters.insert(REVISION, contents.revision)?;
    }
    Ok(transaction.commit()?)
}

fn counter(database: &Database, name: &str) -> Result<u64, Error> {
    let counters = database.begin_read()?.open_table(COUNTERS)?;
    let value = counters.get(name)?.map(|value| value.value());
    value.ok_or_else(|| Error::Corrupted(format!("the counter {name:?} is missing")))
}
