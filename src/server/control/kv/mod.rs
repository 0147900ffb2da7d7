//! The key-value store: transactions on keys, and the sessions that lock them.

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
    transaction::{KvTransaction, PENDING},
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
/// Each may make the write depend on a key and a session, and a store takes 128 conditions.
const MAX_OPERATIONS: usize = 64;
const MAX_RESULT_BYTES: usize = 64 << 20;

pub(crate) struct Kv {
    pub(crate) table: Arc<KvTable>,
    catalog: Arc<StoredCatalog>,
    servers: Arc<Election>,
    members: Arc<Members>,
    /// Held alone by a transaction that depends on which keys exist, which a store cannot guard. Other
    /// servers' writes make such a one start again.
    trees: RwLock<()>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Verb {
    Set,
    Cas,
    Lock,
    Unlock,
    Get,
    GetTree,
    CheckIndex,
    CheckSession,
    CheckNotExists,
    Delete,
    DeleteTree,
    DeleteCas,
}

pub(super) struct KvOperation {
    pub(crate) verb: Verb,
    pub(crate) key: String,
    pub(crate) value: Bytes,
    pub(crate) flags: u64,
    pub(crate) index: u64,
    pub(crate) session: String,
}

/// The entries that the operations give, or else each operation that failed, by its position. An error
/// is `Conflict` for a condition that does not hold and `NotFound` for a session that is not there.
pub(super) type TxnOutcome = Result<Vec<(String, KvRecord)>, Vec<(usize, Error)>>;

impl Kv {
    pub(crate) fn start(
        cluster: &ClusterInner,
        members: &Arc<Members>,
        clock: &RunningClock,
        lifecycle: &Lifecycle,
    ) -> Result<Arc<Self>> {
        let kv = Arc::new(Self {
            table: KvTable::new(clock),
            catalog: cluster.stored.catalog.clone(),
            servers: cluster.servers.clone(),
            members: members.clone(),
            trees: RwLock::new(()),
        });
        kv.catalog.replica.attach(kv.table.clone())?;
        let tended = kv.clone();
        kv.servers
            .lead(lifecycle, move |_| tended.clone().tend_sessions());
        Ok(kv)
    }

    /// Carries out all of `operations` at one index, or none. One that `allow` refuses is not looked at,
    /// and the results leave out the keys that are not `visible`.
    pub(super) async fn transact(
        &self,
        space: &KvScope,
        operations: &[KvOperation],
        allow: impl Fn(&KvOperation) -> Result<()>,
        visible: impl Fn(&str) -> bool,
    ) -> Result<TxnOutcome> {
        let count = operations.len();
        ensure!(
            count <= MAX_OPERATIONS,
            TooLarge,
            "{count} operations are over the limit of {MAX_OPERATIONS}"
        );
        operations
            .iter()
            .try_for_each(|operation| check_key(&operation.key, operation.verb.is_on_tree()))?;
        let allowed = operations
            .iter()
            .filter(|operation| allow(operation).is_ok())
            .map(|operation| operation.verb);
        let verbs = Vec::from_iter(allowed);
        let writes = verbs.iter().any(|verb| {
            !matches!(
                verb,
                Verb::Get
                    | Verb::GetTree
                    | Verb::CheckIndex
                    | Verb::CheckSession
                    | Verb::CheckNotExists
            )
        });
        let is_on_trees = writes && verbs.iter().any(|verb| verb.is_on_tree());
        let _turn = match is_on_trees {
            true => (Some(self.trees.write().await), None),
            false => (None, Some(self.trees.read().await)),
        };
        let plan = |writer: &mut Writer<'_>| {
            let (mut draft, mut results, mut failures) =
                (KvTransaction::new(writer), Vec::new(), Vec::new());
            for (position, operation) in operations.iter().enumerate() {
                match allow(operation).and_then(|()| self.carry_out(&mut draft, space, operation)) {
                    Ok(entries) => {
                        results.extend(entries.into_iter().filter(|(key, _)| visible(key)))
                    }
                    Err(error) => failures.push((position, error)),
                }
                let size: usize = results
                    .iter()
                    .map(|(key, entry)| 128 + key.len() + entry.value.len())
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
            draft.finish()?;
            // A lone deletion of a tree is one operation of the store's, and depends on nothing.
            self.order(writer, is_on_trees && verbs.len() > 1);
            Ok(Ok(results))
        };
        let (mut outcome, revision): (TxnOutcome, _) =
            self.catalog.replica.write_numbered(plan).await?;
        let entries = outcome.iter_mut().flatten().map(|(_, entry)| entry);
        let indexes = entries.flat_map(|entry| [&mut entry.create_index, &mut entry.modify_index]);
        indexes
            .filter(|index| **index == PENDING)
            .for_each(|index| *index = revision);
        Ok(outcome)
    }

    /// Orders a write against other servers' transactions on trees.
    fn order(&self, writer: &mut Writer<'_>, is_on_trees: bool) {
        match self.servers.are_several() {
            true if is_on_trees => writer.exclusive("kv"),
            true => writer.disturb("kv"),
            false => {}
        }
    }

    fn carry_out(
        &self,
        draft: &mut KvTransaction<'_, '_>,
        space: &KvScope,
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
        let (key, shown) = (space.entry_key(name), Quoted(name));
        let old = if verb.is_on_tree() {
            None
        } else {
            draft.get(&key)?
        };
        let holder = old
            .as_ref()
            .map(|old| old.session.clone())
            .unwrap_or_default();
        let lock_index = old.as_ref().map_or(0, |old| old.lock_index);
        let is_at_index =
            *index != PENDING && old.as_ref().map_or(0, |old| old.modify_index) == *index;
        let existing = || {
            old.clone()
                .ok_or_else(|| error!(Conflict, "key {shown} doesn't exist"))
        };
        let new = |session, lock_index| KvRecord {
            value: value.clone(),
            flags: *flags,
            session,
            lock_index,
            ..KvRecord::default()
        };
        let entry = match verb {
            Verb::Set | Verb::Cas => {
                ensure!(
                    *verb == Verb::Set || is_at_index,
                    Conflict,
                    "failed to set key {shown}, index is stale"
                );
                // As in Consul, a write that is not about the lock starts its count again.
                draft.put(&key, new(holder, 0))?
            }
            Verb::Lock => {
                ensure!(
                    !self.table.is_delayed(&key),
                    Conflict,
                    "failed to lock key {shown} due to lock delay"
                );
                let alive = draft
                    .writer
                    .get::<Session>(&space.session_key(session))?
                    .is_some_and(|it| !it.ended);
                ensure!(alive, NotFound, "invalid session {}", Quoted(session));
                ensure!(
                    holder.is_empty() || holder == *session,
                    Conflict,
                    "failed to lock key {shown}, lock is already held"
                );
                draft.put(
                    &key,
                    new(session.clone(), lock_index + u64::from(holder.is_empty())),
                )?
            }
            Verb::Unlock => {
                let holds = !holder.is_empty() && holder == *session;
                ensure!(
                    holds,
                    Conflict,
                    "failed to unlock key {shown}, lock isn't held, or is held by another session"
                );
                draft.put(&key, new(String::new(), lock_index))?
            }
            Verb::Get => return Ok(vec![(name.clone(), existing()?)]),
            Verb::GetTree => {
                return Ok(draft
                    .tree(&key)?
                    .into_iter()
                    .map(|(key, it)| (user_key(&key).into(), it))
                    .collect());
            }
            Verb::CheckIndex => {
                let entry = existing()?;
                ensure!(is_at_index, Conflict, "failed index check for key {shown}");
                entry
            }
            Verb::CheckSession => {
                let entry = existing()?;
                ensure!(
                    holder == *session,
                    Conflict,
                    "failed session check for key {shown}"
                );
                entry
            }
            Verb::CheckNotExists => {
                ensure!(old.is_none(), Conflict, "key {shown} exists");
                return Ok(Vec::new());
            }
            Verb::Delete | Verb::DeleteCas => {
                let may = *verb == Verb::Delete || old.is_none() || is_at_index;
                ensure!(
                    may,
                    Conflict,
                    "failed to delete key {shown}, index is stale"
                );
                draft.delete(&key);
                return Ok(Vec::new());
            }
            Verb::DeleteTree => {
                draft.clear(&key);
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
    fn is_on_tree(self) -> bool {
        matches!(self, Self::GetTree | Self::DeleteTree)
    }
}

pub(super) fn check_key(key: &str, is_prefix: bool) -> Result<()> {
    ensure!(is_prefix || !key.is_empty(), Invalid, "the key is missing");
    ensure!(
        key.len() <= MAX_KEY_BYTES,
        TooLarge,
        "the key is over {MAX_KEY_BYTES} bytes"
    );
    Ok(())
}
