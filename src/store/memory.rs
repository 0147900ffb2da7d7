//! The store that keeps everything in memory.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use tokio::{sync::Notify, time::Instant};

use super::{Commit, Entry, Operation, Outcome, Snapshot, Store, Transaction, log::Log};
use crate::base::{
    BoxFuture,
    error::{Error, Result, error},
    ready,
};

/// The default [`Store`]. Clones share their contents, so a cluster can be started again on one.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    slots: BTreeMap<Bytes, Slot>,
    leases: HashMap<u64, Lease>,
    last_lease: u64,
    log: Log,
}

struct Slot {
    value: Bytes,
    revision: u64,
    lease: Option<u64>,
}

struct Lease {
    ttl: Duration,
    renewed: Instant,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// The state, less what has expired. With that, leases need no task of their own.
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.state.lock();
        let expired: Vec<u64> =
            state.leases.iter().filter(|(_, lease)| lease.left().is_zero()).map(|(id, _)| *id).collect();
        for lease in expired {
            state.end_lease(lease);
            self.0.changed.notify_waiters();
        }
        state
    }

    fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut State) -> Result<T>,
    ) -> BoxFuture<'_, Result<T>> {
        let result = change(&mut self.state());
        self.0.changed.notify_waiters();
        ready(result)
    }
}

impl Store for MemoryStore {
    fn snapshot(&self) -> BoxFuture<'_, Result<Snapshot>> {
        let state = self.state();
        let entries =
            state.slots.iter().map(|(key, slot)| Entry::new(key.clone(), slot.value.clone(), slot.revision));
        ready(Ok(Snapshot::new(state.log.revision(), entries.collect())))
    }

    fn commit(&self, transaction: Transaction) -> BoxFuture<'_, Result<Outcome>> {
        self.write(|state| state.commit(transaction))
    }

    fn changes(&self, revision: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>> {
        Box::pin(async move {
            loop {
                let changed = self.0.changed.notified();
                let next_expiry = {
                    let state = self.state();
                    match state.log.after(revision) {
                        Some(commits) if commits.is_empty() => state.leases.values().map(Lease::left).min(),
                        answer => return Ok(answer),
                    }
                };
                match next_expiry {
                    Some(left) => _ = tokio::time::timeout(left, changed).await,
                    None => changed.await,
                }
            }
        })
    }

    fn grant_lease(&self, ttl: Duration) -> BoxFuture<'_, Result<u64>> {
        self.write(|state| {
            state.last_lease += 1;
            state.leases.insert(state.last_lease, Lease { ttl, renewed: Instant::now() });
            Ok(state.last_lease)
        })
    }

    fn renew_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.write(|state| {
            state.leases.get_mut(&lease).ok_or_else(|| lease_ended(lease))?.renewed = Instant::now();
            Ok(())
        })
    }

    fn revoke_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.write(|state| {
            state.end_lease(lease);
            Ok(())
        })
    }
}

impl State {
    fn commit(&mut self, transaction: Transaction) -> Result<Outcome> {
        transaction.check()?;
        let holds =
            |(key, revision): &(Bytes, u64)| self.slots.get(key).map_or(0, |slot| slot.revision) == *revision;
        if !transaction.conditions.iter().all(holds) {
            return Ok(Outcome::new(false, self.log.revision()));
        }
        for operation in &transaction.operations {
            if let Operation::Put { lease: Some(lease), .. } = operation {
                self.leases.get(lease).ok_or_else(|| lease_ended(*lease))?;
            }
        }
        self.apply(transaction.operations);
        Ok(Outcome::new(true, self.log.revision()))
    }

    fn apply(&mut self, operations: Vec<Operation>) {
        let revision = self.log.revision() + 1;
        let (mut written, mut deleted) = (Vec::new(), Vec::new());
        for operation in operations {
            match operation {
                Operation::Put { key, value, lease } => {
                    written.push(Entry::new(key.clone(), value.clone(), revision));
                    self.slots.insert(key, Slot { value, revision, lease });
                }
                Operation::Delete(key) => deleted.extend(self.slots.remove(&key).map(|_| key)),
                Operation::DeletePrefix(prefix) => {
                    let keys = self.slots.range(prefix.clone()..).map(|(key, _)| key.clone());
                    for key in keys.take_while(|key| key.starts_with(&prefix)).collect::<Vec<_>>() {
                        self.slots.remove(&key);
                        deleted.push(key);
                    }
                }
            }
        }
        if !written.is_empty() || !deleted.is_empty() {
            self.log.push(Commit::new(revision, written, deleted));
        }
    }

    fn end_lease(&mut self, lease: u64) {
        self.leases.remove(&lease);
        let held = self.slots.iter().filter(|(_, slot)| slot.lease == Some(lease));
        self.apply(held.map(|(key, _)| Operation::Delete(key.clone())).collect());
    }
}

impl Default for State {
    fn default() -> Self {
        // As in etcd, an empty store is at revision 1, which leaves 0 to mean "absent".
        Self { slots: BTreeMap::new(), leases: HashMap::new(), last_lease: 0, log: Log::starting_after(1) }
    }
}

impl Lease {
    fn left(&self) -> Duration {
        self.ttl.saturating_sub(self.renewed.elapsed())
    }
}

fn lease_ended(lease: u64) -> Error {
    error!(NotFound, "the lease {lease} has ended")
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}
