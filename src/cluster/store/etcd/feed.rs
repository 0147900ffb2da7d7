//! The change feed, served from etcd watches that stay open between calls to `changes`.
//!
//! A *reader* is a caller of `changes`, normally the replica. Every commit returns etcd's revision
//! in its outcome, and the code that committed then waits for the reader to reach that revision.
//! But etcd's revision also rises when other users write outside our prefix, and no watch event
//! reports those revisions. etcd 3.4's progress notifications cannot be used instead, because they
//! can overtake events.
//!
//! A reader that must reach such a revision therefore writes the marker key (see [`Keys`]), which
//! produces an event at a later revision.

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

/// How long a reader waits before it writes the marker, in case an event is already on its way.
const MARKER_WRITE_DELAY: Duration = Duration::from_millis(30);
/// The most watches that are kept open between calls. Each reader needs one watch, and each clone
/// of the store can have a reader.
const MAX_IDLE_CURSORS: usize = 4;

/// The change feed, which serves [`Store::changes`](crate::parts::Store::changes).
pub(super) struct Feed {
    members: Arc<EtcdMembers>,
    keys: Keys,
    rollback_guard: Arc<RollbackGuard>,
    compactor: Arc<Compactor>,
    /// The watches that no call is reading now, least recently used first.
    idle_cursors: Mutex<VecDeque<FeedCursor>>,
    target: watch::Sender<FeedTarget>,
    tasks: Lifecycle,
}

/// The revision that readers must be able to reach, and the revision that watch events are certain
/// to bring them to.
#[derive(Default)]
struct FeedTarget {
    /// The highest revision of a commit outcome that may have no event under our prefix.
    highest_outcome: u64,
    /// The highest revision that is known to have an event under our prefix.
    highest_event: u64,
}

/// The receiving end of a [`Watcher`].
struct FeedCursor {
    /// The last revision that the reader has received.
    position: u64,
    changes: mpsc::Receiver<Changes>,
}

/// A guard that puts its cursor back into `idle_cursors` when a call to `changes` returns or is
/// cancelled.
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

    /// Records that readers must reach `revision`. `has_event` says whether that revision is
    /// certain to have an event under our prefix.
    pub(super) fn note_outcome(&self, revision: u64, has_event: bool) {
        self.target.send_if_modified(|target| {
            let highest = if has_event {
                &mut target.highest_event
            } else {
                &mut target.highest_outcome
            };
            *highest = revision.max(*highest);
            // Wake the readers only if they may have to write the marker.
            !has_event
        });
    }

    /// Waits for the commits after `revision`. Returns `Ok(None)` if the reader must take a new
    /// snapshot.
    pub(super) async fn changes(&self, revision: u64) -> Changes {
        let mut cursor_guard = CursorGuard {
            feed: self,
            cursor: None,
        };
        let cursor = cursor_guard.cursor.insert(self.take_cursor(revision));
        let changes = tokio::select! {
            biased;
            changes = cursor.changes.recv() => changes,
            () = self.write_marker_while_stuck(revision) => Some(Ok(None)),
        };
        let changes =
            changes.unwrap_or_else(|| Err(error!(Unavailable, "the watch on etcd has ended")));
        match &changes {
            Ok(Some(commits)) => {
                cursor.position = commits.last().map_or(revision, |last| last.revision)
            }
            Ok(None) => {
                // The reader will reload. If etcd was rolled back, the events that were expected
                // will never arrive, so stop counting on them.
                self.target.send_modify(|target| target.highest_event = 0);
                cursor_guard.cursor = None;
            }
            Err(_) => cursor_guard.cursor = None,
        }
        changes
    }

    /// Takes an idle cursor that is at `position`, or starts a new watch from there.
    fn take_cursor(&self, position: u64) -> FeedCursor {
        let mut idle_cursors = self.idle_cursors.lock();
        let index = idle_cursors
            .iter()
            .position(|cursor| cursor.position == position);
        index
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

    /// Writes the marker key, so that the feed gets an event beyond etcd's current revision.
    pub(super) async fn write_marker(&self) -> Result<()> {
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

    /// Writes the marker whenever a reader at `position` is *stuck*: it must reach
    /// `highest_outcome`, and no event is expected that would bring it there.
    ///
    /// Returns in only two cases: the write fails although etcd serves reads (as when etcd is
    /// full), or etcd has been rolled back. The reader must then take a new snapshot.
    async fn write_marker_while_stuck(&self, position: u64) {
        let mut target = self.target.subscribe();
        let is_stuck =
            |target: &FeedTarget| target.highest_outcome > position.max(target.highest_event);
        // The first delay is long, because it also limits how often a reader takes a new snapshot
        // while etcd is over its space quota.
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_millis(500));
        loop {
            _ = target.wait_for(is_stuck).await;
            sleep(MARKER_WRITE_DELAY).await;
            if !is_stuck(&target.borrow()) {
                continue;
            }
            let Err(error) = self.write_marker().await else {
                backoff.reset();
                continue;
            };
            tracing::debug!(%error, "cannot bring the feed up to etcd's revision");
            backoff.wait().await;
            // `check` reads from etcd, so its success shows that etcd serves reads. If it fails
            // without having found a rollback, etcd is unavailable, and the loop tries again.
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
