//! One etcd watch on the store's key prefix. The watch is resumed on another etcd member after a
//! failover.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::stream;
use tokio::sync::mpsc;
use tonic::{Status, Streaming};

use super::{
    connection::Channel, header_revision, keys::Keys, members::EtcdMembers, pb,
    rollback::RollbackGuard,
};
use crate::{
    parts::store::Commit,
    runtime::{backoff::Backoff, error::Result},
};

/// The result of [`Store::changes`](crate::parts::Store::changes).
pub(super) type Changes = Result<Option<Vec<Commit>>>;

/// The background task that watches the prefix and sends the commits to one reader.
pub(super) struct Watcher {
    pub(super) members: Arc<EtcdMembers>,
    pub(super) keys: Keys,
    pub(super) rollback_guard: Arc<RollbackGuard>,
    /// The last revision that has been sent to the reader.
    pub(super) position: u64,
    pub(super) reader: mpsc::Sender<Changes>,
}

impl Watcher {
    /// Runs the watch. Ends when the reader is dropped, or after sending the reader an error or
    /// `None`. `None` means that the reader must take a new snapshot.
    pub(super) async fn run(mut self) {
        let reader = self.reader.clone();
        tokio::select! {
            () = reader.closed() => {}
            outcome = self.follow() => drop(reader.send(outcome.map(|()| None)).await),
        }
    }

    /// Forwards commits, and reopens the watch whenever it breaks. Returns `Ok` when etcd no longer
    /// has the history after `position`.
    async fn follow(&mut self) -> Result<()> {
        let members = self.members.clone();
        // The delays stay short, because reads are stale and writes wait while there is no watch.
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(200));
        loop {
            let (response_stream, member) =
                members.open_stream(|channel| self.open(channel)).await?;
            let Some(mut replies) = response_stream else {
                return Ok(());
            };
            // A restored etcd would continue the watch with a history that has diverged from ours.
            self.rollback_guard.check_history().await?;
            let mut failover = pin!(members.wait_for_new_connection(&member));
            loop {
                let reply = tokio::select! {
                    biased;
                    reply = replies.message() => reply,
                    failover = &mut failover => break failover?,
                };
                match reply {
                    Ok(Some(reply)) if reply.compact_revision > 0 => return Ok(()),
                    Ok(Some(reply)) if !reply.canceled => {
                        backoff.reset();
                        self.forward(reply.events).await?;
                    }
                    _ => {
                        backoff.wait().await;
                        break;
                    }
                }
            }
        }
    }

    /// Opens the watch. Returns `None` if etcd cannot continue from `position`: that revision has
    /// been compacted, or etcd's own revision is lower, as after a restore from a backup.
    async fn open(&self, channel: Channel) -> Result<Option<Streaming<pb::WatchResponse>>, Status> {
        // This cheap read serves only to get etcd's current revision from the response's header.
        if header_revision(channel.clone().range(self.keys.read_marker()).await?.header)
            < self.position
        {
            return Ok(None);
        }
        let create = pb::WatchCreateRequest {
            key: self.keys.prefix().clone(),
            range_end: self.keys.end(),
            // Start at `position`, although that revision has already been sent. If etcd had
            // compacted at exactly `position + 1`, it would accept a watch from there but omit that
            // revision's deletions. A watch from `position` reports the compaction instead.
            start_revision: self.position.max(1).cast_signed(),
        };
        let request = stream::iter([pb::WatchRequest {
            create_request: Some(create),
        }]);
        let mut replies = channel.watch_client().watch(request).await?.into_inner();
        match replies.message().await? {
            Some(first) if first.compact_revision > 0 => Ok(None),
            // etcd 3.4 gives the same reason for an expired token as for a missing permission.
            // Report the cancellation as a token problem, so that the request is retried with a new
            // token.
            Some(first) if first.canceled => Err(Status::unauthenticated(first.cancel_reason)),
            Some(_) => Ok(Some(replies)),
            None => Err(Status::unavailable("the watch ended at once")),
        }
    }

    /// Sends the commits in `events` to the reader.
    async fn forward(&mut self, events: Vec<pb::Event>) -> Result<()> {
        self.rollback_guard.observe(&events)?;
        let commits = self.keys.commits(events, self.position);
        if let Some(last) = commits.last() {
            self.position = last.revision;
            _ = self.reader.send(Ok(Some(commits))).await;
        }
        Ok(())
    }
}
