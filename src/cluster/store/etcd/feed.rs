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
    header_revision,
    keys::Keys,
    members::EtcdMembers,
    rollback::RollbackGuard,
    watcher::{Changes, Watcher},
};
use crate::runtime::{
    backoff::Backoff,
    error::{Result, ensure, error},
    lifecycle::Lifecycle,
};

/// Time enough for an event that is already on its way.
const NUDGE_DELAY: Duration = Duration::from_millis(30);
/// A reader needs one, and clones of a store can have a reader each.
const MAX_IDLE_CURSORS: usize = 4;

pub(super) struct Feed {
    members: Arc<EtcdMembers>,
    keys: Keys,
    rollback_guard: Arc<RollbackGuard>,
    compactor: Arc<Compactor>,
    idle_cursors: Mutex<VecDeque<FeedCursor>>,
    target: watch::Sender<FeedTarget>,
    tasks: Lifecycle,
}

#[derive(Default)]
struct FeedTarget {
    /// The highest revision of any outcome.
    highest_outcome: u64,
    /// The highest that is known to have an event under our prefix.
    highest_event: u64,
}

/// The reading end of a [`Watcher`].
struct FeedCursor {
    position: u64,
    changes: mpsc::Receiver<Changes>,
}

/// Gives its cursor back when the call returns or is dropped.
struct CursorGuard<'a> {
    feed: &'a Feed,
    cursor: Option<FeedCursor>,
}

impl Feed {
    pub(super) fn new(
        members: Arc<EtcdMembers>,
        keys: Keys,
        rollback_guard: Arc<RollbackGuard>,
        compactor: Arc<Compactor>,
        tasks: Lifecycle,
    ) -> Self {
        Self {
            members,
            keys,
            rollback_guard,
            compactor,
            idle_cursors: Mutex::default(),
            target: watch::Sender::default(),
            tasks,
        }
    }

    /// Notes the revision of an outcome, and whether it is certain to have an event.
    pub(super) fn note_outcome(&self, revision: u64, has_event: bool) {
        self.target.send_if_modified(|target| {
            let highest = if has_event {
                &mut target.highest_event
            } else {
                &mut target.highest_outcome
            };
            *highest = revision.max(*highest);
            !has_event
        });
    }

    pub(super) async fn changes(&self, revision: u64) -> Changes {
        let mut cursor_guard = CursorGuard {
            feed: self,
            cursor: None,
        };
        let cursor = cursor_guard.cursor.insert(self.take_cursor(revision));
        let changes = tokio::select! {
            biased;
            changes = cursor.changes.recv() => changes,
            () = self.nudge_while_stuck(revision) => Some(Ok(None)),
        };
        let changes =
            changes.unwrap_or_else(|| Err(error!(Unavailable, "the watch on etcd has ended")));
        match &changes {
            Ok(Some(commits)) => {
                cursor.position = commits.last().map_or(revision, |last| last.revision)
            }
            Ok(None) => {
                // etcd may have gone back in time, and then what was assured never comes.
                self.target.send_modify(|target| target.highest_event = 0);
                cursor_guard.cursor = None;
            }
            Err(_) => cursor_guard.cursor = None,
        }
        changes
    }

    fn take_cursor(&self, position: u64) -> FeedCursor {
        let mut idle_cursors = self.idle_cursors.lock();
        let found = idle_cursors
            .iter()
            .position(|cursor| cursor.position == position);
        found
            .and_then(|index| idle_cursors.remove(index))
            .unwrap_or_else(|| {
                let (reader, changes) = mpsc::channel(1);
                let watcher = Watcher {
                    members: self.members.clone(),
                    keys: self.keys.clone(),
                    rollback_guard: self.rollback_guard.clone(),
                    position,
                    reader,
                };
                self.tasks.spawn(watcher.run());
                FeedCursor { position, changes }
            })
    }

    /// Sets the marker, so that the feed has an event at etcd's present revision.
    pub(super) async fn nudge(&self) -> Result<()> {
        let mut request = self.keys.touch_marker();
        request.compare.push(self.rollback_guard.condition());
        let reply = self
            .members
            .send_idempotent(|channel| channel.txn(request.clone()))
            .await?;
        ensure!(reply.succeeded, Unavailable, "etcd has gone back in time");
        let revision = header_revision(reply.header);
        self.compactor.record_write(revision, request.encoded_len());
        self.note_outcome(revision, true);
        Ok(())
    }

    /// Returns only if etcd answers reads but refuses the nudge, as it does when it is full. The reader can then get
    /// to etcd's revision by a new snapshot alone.
    async fn nudge_while_stuck(&self, position: u64) {
        let mut target = self.target.subscribe();
        let is_stuck =
            |target: &FeedTarget| target.highest_outcome > position.max(target.highest_event);
        // The first delay is long, because it also limits how often a reader takes a snapshot of a
        // full etcd.
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_millis(500));
        loop {
            _ = target.wait_for(is_stuck).await;
            sleep(NUDGE_DELAY).await;
            if !is_stuck(&target.borrow()) {
                continue;
            }
            let Err(error) = self.nudge().await else {
                backoff.reset();
                continue;
            };
            tracing::debug!(%error, "cannot bring the feed up to etcd's revision");
            backoff.wait().await;
            if self.rollback_guard.check().await.is_ok()
                || self.rollback_guard.fail_if_rolled_back().is_err()
            {
                return;
            }
        }
    }
}

impl Drop for CursorGuard<'_> {
    fn drop(&mut self) {
        let mut idle_cursors = self.feed.idle_cursors.lock();
        idle_cursors.extend(self.cursor.take());
        if idle_cursors.len() > MAX_IDLE_CURSORS {
            idle_cursors.pop_front();
        }
    }
}
