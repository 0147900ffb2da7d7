//! The state machine of an in-process store: its keys and leases, and the effect of each request on
//! them. It does no I/O and reads no clock.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use bytes::Bytes;

use crate::{
    parts::{
        store::{Commit, Entry, Outcome, Snapshot},
        transaction::{Condition, Operation, Transaction},
    },
    runtime::error::{Error, Result, error},
};

/// Everything that an in-process store holds.
#[derive(Clone)]
pub(crate) struct Contents {
    pub(crate) revision: u64,
    pub(crate) values: BTreeMap<Bytes, StoredValue>,
    /// The time to live of each lease, by lease ID.
    pub(crate) leases: BTreeMap<u64, Duration>,
    /// The ID of the most recently granted lease.
    pub(crate) last_lease: u64,
}

/// A key's value, with the revision that last wrote the key and the lease that the key is under.
#[derive(Clone)]
pub(crate) struct StoredValue {
    pub(crate) value: Bytes,
    pub(crate) revision: u64,
    pub(crate) lease: Option<u64>,
}

/// An operation on [`Contents`].
pub(crate) enum Request {
    /// Commits a transaction that has already passed [`Transaction::check`].
    Commit(Transaction),
    GrantLease(Duration),
    /// Ends a lease and deletes its keys.
    RevokeLease(u64),
    /// Does nothing in itself. A store revokes its expired leases before every request, and this
    /// request exists to trigger that.
    ExpireLeases,
}

/// The result of a request.
pub(crate) struct StoreReply {
    pub(crate) outcome: Outcome,
    /// The ID of the most recently granted lease. After a grant, this is the new lease.
    pub(crate) last_lease: u64,
}

/// The effect of one request.
#[derive(Default)]
pub(crate) struct StoreChange {
    /// The store's revision after the request.
    revision: u64,
    pub(crate) written: Vec<(Bytes, StoredValue)>,
    pub(crate) deleted: BTreeSet<Bytes>,
    /// The ID and time to live of the lease that was granted.
    pub(crate) granted_lease: Option<(u64, Duration)>,
    /// The lease that was revoked.
    pub(crate) revoked_lease: Option<u64>,
}

impl Contents {
    pub(crate) fn snapshot(&self) -> Snapshot {
        Snapshot::new(
            self.revision,
            self.values
                .iter()
                .map(|(key, stored)| stored.entry(key))
                .collect(),
        )
    }

    /// Executes `request`, and returns the reply for the caller and the change that was made. On
    /// failure, nothing changes.
    pub(crate) fn execute(&mut self, request: Request) -> Result<(StoreReply, StoreChange)> {
        let mut change = StoreChange::default();
        let mut committed = true;
        match request {
            Request::Commit(transaction) if self.conditions_hold(&transaction.conditions) => {
                change = self.compute_change(transaction.operations)?;
            }
            Request::Commit(_) => committed = false,
            Request::GrantLease(ttl) => change.granted_lease = Some((self.last_lease + 1, ttl)),
            Request::RevokeLease(lease) if self.leases.contains_key(&lease) => {
                let leased = self
                    .values
                    .iter()
                    .filter(|(_, stored)| stored.lease == Some(lease));
                change.deleted = leased.map(|(key, _)| key.clone()).collect();
                change.revoked_lease = Some(lease);
            }
            Request::RevokeLease(_) | Request::ExpireLeases => {}
        }
        change.revision = self.revision + u64::from(change.touches_keys());
        self.apply(&change);
        Ok((
            StoreReply {
                outcome: Outcome::new(committed, self.revision),
                last_lease: self.last_lease,
            },
            change,
        ))
    }

    /// Applies a change that [`execute`](Self::execute) has computed, either on these contents or
    /// on a copy of them.
    pub(crate) fn apply(&mut self, change: &StoreChange) {
        self.revision = change.revision;
        self.values.extend(change.written.iter().cloned());
        for key in &change.deleted {
            self.values.remove(key);
        }
        if let Some((lease, ttl)) = change.granted_lease {
            self.leases.insert(lease, ttl);
            self.last_lease = lease;
        }
        if let Some(lease) = change.revoked_lease {
            self.leases.remove(&lease);
        }
    }

    fn conditions_hold(&self, conditions: &[Condition]) -> bool {
        conditions
            .iter()
            .all(|Condition::WrittenAt { key, revision }| {
                self.values.get(key).map_or(0, |stored| stored.revision) == *revision
            })
    }

    /// Computes the effect of `operations` without applying it. No put overlaps another operation,
    /// so each operation can be evaluated against the current contents.
    fn compute_change(&self, operations: Vec<Operation>) -> Result<StoreChange> {
        let mut change = StoreChange::default();
        for operation in operations {
            match operation {
                Operation::Put {
                    lease: Some(lease), ..
                } if !self.leases.contains_key(&lease) => {
                    return Err(lease_ended(lease));
                }
                Operation::Put { key, value, lease } => {
                    change.written.push((
                        key,
                        StoredValue {
                            value,
                            revision: self.revision + 1,
                            lease,
                        },
                    ));
                }
                Operation::Delete { key } => change
                    .deleted
                    .extend(self.values.contains_key(&key).then_some(key)),
                Operation::DeletePrefix { prefix } => {
                    let keys = self.values.range(prefix.clone()..).map(|(key, _)| key);
                    change
                        .deleted
                        .extend(keys.take_while(|key| key.starts_with(&prefix)).cloned());
                }
            }
        }
        Ok(change)
    }
}

impl Default for Contents {
    fn default() -> Self {
        // As in etcd, an empty store is at revision 1, which leaves 0 to mean "absent".
        Self {
            revision: 1,
            values: BTreeMap::new(),
            leases: BTreeMap::new(),
            last_lease: 0,
        }
    }
}

impl StoredValue {
    fn entry(&self, key: &Bytes) -> Entry {
        Entry::new(key.clone(), self.value.clone(), self.revision)
    }
}

impl Request {
    /// Checks `transaction` against the limits that all stores share, and wraps it in a request.
    pub(crate) fn commit(transaction: Transaction) -> Result<Self> {
        transaction.check()?;
        Ok(Self::Commit(transaction))
    }
}

impl StoreChange {
    pub(super) fn touches_keys(&self) -> bool {
        !self.written.is_empty() || !self.deleted.is_empty()
    }

    /// Converts this change into an entry of the change feed. Returns `None` if no key changed.
    pub(super) fn into_commit(self) -> Option<Commit> {
        let written = self
            .written
            .iter()
            .map(|(key, stored)| stored.entry(key))
            .collect();
        self.touches_keys()
            .then(|| Commit::new(self.revision, written, self.deleted.into_iter().collect()))
    }
}

/// Returns the error for a lease that has expired or has been revoked.
pub(crate) fn lease_ended(lease: u64) -> Error {
    error!(NotFound, "the lease {lease} has ended")
}
