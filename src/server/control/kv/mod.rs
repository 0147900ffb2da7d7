//! The key-value store, with Consul's transactions, sessions and locks.
//!
//! Every write to a key is a transaction, which [`Kv::transact`] runs. `transaction` buffers the
//! changes of one transaction, `table` indexes the keys and sessions in memory, and `sessions`
//! creates and ends the sessions that hold locks. A *tree* is the set of keys under one prefix.

mod liveness;
pub(crate) mod sessions;
pub(crate) mod table;
mod transaction;

use std::sync::Arc;

use bytes::Bytes;
use serde::Deserialize;
use tokio::sync::RwLock;

use self::{
    sessions::Session,
    table::{KvRecord, KvScope, KvTable, user_key},
    transaction::{KvTransaction, PENDING_INDEX},
};
use super::members::Members;
use crate::{
    cluster::{
        ClusterInner, catalog::stored::StoredCatalog, election::Election, store::writer::Writer,
    },
    runtime::{
        error::{Error, Quoted, Result, ensure, error},
        lifecycle::Lifecycle,
    },
    server::node::running_clock::RunningClock,
};

const MAX_KEY_BYTES: usize = 2048;
/// The most operations in one transaction. Each operation can add two compare-and-swap conditions
/// to the write, for a key and for a session, and a store accepts 128 conditions.
const MAX_OPERATIONS: usize = 64;
const MAX_RESULT_BYTES: usize = 64 << 20;
/// What each entry in a result counts towards [`MAX_RESULT_BYTES`], besides its key and value.
const ENTRY_OVERHEAD_BYTES: usize = 128;

/// The key-value store of a server.
pub(crate) struct Kv {
    pub(crate) table: Arc<KvTable>,
    catalog: Arc<StoredCatalog>,
    election: Arc<Election>,
    members: Arc<Members>,
    /// Keeps the set of keys stable for a transaction that both writes and operates on a tree. Such
    /// a transaction depends on which keys exist, and a store's compare-and-swap conditions cannot
    /// express that. It therefore holds this lock exclusively, and all other transactions share the
    /// lock. [`Self::guard_against_other_servers`] does the same job between servers.
    tree_lock: RwLock<()>,
}

/// The kind of an operation, named as in Consul's `/v1/txn`.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Verb {
    Set,
    Cas,
    Lock,
    Unlock,
    Get,
    GetOrEmpty,
    GetTree,
    CheckIndex,
    CheckSession,
    CheckNotExists,
    Delete,
    DeleteTree,
    DeleteCas,
}

/// One operation of a transaction. Each verb ignores the fields that it does not need.
pub(super) struct KvOperation {
    pub(crate) verb: Verb,
    pub(crate) key: String,
    pub(crate) value: Bytes,
    pub(crate) flags: u64,
    /// The modify index that `Cas`, `DeleteCas` and `CheckIndex` expect. For `Cas`, 0 means that
    /// the key must not exist.
    pub(crate) index: u64,
    /// The ID of the session, for `Lock`, `Unlock` and `CheckSession`.
    pub(crate) session: String,
}

/// The entries that a transaction returns, or else the position and error of each failed operation.
/// The error is `Conflict` for a condition that does not hold, and `NotFound` for a missing
/// session.
pub(super) type TxnOutcome = Result<Vec<(String, KvRecord)>, Vec<(usize, Error)>>;

impl Kv {
    /// Loads the keys and sessions, and starts the task that ends sessions while this server is the
    /// leader.
    pub(crate) fn start(
        cluster: &ClusterInner,
        members: &Arc<Members>,
        clock: &RunningClock,
        lifecycle: &Lifecycle,
    ) -> Result<Arc<Self>> {
        let kv = Arc::new(Self {
            table: KvTable::new(clock),
            catalog: cluster.stored.catalog.clone(),
            election: cluster.election.clone(),
            members: members.clone(),
            tree_lock: RwLock::new(()),
        });
        kv.catalog.replica.attach(kv.table.liveness.clone())?;
        kv.catalog.replica.attach(kv.table.clone())?;
        let leader_kv = kv.clone();
        kv.election
            .spawn_while_leader(lifecycle, move |_| leader_kv.clone().expire_sessions());
        Ok(kv)
    }

    /// Applies all of `operations` at one index, or none of them.
    ///
    /// An operation that `authorize` refuses fails without being evaluated. The results omit the
    /// keys for which `is_visible` returns `false`.
    pub(super) async fn transact(
        &self,
        scope: &KvScope,
        operations: &[KvOperation],
        authorize: impl Fn(&KvOperation) -> Result<()> + Sync,
        is_visible: impl Fn(&str) -> bool + Sync,
    ) -> Result<TxnOutcome> {
        let count = operations.len();
        ensure!(
            count <= MAX_OPERATIONS,
            TooLarge,
            "{count} operations are over the limit of {MAX_OPERATIONS}"
        );
        operations.iter().try_for_each(|operation| {
            validate_key(&operation.key, operation.verb.is_tree_operation())
        })?;
        let authorized_verbs = operations
            .iter()
            .filter(|operation| authorize(operation).is_ok())
            .map(|operation| operation.verb);
        let verbs: Vec<_> = authorized_verbs.collect();
        let has_write = verbs.iter().any(|verb| {
            !matches!(
                verb,
                Verb::Get
                    | Verb::GetOrEmpty
                    | Verb::GetTree
                    | Verb::CheckIndex
                    | Verb::CheckSession
                    | Verb::CheckNotExists
            )
        });
        let needs_exclusive_access = has_write && verbs.iter().any(|verb| verb.is_tree_operation());
        let _tree_guard = if needs_exclusive_access {
            (Some(self.tree_lock.write().await), None)
        } else {
            (None, Some(self.tree_lock.read().await))
        };
        let plan = |writer: &mut Writer<'_>| {
            let mut transaction = KvTransaction::new(writer);
            let mut results = Vec::new();
            let mut failures = Vec::new();
            for (position, operation) in operations.iter().enumerate() {
                match authorize(operation)
                    .and_then(|()| self.apply_operation(&mut transaction, scope, operation))
                {
                    Ok(entries) => {
                        results.extend(entries.into_iter().filter(|(key, _)| is_visible(key)))
                    }
                    Err(error) => failures.push((position, error)),
                }
                let size: usize = results
                    .iter()
                    .map(|(key, entry)| ENTRY_OVERHEAD_BYTES + key.len() + entry.value.len())
                    .sum();
                ensure!(
                    size <= MAX_RESULT_BYTES,
                    TooLarge,
                    "the results are over {} MiB",
                    MAX_RESULT_BYTES >> 20
                );
            }
            if !failures.is_empty() {
                return Ok(Err(failures));
            }
            transaction.finish()?;
            // An exclusive transaction with only one verb is a lone `DeleteTree`. That is a single
            // store operation, whatever keys exist, so it need not exclude other servers' writes.
            self.guard_against_other_servers(writer, needs_exclusive_access && verbs.len() > 1);
            Ok(Ok(results))
        };
        let (mut outcome, revision): (TxnOutcome, _) =
            self.catalog.replica.write_with_index(plan).await?;
        // The index of the write is known only now that it has been committed.
        let entries = outcome.iter_mut().flatten().map(|(_, entry)| entry);
        let indexes = entries.flat_map(|entry| [&mut entry.create_index, &mut entry.modify_index]);
        for index in indexes.filter(|index| **index == PENDING_INDEX) {
            *index = revision;
        }
        Ok(outcome)
    }

    /// Makes a write that `needs_exclusive_access` retry if another server writes any key at the
    /// same time. Every write to a key must call this after making its changes, because an
    /// exclusive write detects only the writes that have called this method.
    fn guard_against_other_servers(&self, writer: &mut Writer<'_>, needs_exclusive_access: bool) {
        if !self.election.is_store_shared() {
            return;
        }
        if needs_exclusive_access {
            writer.exclusive("kv");
        } else {
            writer.invalidate_guard("kv");
        }
    }

    /// Applies one operation to `transaction`, and returns the entries that the operation adds to
    /// the results. As in Consul, only the entries of the verbs that get keys include their values.
    fn apply_operation(
        &self,
        transaction: &mut KvTransaction<'_, '_>,
        scope: &KvScope,
        operation: &KvOperation,
    ) -> Result<Vec<(String, KvRecord)>> {
        let KvOperation {
            verb,
            key: name,
            value,
            flags,
            index,
            session,
        } = operation;
        let key = scope.entry_key(name);
        let quoted_key = Quoted(name);
        let old = if verb.is_tree_operation() {
            None
        } else {
            transaction.get(&key)?
        };
        let holder = old
            .as_ref()
            .map(|old| old.session.clone())
            .unwrap_or_default();
        let lock_index = old.as_ref().map_or(0, |old| old.lock_index);
        let index_matches =
            *index != PENDING_INDEX && old.as_ref().map_or(0, |old| old.modify_index) == *index;
        let existing = || {
            old.clone()
                .ok_or_else(|| error!(Conflict, "key {quoted_key} doesn't exist"))
        };
        let new_entry = |session, lock_index| KvRecord {
            value: value.clone(),
            flags: *flags,
            session,
            lock_index,
            ..KvRecord::default()
        };
        let entry = match verb {
            Verb::Set | Verb::Cas => {
                ensure!(
                    *verb == Verb::Set || index_matches,
                    Conflict,
                    "failed to set key {quoted_key}, index is stale"
                );
                // As in Consul, a plain write keeps the lock's holder but resets the lock index.
                transaction.put(&key, new_entry(holder, 0))?
            }
            Verb::Lock => {
                ensure!(
                    !self.table.is_in_lock_delay(&key),
                    Conflict,
                    "failed to lock key {quoted_key} due to lock delay"
                );
                ensure!(!session.is_empty(), NotFound, "missing session");
                let is_session_live = transaction
                    .writer
                    .get::<Session>(&scope.session_key(session))?
                    .is_some_and(|session| !session.ended);
                ensure!(
                    is_session_live,
                    NotFound,
                    "invalid session {}",
                    Quoted(session)
                );
                ensure!(
                    holder.is_empty() || holder == *session,
                    Conflict,
                    "failed to lock key {quoted_key}, lock is already held"
                );
                transaction.put(
                    &key,
                    new_entry(session.clone(), lock_index + u64::from(holder.is_empty())),
                )?
            }
            Verb::Unlock => {
                let holds_lock = !holder.is_empty() && holder == *session;
                ensure!(
                    holds_lock,
                    Conflict,
                    "failed to unlock key {quoted_key}, lock isn't held, or is held by \
                     another session"
                );
                transaction.put(&key, new_entry(String::new(), lock_index))?
            }
            Verb::Get => return Ok(vec![(name.clone(), existing()?)]),
            Verb::GetOrEmpty => return Ok(vec![(name.clone(), old.unwrap_or_default())]),
            Verb::GetTree => {
                return Ok(transaction
                    .tree(&key)?
                    .into_iter()
                    .map(|(key, entry)| (user_key(&key).into(), entry))
                    .collect());
            }
            Verb::CheckIndex => {
                let entry = existing()?;
                ensure!(
                    index_matches,
                    Conflict,
                    "failed index check for key {quoted_key}"
                );
                entry
            }
            Verb::CheckSession => {
                let entry = existing()?;
                ensure!(
                    holder == *session,
                    Conflict,
                    "failed session check for key {quoted_key}"
                );
                entry
            }
            Verb::CheckNotExists => {
                ensure!(old.is_none(), Conflict, "key {quoted_key} exists");
                return Ok(Vec::new());
            }
            Verb::Delete | Verb::DeleteCas => {
                let may_delete = *verb == Verb::Delete || old.is_none() || index_matches;
                ensure!(
                    may_delete,
                    Conflict,
                    "failed to delete key {quoted_key}, index is stale"
                );
                transaction.delete(&key);
                return Ok(Vec::new());
            }
            Verb::DeleteTree => {
                transaction.clear(&key);
                return Ok(Vec::new());
            }
        };
        Ok(vec![(
            name.clone(),
            KvRecord {
                value: Bytes::new(),
                ..entry
            },
        )])
    }
}

impl Verb {
    fn is_tree_operation(self) -> bool {
        matches!(self, Self::GetTree | Self::DeleteTree)
    }
}

/// Checks the length of a key. Only a prefix may be empty.
pub(super) fn validate_key(key: &str, is_prefix: bool) -> Result<()> {
    ensure!(is_prefix || !key.is_empty(), Invalid, "the key is missing");
    ensure!(
        key.len() <= MAX_KEY_BYTES,
        TooLarge,
        "the key is over {MAX_KEY_BYTES} bytes"
    );
    Ok(())
}
