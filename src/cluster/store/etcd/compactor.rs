//! Compacts etcd's history. With its default flags, etcd keeps every revision until it is full.
//!
//! A compaction also drops the history of the other programs that use the same etcd. For their
//! sake, the compactor keeps the last five minutes of history, as Kubernetes does. It keeps less
//! only if this server's writes are enough to threaten etcd's storage quota.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::members::EtcdMembers;
use crate::runtime::{backoff::Backoff, error::ErrorKind, log};

/// How often the progress of this store's writes is sampled.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(2);
/// The threshold that applies under an ordinary write load.
const NORMAL: Threshold = Threshold {
    age: Duration::from_secs(300),
    bytes: 1 << 20,
};
/// The threshold that keeps a heavy write load from filling etcd before [`NORMAL`] is reached.
const HEAVY_WRITES: Threshold = Threshold {
    age: Duration::from_secs(10),
    bytes: 32 << 20,
};

/// A rule for when to compact. History is compacted up to a checkpoint once that checkpoint is
/// `age` old, if this store wrote at least `bytes` between the last compaction and the checkpoint.
struct Threshold {
    age: Duration,
    bytes: usize,
}

/// The progress of this store's writes at one time. History may later be compacted up to its
/// revision.
struct Checkpoint {
    taken_at: Instant,
    progress: WriteProgress,
}

/// Counts this store's writes, and decides from them when to compact.
#[derive(Default)]
pub(super) struct Compactor(Mutex<WriteProgress>);

/// The newest revision that this store has written, and the total size of its writes.
#[derive(Clone, Copy, Default, PartialEq)]
struct WriteProgress {
    revision: u64,
    bytes: usize,
}

impl Compactor {
    /// Records a committed write of `bytes` bytes.
    pub(super) fn record_write(&self, revision: u64, bytes: usize) {
        let mut progress = self.0.lock();
        progress.revision = progress.revision.max(revision);
        progress.bytes = progress.bytes.wrapping_add(bytes);
    }

    /// Takes checkpoints, and compacts up to the newest checkpoint that meets a [`Threshold`].
    /// Never returns.
    pub(super) async fn run(self: Arc<Self>, members: Arc<EtcdMembers>) {
        let mut last_compacted = WriteProgress::default();
        let mut checkpoints = VecDeque::<Checkpoint>::new();
        // Compaction is not urgent, so the delays are long.
        let mut backoff = Backoff::new(Duration::from_secs(5), Duration::from_secs(10));
        loop {
            sleep(CHECKPOINT_INTERVAL).await;
            let progress = *self.0.lock();
            if checkpoints
                .back()
                .map_or(last_compacted, |last| last.progress)
                != progress
            {
                checkpoints.push_back(Checkpoint {
                    taken_at: Instant::now(),
                    progress,
                });
            }
            // Among the checkpoints that are old enough for both thresholds, only the newest can
            // still be chosen, so drop the older checkpoints.
            while checkpoints
                .get(1)
                .is_some_and(|second| second.taken_at.elapsed() >= NORMAL.age)
            {
                checkpoints.pop_front();
            }
            let is_due = |checkpoint: &Checkpoint| {
                let age = checkpoint.taken_at.elapsed();
                let bytes = checkpoint.progress.bytes.wrapping_sub(last_compacted.bytes);
                [NORMAL, HEAVY_WRITES]
                    .iter()
                    .any(|threshold| age >= threshold.age && bytes >= threshold.bytes)
            };
            let Some(position) = checkpoints.iter().rposition(is_due) else {
                continue;
            };
            let target = checkpoints[position].progress;
            match members
                .send_idempotent(|channel| channel.compact(target.revision))
                .await
            {
                // Every error but `Conflict` is a failure. `Conflict` means that another server, or
                // etcd itself, has already compacted further.
                Err(error) if error.kind() != ErrorKind::Conflict => {
                    log::limited!(warn, %error, "cannot compact etcd's history");
                    backoff.wait().await;
                }
                _ => {
                    backoff.reset();
                    last_compacted = target;
                    checkpoints.drain(..=position);
                }
            }
        }
    }
}
