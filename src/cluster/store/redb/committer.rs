//! Group commit: a thread that gathers the waiting writes into one database transaction.

use std::{sync::Arc, thread, thread::JoinHandle};

use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use super::{disk::Disk, tables::DirtyRows};
use crate::{
    cluster::store::local::{
        contents::{Contents, Request, StoreReply},
        state::LocalStore,
    },
    runtime::{
        error::{Result, error},
        log,
    },
};

/// The capacity of the queue, and the most writes that share a commit. Further writers wait.
const MAX_BATCH: usize = 256;

/// The handle of the commit thread. Dropping it blocks until the thread has ended.
pub(super) struct Committer {
    // The queue must be dropped before the thread is joined, because closing the queue ends the
    // thread.
    queue: mpsc::Sender<Job>,
    _thread: JoinOnDrop,
}

struct JoinOnDrop(Option<JoinHandle<()>>);

/// A queued request, and the channel for its reply.
struct Job {
    request: Request,
    /// The time at which the job was queued. The commit thread uses it as the current time when it
    /// expires leases, because that thread runs outside the tokio runtime and cannot read tokio's
    /// clock.
    submitted_at: Instant,
    reply: oneshot::Sender<Result<StoreReply>>,
}

/// The state of the commit thread.
struct Worker {
    disk: Disk,
    /// The state that readers see. It changes only after a commit is durable.
    visible: Arc<LocalStore>,
    /// The contents with the current batch applied. They are ahead of `visible` until the batch is
    /// durable.
    working_copy: Contents,
}

impl Committer {
    pub(super) fn start(disk: Disk, visible: Arc<LocalStore>) -> Result<Self> {
        let (queue, jobs) = mpsc::channel(MAX_BATCH);
        let worker = Worker {
            disk,
            working_copy: visible.contents(),
            visible,
        };
        let thread = thread::Builder::new()
            .name("meshpact-store".into())
            .spawn(move || worker.run(jobs))
            .map_err(|cause| error!(Unavailable, "cannot start the store's thread: {cause}"))?;
        Ok(Self {
            queue,
            _thread: JoinOnDrop(Some(thread)),
        })
    }

    /// Queues `request`, and waits until its effect is durable.
    pub(super) async fn submit(&self, request: Request) -> Result<StoreReply> {
        let stopped = || error!(Internal, "the store's thread has stopped");
        let (reply, receiver) = oneshot::channel();
        let permit = self.queue.reserve().await.map_err(|_| stopped())?;
        permit.send(Job {
            request,
            submitted_at: Instant::now(),
            reply,
        });
        receiver.await.map_err(|_| stopped())?
    }
}

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            _ = thread.join();
        }
    }
}

impl Worker {
    fn run(mut self, mut jobs: mpsc::Receiver<Job>) {
        loop {
            let mut batch = Vec::new();
            if jobs.blocking_recv_many(&mut batch, MAX_BATCH) == 0 {
                return;
            }
            // Skip the writes whose callers have given up. A write that timed out behind a stalled
            // disk should not take effect long afterwards.
            batch.retain(|job| !job.reply.is_closed());
            if let Some(now) = batch.iter().map(|job| job.submitted_at).max() {
                self.commit(batch, now);
            }
        }
    }

    /// Executes `batch` on the working copy, saves the result and replies to each caller.
    fn commit(&mut self, batch: Vec<Job>, now: Instant) {
        let mut changes = Vec::new();
        let mut execute = |request| {
            let (reply, change) = self.working_copy.execute(request)?;
            changes.push(change);
            Ok(reply)
        };
        for revocation in self.visible.expiry_revocations(now) {
            _ = execute(revocation);
        }
        let replies: Vec<_> = batch
            .into_iter()
            .map(|job| (job.reply, execute(job.request)))
            .collect();

        let save_result = self
            .disk
            .save(&self.working_copy, DirtyRows::from_changes(&changes));
        match &save_result {
            Ok(()) => self.visible.publish(changes, now),
            Err(error) => {
                log::limited!(warn, %error, writes = replies.len(), "a commit failed");
                self.working_copy = self.visible.contents();
                self.disk.recover(&self.working_copy);
            }
        }
        // If the save failed, every job gets that error. This includes a job whose condition
        // failed, because it may have lost to a write in this batch that never took effect.
        for (reply, result) in replies {
            _ = reply.send(save_result.clone().and(result));
        }
    }
}
