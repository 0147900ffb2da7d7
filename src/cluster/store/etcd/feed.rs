//! The change feed: watches that outlast the calls that read them, and nudges.
//!
//! etcd's revision also moves when others write outside our prefix. No event tells of that, and the progress
//! reports of 3.4 can overtake events. So a reader that must reach such a revision *nudges*: it sets the marker key.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use prost::Message;
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};

use super::{
    compactor::Compactor,
    keys::Keys,
    members::EtcdMembers,
    revision_in,
    rollback::RollbackGuard,
    watcher::{Changes, Watcher},
};
use crate::runtime::{
    error::{Result, ensure, error},
    lifecycle::Lifecycle,
};

/// Time enough for an event that is already on its way.
const NUDGE_AFTER: Duration = Duration::from_millis(30);
const NUDGE_RETRY: Duration = Duration::from_millis(250);
/// A reader needs one, and clones of a store can have a reader each.
const MAX_IDLE_CURSORS: usize = 4;

pub(super) struct Feed {
    members: Arc<EtcdMembers>,
    keys: Keys,
    guard: Arc<RollbackGuard>,
    compactor: Arc<Compactor>,
    idle: Mutex<VecDeque<FeedCursor>>,
    goal: watch::Sender<Goal>,
    tasks: Lifecycle,
}

#[derive(Default)]
struct Goal {
    /// The highest revision of any outcome.
    wanted: u64,
    /// The highest that is known to have an event under our prefix.
    assured: u64,
}

/// The reading end of a [`Watcher`].
struct FeedCursor {
    position: u64,
    changes: mpsc::Receiver<Changes>,
}

/// Gives its cursor back when the call returns or is dropped.
struct Loan<'a> {
    feed: &'a Feed,
    cursor: Option<FeedCursor>,
}

impl Feed {
    pub(super) fn new(
        members: Arc<EtcdMembers>,
        keys: Keys,
        guard: Arc<RollbackGuard>,
        compactor: Arc<Compactor>,
        tasks: Lifecycle,
    ) -> Self {
        Self {
            members,
            keys,
            guard,
            compactor,
            idle: Mutex::default(),
            goal: watch::Sender::default(),
            tasks,
        }
    }

    /// Notes the revision of an outcome, and whether it is certain to have an event.
    pub(super) fn must_reach(&self, revision: u64, has_event: bool) {
        self.goal.send_if_modified(|goal| {
            let highest = if has_event {
                &mut goal.assured
            } else {
                &mut goal.wanted
            };
            *highest = revision.max(*highest);
            !has_event
        });
    }

    pub(super) async fn changes(&self, revision: u64) -> Changes {
        let mut loan = Loan {
            feed: self,
            cursor: None,
        };
        let cursor = loan.cursor.insert(self.cursor_at(revision));
        let changes = tokio::select! {
            biased;
            changes = cursor.changes.recv() => changes,
            () = self.keep_nudging(revision) => Some(Ok(None)),
        };
        let changes =
            changes.unwrap_or_else(|| Err(error!(Unavailable, "the watch on etcd has ended")));
        match &changes {
            Ok(Some(commits)) => {
                cursor.position = commits.last().map_or(revision, |last| last.revision)
            }
            Ok(None) => {
                // etcd may have gone back in time, and then what was assured never comes.
                self.goal.send_modify(|goal| goal.assured = 0);
                loan.cursor = None;
            }
            Err(_) => loan.cursor = None,
        }
        changes
    }

    fn cursor_at(&self, position: u64) -> FeedCursor {
        let mut idle = self.idle.lock();
        let found = idle.iter().position(|cursor| cursor.position == position);
        found
            .and_then(|index| idle.remove(index))
            .unwrap_or_else(|| {
                let (reader, changes) = mpsc::channel(1);
                let watcher = Watcher {
                    members: self.members.clone(),
                    keys: self.keys.clone(),
                    guard: self.guard.clone(),
                    position,
                    reader,
                };
                self.tasks.spawn(watcher.run());
                FeedCursor { position, changes }
            })
    }

    /// Sets the marker, so that the feed has an event at etcd's present revision.
    pub(super) async fn nudge(&self) -> Result<()> {
        let mut request = self.keys.nudge();
        request.compare.push(self.guard.condition());
        let reply = self
            .members
            .repeatable(|channel| channel.txn(request.clone()))
            .await?;
        ensure!(reply.succeeded, Unavailable, "etcd has gone back in time");
        let revision = revision_in(reply.header);
        self.compactor.count(revision, request.encoded_len());
        self.must_reach(revision, true);
        Ok(())
    }

    /// Returns only if etcd answers reads but refuses the nudge, as it does when it is full. The reader can then get
    /// to etcd's revision by a new snapshot alone.
    async fn keep_nudging(&self, position: u64) {
        let mut goal = self.goal.subscribe();
        let is_stuck = |goal: &Goal| goal.wanted > position.max(goal.assured);
        loop {
            _ = goal.wait_for(is_stuck).await;
            sleep(NUDGE_AFTER).await;
            if !is_stuck(&goal.borrow()) {
                continue;
            }
            let Err(error) = self.nudge().await else {
                continue;
            };
            tracing::debug!(%error, "cannot bring the feed up to etcd's revision");
            sleep(NUDGE_RETRY).await;
            if self.guard.check().await.is_ok() || self.guard.verdict().is_err() {
                return;
            }
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut idle = self.feed.idle.lock();
        idle.extend(self.cursor.take());
        if idle.len() > MAX_IDLE_CURSORS {
            idle.pop_front();
        }
    }
}
