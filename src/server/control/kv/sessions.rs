//! Creates, renews and ends sessions, and releases or deletes the keys that they have locked.
//!
//! A session ends when it is destroyed, when its TTL expires, or when its node or one of its checks
//! fails.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::{
    Kv,
    liveness::Suspect,
    table::{KvRecord, KvScope, RENEWAL_PREFIX},
};
use crate::{
    cluster::store::{record::Record, writer::Writer},
    model::{Health, Partition, Period, is_default},
    runtime::{
        backoff::Backoff,
        error::{Quoted, Result, ensure, error},
        log,
    },
    server::node::protocol::LIVENESS_CHECK,
};

/// A session, as it is stored and as the HTTP API returns it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Session {
    #[serde(rename = "ID")]
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) node: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) partition: Partition,
    /// The IDs of the checks that end the session if they become critical or are removed.
    pub(crate) node_checks: Vec<String>,
    /// Always `null`, because service checks are listed in `node_checks` too.
    pub(crate) service_checks: (),
    /// How long the session's keys cannot be locked after the session ends, in nanoseconds.
    pub(crate) lock_delay: u64,
    pub(crate) behavior: Behavior,
    /// The TTL, exactly as the client wrote it.
    #[serde(rename = "TTL")]
    pub(crate) ttl: String,
    /// Whether the session has ended and is only kept until all of its keys are unlocked.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) ended: bool,
    pub(crate) create_index: u64,
    pub(crate) modify_index: u64,
}

/// What happens to the keys that a session has locked when the session ends.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Behavior {
    #[default]
    Release,
    Delete,
}

impl Session {
    /// Decodes a stored session. Its modify index is reported as equal to its create index.
    pub(super) fn decode(record: &Record) -> Result<Self> {
        Ok(Self {
            create_index: record.create_index,
            modify_index: record.create_index,
            ..record.json()?
        })
    }

    /// Returns how long the session lasts without a renewal, which is twice its TTL, as Consul's
    /// clients expect. Returns `None` if the session has no TTL.
    pub(super) fn expiry_timeout(&self) -> Option<Duration> {
        self.ttl
            .parse::<Period>()
            .ok()
            .map(|ttl| 2 * ttl.0)
            .filter(|timeout| !timeout.is_zero())
    }
}

impl Kv {
    /// Stores a new session and returns its ID.
    pub(crate) async fn create_session(&self, scope: &KvScope, session: Session) -> Result<String> {
        let session = Session {
            id: uuid::Uuid::new_v4().to_string(),
            partition: scope.partition.clone(),
            ..session
        };
        self.check_node_health(&session)?;
        self.catalog
            .replica
            .write(|writer| writer.put(&scope.session_key(&session.id), &session))
            .await?;
        Ok(session.id)
    }

    /// Restarts the TTL of a session. Returns `None` if the session has ended or does not exist.
    ///
    /// A renewal is a write to the store, so that the leader cannot end a session that another
    /// server has just renewed.
    pub(crate) async fn renew_session(&self, scope: &KvScope, id: &str) -> Result<Option<Session>> {
        let renew = |writer: &mut Writer<'_>| {
            let session = writer
                .record(&scope.session_key(id))
                .map(Session::decode)
                .transpose()?;
            let session = session.filter(|session| !session.ended);
            if session
                .as_ref()
                .is_some_and(|session| session.expiry_timeout().is_some())
            {
                // The renewal record is empty, because only the fact that it was written matters.
                // The create index of 0 makes the record count as created by this write.
                writer.force_put(&format!("{RENEWAL_PREFIX}{id}"), Default::default(), 0);
            }
            Ok(session)
        };
        self.catalog.replica.write(renew).await
    }

    /// Ends the session `id`, and releases or deletes its keys. Succeeds if there is no such
    /// session.
    pub(crate) async fn destroy_session(&self, scope: &KvScope, id: &str) -> Result<()> {
        self.end_session(&scope.session_key(id), |_, _| Ok(true))
            .await
    }

    /// Ends the sessions whose node or checks have failed, and finishes ending any session that is
    /// already marked as ended.
    pub(crate) async fn end_failed_sessions(&self) -> Result<()> {
        let liveness = &self.table.liveness;
        let examine = async |suspect: Suspect| {
            if suspect.session.ended || self.check_node_health(&suspect.session).is_err() {
                self.end_session(&suspect.key, |_, _| Ok(true)).await?;
            }
            liveness.clear(&suspect);
            Ok(())
        };
        let endings: Vec<_> = liveness.suspects().into_iter().map(examine).collect();
        join_all(endings).await.into_iter().collect()
    }

    /// Ends sessions as they fail or expire. Runs on the leader, and never returns.
    ///
    /// Every session gets its full TTL again when this server becomes the leader. The same happens
    /// after a period in which the store refused writes, because no client could renew then.
    pub(super) async fn expire_sessions(self: Arc<Self>) {
        let liveness = &self.table.liveness;
        let mut write_failure = self.catalog.replica.write_failure();
        let mut changes = self
            .table
            .watch_sessions()
            .combine(&self.catalog.table.watch_change_count(), |a, b| (*a, *b))
            .combine(&write_failure, |counts, failure| {
                (*counts, failure.is_some())
            });
        liveness.restart();
        let mut backoff = Backoff::NEARBY;
        loop {
            if write_failure.get().is_some() {
                write_failure.wait_for(Option::is_none).await;
                liveness.restart();
            }
            let failed_outcome = self.end_failed_sessions().await;
            let expired_outcome = self.end_expired_sessions().await;
            match failed_outcome.and(expired_outcome) {
                Ok(()) => {
                    backoff.reset();
                    let next_deadline = liveness.next_deadline();
                    liveness
                        .clock
                        .wait_until(next_deadline, changes.changed())
                        .await;
                }
                Err(error) => {
                    log::limited!(warn, %error, "cannot end a session");
                    tokio::select! {
                        () = backoff.wait() => {}
                        _ = changes.changed() => {}
                    }
                }
            }
        }
    }

    /// Ends the sessions whose TTL has expired.
    async fn end_expired_sessions(&self) -> Result<()> {
        let liveness = &self.table.liveness;
        let end = async |key: Arc<str>| {
            let should_end = |writer: &mut Writer<'_>, session: &Session| {
                self.election.fence(writer)?;
                // Reading the renewal record makes this write conflict with a concurrent renewal.
                writer.record(&format!("{RENEWAL_PREFIX}{}", session.id));
                Ok(liveness.has_expired(&key))
            };
            self.end_session(&key, should_end).await
        };
        let endings: Vec<_> = liveness.expired().into_iter().map(end).collect();
        join_all(endings).await.into_iter().collect()
    }

    /// Fails if the session's node is missing, or if one of its checks is missing or critical. A
    /// live server counts as passing `LIVENESS_CHECK`, which shows whether a node is alive, even if
    /// the catalog has no such check for that server.
    fn check_node_health(&self, session: &Session) -> Result<()> {
        let is_server = self.members.is_live_server(&session.node);
        let mut check_ids = session
            .node_checks
            .iter()
            .filter(|id| !is_server || *id != LIVENESS_CHECK)
            .peekable();
        if is_server && check_ids.peek().is_none() {
            return Ok(());
        }
        let node = self.catalog.node(&session.partition, &session.node);
        ensure!(
            node.get().is_some(),
            Invalid.at("Node"),
            "there is no node {}",
            Quoted(&session.node)
        );
        check_ids.try_for_each(|id| {
            let (check, _) = node.check(id).ok_or_else(|| {
                error!(Invalid, "the node has no check {}", Quoted(id)).at("Checks")
            })?;
            ensure!(
                check.status != Health::Critical,
                Invalid.at("Checks"),
                "{} is critical",
                Quoted(id)
            );
            Ok(())
        })
    }

    /// Ends the session whose record key is `key` if `should_end` returns `true`, and releases or
    /// deletes the keys that the session has locked.
    ///
    /// A session can hold more keys than one write can change. It is therefore first marked as
    /// ended, which stops it from locking more keys, and is deleted only once it holds none.
    async fn end_session(
        &self,
        key: &str,
        should_end: impl Fn(&mut Writer<'_>, &Session) -> Result<bool> + Sync,
    ) -> Result<()> {
        // Each step is one write, and returns whether another step is needed.
        let step = |writer: &mut Writer<'_>| {
            let Some(session) = writer.get::<Session>(key)? else {
                return Ok(false);
            };
            if !session.ended && !should_end(writer, &session)? {
                return Ok(false);
            }
            let locked_keys = self
                .table
                .keys_locked_by(&session.id, Writer::MAX_RECORDS - 1);
            if session.ended && locked_keys.is_empty() {
                writer.delete(&format!("{RENEWAL_PREFIX}{}", session.id))?;
                return writer.delete(key).map(|()| false);
            }
            for key in locked_keys {
                let Some(entry) = writer.record(&key).map(KvRecord::decode).transpose()? else {
                    continue;
                };
                match session.behavior {
                    Behavior::Release => {
                        let released = KvRecord {
                            session: String::new(),
                            ..entry
                        };
                        writer.set(&key, Some(released.encode()))?;
                    }
                    Behavior::Delete => writer.delete(&key)?,
                }
            }
            writer.put(
                key,
                &Session {
                    ended: true,
                    ..session
                },
            )?;
            // Make a concurrent transaction on a whole key tree retry, if another server is running
            // one. `false` means that this write does not itself need the set of keys to be stable.
            self.guard_against_other_servers(writer, false);
            Ok(true)
        };
        let _tree_guard = self.tree_lock.read().await;
        while self.catalog.replica.write(step).await? {}
        Ok(())
    }
}
