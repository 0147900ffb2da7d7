//! Sessions: how they begin, what ends them, and what then becomes of their keys.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    Kv, Space,
    table::{Entry, SESSIONS},
};
use crate::{
    base::error::{Quoted, Result, ensure, error},
    catalog::NodeView,
    model::{Health, Partition, Period, is_default},
    store::{Record, Writer},
};

/// Consul's name for the check that a node is up.
pub(in crate::server) const LIVENESS_CHECK: &str = "serfHealth";
const MAX_LOCK_DELAY: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(in crate::server) struct Session {
    #[serde(rename = "ID")]
    pub(in crate::server) id: String,
    pub(in crate::server) name: String,
    pub(in crate::server) node: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(in crate::server) partition: Partition,
    pub(in crate::server) node_checks: Vec<String>,
    /// Always `null`: a service's checks are among its node's.
    pub(in crate::server) service_checks: (),
    /// In nanoseconds.
    pub(in crate::server) lock_delay: u64,
    pub(in crate::server) behavior: Behavior,
    /// As it was sent.
    #[serde(rename = "TTL")]
    pub(in crate::server) ttl: String,
    /// Over, but with keys that it has yet to let go of.
    #[serde(skip_serializing_if = "is_default")]
    pub(in crate::server) ended: bool,
    pub(in crate::server) create_index: u64,
    pub(in crate::server) modify_index: u64,
}

/// What becomes of a session's keys when it ends.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(in crate::server) enum Behavior {
    #[default]
    Release,
    Delete,
}

#[derive(Default)]
pub(super) struct Timers {
    /// When each session with a TTL lapses, by ID. After a restart they all start afresh.
    deadlines: Mutex<HashMap<String, Instant>>,
}

impl Session {
    pub(super) fn decode(record: &Record) -> Result<Self> {
        Ok(Self { create_index: record.create_index, modify_index: record.create_index, ..record.json()? })
    }

    /// Twice the TTL, which Consul's clients count on.
    fn patience(&self) -> Option<Duration> {
        self.ttl.parse::<Period>().ok().map(|ttl| 2 * ttl.0).filter(|patience| !patience.is_zero())
    }
}

impl Kv {
    pub(in crate::server) async fn create_session(&self, space: &Space, session: Session) -> Result<String> {
        let session =
            Session { id: uuid::Uuid::new_v4().to_string(), partition: space.partition.clone(), ..session };
        self.check_ties(&session, &mut HashMap::new())?;
        self.catalog.replica.write(|writer| writer.put(&space.session_key(&session.id), &session)).await?;
        Ok(session.id)
    }

    /// `None` if it has ended, or is about to.
    pub(in crate::server) fn renew_session(&self, space: &Space, id: &str) -> Option<Arc<Session>> {
        let session = self.table.session(space, id)?;
        if let Some(patience) = session.patience() {
            let (mut deadlines, now) = (self.timers.deadlines.lock(), Instant::now());
            if deadlines.get(id).is_some_and(|deadline| *deadline <= now) {
                return None;
            }
            deadlines.insert(id.into(), now + patience);
        }
        Some(session)
    }

    pub(in crate::server) async fn destroy_session(&self, space: &Space, id: &str) -> Result<()> {
        self.end(&space.session_key(id)).await
    }

    /// Ends the sessions that have lapsed, or whose node or checks have failed. Returns when the next
    /// one lapses.
    pub(in crate::server) async fn end_failed_sessions(&self) -> Result<Option<Instant>> {
        let (mut failed, mut nodes) = (Vec::new(), HashMap::new());
        let next = {
            let (mut deadlines, now) = (self.timers.deadlines.lock(), Instant::now());
            let mut earlier = std::mem::take(&mut *deadlines);
            for (key, session) in self.table.sessions_under(SESSIONS) {
                let deadline =
                    session.patience().map(|patience| earlier.remove(&session.id).unwrap_or(now + patience));
                deadlines.extend(deadline.map(|deadline| (session.id.clone(), deadline)));
                let lapsed = deadline.is_some_and(|deadline| deadline <= now);
                if session.ended || lapsed || self.check_ties(&session, &mut nodes).is_err() {
                    failed.push(key);
                }
            }
            deadlines.values().copied().filter(|deadline| now < *deadline).min()
        };
        let outcomes = join_all(Vec::from_iter(failed.iter().map(|key| self.end(key)))).await;
        outcomes.into_iter().collect::<Result<()>>().map(|()| next)
    }

    pub(super) async fn tend_sessions(self: Arc<Self>) {
        let mut news =
            self.table.watch_sessions().combine(&self.catalog.table.watch_everything(), |a, b| (*a, *b));
        loop {
            let next = self.end_failed_sessions().await.unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot end a session");
                Some(Instant::now() + RETRY)
            });
            match next {
                Some(deadline) => _ = tokio::time::timeout_at(deadline, news.changed()).await,
                None => _ = news.changed().await,
            }
        }
    }

    /// `nodes` keeps those that have been looked up.
    fn check_ties(
        &self,
        session: &Session,
        nodes: &mut HashMap<(Partition, String), Arc<Option<NodeView>>>,
    ) -> Result<()> {
        let is_here = session.node.eq_ignore_ascii_case(&self.own_node);
        let mut ties = session.node_checks.iter().filter(|id| !is_here || *id != LIVENESS_CHECK).peekable();
        if is_here && ties.peek().is_none() {
            return Ok(());
        }
        let view = nodes
            .entry((session.partition.clone(), session.node.clone()))
            .or_insert_with(|| self.catalog.watch_node(&session.partition, &session.node).get());
        let view = Option::as_ref(view)
            .ok_or_else(|| error!(Invalid, "there is no node {}", Quoted(&session.node)).at("Node"))?;
        ties.try_for_each(|id| {
            let (check, _) = view
                .check(id)
                .ok_or_else(|| error!(Invalid, "the node has no check {}", Quoted(id)).at("Checks"))?;
            ensure!(check.status != Health::Critical, Invalid.at("Checks"), "{} is critical", Quoted(id));
            Ok(())
        })
    }

    /// A session can hold more keys than one write can change. So it is first marked as ended, which
    /// stops it from taking more, and is deleted only once it holds none.
    async fn end(&self, key: &str) -> Result<()> {
        let step = |writer: &mut Writer<'_>| {
            let Some(session) = writer.get::<Session>(key)? else { return Ok(false) };
            let held = self.table.held_by(&session.id, Writer::MAX_RECORDS - 1);
            if session.ended && held.is_empty() {
                return writer.delete(key).map(|()| false);
            }
            let (mut delays, now) = (self.delays.lock(), Instant::now());
            delays.retain(|_, end| now < *end);
            for key in held {
                let Some(entry) = writer.record(&key).map(Entry::decode).transpose()? else { continue };
                match session.behavior {
                    Behavior::Release => {
                        writer.set(&key, Some(Entry { session: String::new(), ..entry }.encode()))?
                    }
                    Behavior::Delete => writer.delete(&key)?,
                }
                delays.insert(key, now + Duration::from_nanos(session.lock_delay).min(MAX_LOCK_DELAY));
            }
            writer.put(key, &Session { ended: true, ..session }).map(|()| true)
        };
        let _turn = self.trees.read().await;
        while self.catalog.replica.write(step).await? {}
        Ok(())
    }
}
