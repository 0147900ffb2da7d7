//! The thread that gathers waiting writes into one commit.

use std::{sync::Arc, thread, thread::JoinHandle};

use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use super::{disk::Disk, tables::DirtyRows};
use crate::{
    cluster::store::local::{
        contents::{Contents, Request, StoreReply},
        view::LocalStore,
    },
    runtime::{
        error::{Result, error},
        log,
    },
};

/// The most writes that are queued, and that share a commit. Further writers wait.
const MAX_BATCH: usize = 256;

pub(super) struct Committer {
    // Dropped in this order: closing the queue is what ends the thread.
    queue: mpsc::Sender<Job>,
    _thread: JoinOnDrop,
}

struct JoinOnDrop(Option<JoinHandle<()>>);

struct Job {
    request: Request,
    /// The caller's time, because tokio's clock cannot be read from outside its runtime.
    submitted: Instant,
    reply: oneshot::Sender<Result<StoreReply>>,
}

struct Worker {
    disk: Disk,
    view: Arc<LocalStore>,
    /// Runs ahead of the view by the batch that is being written.
    draft: Contents,
}

impl Committer {
    pub(super) fn start(disk: Disk, view: Arc<LocalStore>) -> Result<Self> {
        let (queue, jobs) = mpsc::channel(MAX_BATCH);
        let worker = Worker {
            disk,
            draft: view.contents(),
            view,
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

    pub(super) async fn submit(&self, request: Request) -> Result<StoreReply> {
        let stopped = || error!(Internal, "the store's thread has stopped");
        let (reply, receipt) = oneshot::channel();
        let place = self.queue.reserve().await.map_err(|_| stopped())?;
        place.send(Job {
            request,
            submitted: Instant::now(),
            reply,
        });
        receipt.await.map_err(|_| stopped())?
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
            // A write that timed out behind a stalled disk should not land long afterwards.
            batch.retain(|job| !job.reply.is_closed());
            if let Some(now) = batch.iter().map(|job| job.submitted).max() {
                self.commit(batch, now);
            }
        }
    }

    fn commit(&mut self, batch: Vec<Job>, now: Instant) {
        let mut changes = Vec::new();
        let mut execute = |request| {
            let (receipt, change) = self.draft.execute(request)?;
            changes.push(change);
            Ok(receipt)
        };
        for ending in self.view.lapsed(now) {
            _ = execute(ending);
        }
        let answers: Vec<_> = batch
            .into_iter()
            .map(|job| (job.reply, execute(job.request)))
            .collect();

        let saved = self.disk.save(&self.draft, DirtyRows::by(&changes));
        match &saved {
            Ok(()) => self.view.publish(changes, now),
            Err(error) => {
                log::limited!(warn, %error, writes = answers.len(), "a commit failed");
                self.draft = self.view.contents();
                self.disk.recover(&self.draft);
            }
        }
        // A failed condition fails with its batch too: it may have lost to a write that never happened.
        for (reply, answer) in answers {
            _ = reply.send(saved.clone().and(answer));
        }
    }
}
