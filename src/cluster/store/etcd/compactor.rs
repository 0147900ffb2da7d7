//! Keeps the history of our writes bounded. With its default flags etcd keeps every revision until it is full.
//!
//! A compaction drops the history of etcd's other users too, so it leaves the last five minutes, as Kubernetes does.
//! It comes sooner only if this store alone has written enough to threaten the quota.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::members::EtcdMembers;
use crate::runtime::{error::ErrorKind, log};

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(2);
/// History is compacted once it is this old, if it holds this many bytes of ours.
const THRESHOLDS: [(Duration, usize); 2] = [
    (Duration::from_secs(300), 1 << 20),
    (Duration::from_secs(10), 32 << 20),
];

#[derive(Default)]
pub(super) struct Compactor(Mutex<WriteProgress>);

/// How far this store's writes have come.
#[derive(Clone, Copy, Default, PartialEq)]
struct WriteProgress {
    revision: u64,
    bytes: usize,
}

impl Compactor {
    /// Notes a committed write.
    pub(super) fn count(&self, revision: u64, bytes: usize) {
        let mut progress = self.0.lock();
        progress.revision = progress.revision.max(revision);
        progress.bytes = progress.bytes.wrapping_add(bytes);
    }

    /// Never returns.
    pub(super) async fn run(self: Arc<Self>, members: Arc<EtcdMembers>) {
        let mut compacted = WriteProgress::default();
        let mut checkpoints = VecDeque::<(Instant, WriteProgress)>::new();
        loop {
            sleep(CHECKPOINT_INTERVAL).await;
            let progress = *self.0.lock();
            if checkpoints.back().map_or(compacted, |(_, last)| *last) != progress {
                checkpoints.push_back((Instant::now(), progress));
            }
            // Of the checkpoints that are past every threshold's age, only the newest can still be chosen.
            while checkpoints
                .get(1)
                .is_some_and(|(taken, _)| taken.elapsed() >= THRESHOLDS[0].0)
            {
                checkpoints.pop_front();
            }
            let is_due = |(taken, progress): &(Instant, WriteProgress)| {
                let bytes = progress.bytes.wrapping_sub(compacted.bytes);
                THRESHOLDS
                    .iter()
                    .any(|(age, size)| taken.elapsed() >= *age && bytes >= *size)
            };
            let Some(position) = checkpoints.iter().rposition(is_due) else {
                continue;
            };
            let target = checkpoints[position].1;
            match members
                .repeatable(|channel| channel.compact(target.revision))
                .await
            {
                // A conflict means that another server, or etcd itself, has compacted further already.
                Err(error) if error.kind() != ErrorKind::Conflict => {
                    log::limited!(warn, %error, "cannot compact etcd's history");
                    sleep(THRESHOLDS[1].0).await;
                }
                _ => {
                    compacted = target;
                    checkpoints.drain(..=position);
                }
            }
        }
    }
}
