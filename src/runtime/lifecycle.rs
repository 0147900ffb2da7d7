//! Ownership and graceful shutdown of background tasks.
//!
//! A shutdown first stops accepting new work, then waits for the work in progress, and finally
//! cancels whatever is left.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::{
    error::{Result, ensure},
    watch::{Publisher, Watch},
};

/// How far a shutdown has progressed. The phase only ever moves forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Running,
    /// No new work is accepted, but the work in progress may finish.
    Draining,
    /// Every task is cancelled.
    Stopped,
}

impl Phase {
    /// Returns a "shutting down" error if this phase is `limit` or later.
    pub(crate) fn ensure_before(self, limit: Self) -> Result<()> {
        ensure!(self < limit, Unavailable, "shutting down");
        Ok(())
    }
}

/// A scope that owns tasks and open connections, and shuts them down together.
///
/// Use a lifecycle to run the tasks that update your own parts, and pass it to
/// [`MeshBuilder::lifecycle`](crate::MeshBuilder::lifecycle) to shut the mesh's workloads down with
/// those tasks. Clones refer to the same scope, and do not keep it running.
///
/// A shutdown first *drains*: it accepts no new work, and waits for the work in progress. It then
/// *stops*, which cancels the remaining tasks.
///
/// Lifecycles form a tree. A child drains and stops when its parent does, and the parent's shutdown
/// waits for the child's work.
#[derive(Clone, Debug)]
pub struct Lifecycle(Arc<LifecycleInner>);

#[derive(Debug)]
struct LifecycleInner {
    /// The phase that was set on this lifecycle itself.
    own_phase: Publisher<Phase>,
    /// The effective phase: the later of `own_phase` and the parent's phase.
    phase: Watch<Phase>,
    /// Counts the [`DrainGuard`]s of this lifecycle and its descendants.
    drain_guards: TaskTracker,
    /// Counts the tasks of this lifecycle and its descendants.
    tasks: TaskTracker,
    parent: Option<Lifecycle>,
}

/// Stops its [`Lifecycle`] when dropped. A task must never hold the `StopOnDrop` of its own
/// lifecycle, because the task would then keep itself running.
#[derive(Debug)]
pub struct StopOnDrop(Lifecycle);

/// Marks work in progress. A drain waits until every guard is dropped, or until its timeout.
#[derive(Debug)]
pub(crate) struct DrainGuard {
    _tokens: Vec<TaskTrackerToken>,
}

impl Lifecycle {
    /// Creates a lifecycle, as a child of `parent` if there is one. The lifecycle stops when the
    /// returned guard is dropped.
    pub fn new(parent: Option<&Self>) -> (Self, StopOnDrop) {
        let own_phase = Publisher::new(Phase::Running);
        let phase = match parent {
            Some(parent) => own_phase
                .watch()
                .combine(parent.phase(), |own, parent| *own.max(parent)),
            None => own_phase.watch(),
        };
        let drain_guards = TaskTracker::new();
        let tasks = TaskTracker::new();
        // `TaskTracker::wait` returns only once the tracker is closed and its count is zero. A
        // closed tracker still counts new tokens, so both trackers can be closed from the start.
        drain_guards.close();
        tasks.close();
        let lifecycle = Self(Arc::new(LifecycleInner {
            own_phase,
            phase,
            drain_guards,
            tasks,
            parent: parent.cloned(),
        }));
        (lifecycle.clone(), StopOnDrop(lifecycle))
    }

    pub(crate) fn phase(&self) -> &Watch<Phase> {
        &self.0.phase
    }

    /// Returns a guard that a drain of this lifecycle, or of any ancestor, waits for.
    pub(crate) fn drain_guard(&self) -> DrainGuard {
        DrainGuard {
            _tokens: self.tracker_tokens(|scope| &scope.drain_guards),
        }
    }

    /// Returns a future that resolves once `phase` is reached. Each future has its own notifier, so
    /// polling it does not contend with other tasks as a shared cancellation token would.
    pub(crate) fn reached(&self, phase: Phase) -> impl Future<Output = ()> + Send + use<> {
        // A watch's `Permit` repeats a check after every change, and is revoked as soon as the
        // check fails. This check fails once `phase` is reached. If `phase` has been reached
        // already, `permit` is an error.
        let permit = self
            .0
            .phase
            .permit(move |current| current.ensure_before(phase));
        async move {
            if let Ok(permit) = permit {
                permit.revoked().await;
            }
        }
    }

    /// Runs `task` until it ends or this lifecycle stops.
    ///
    /// # Panics
    ///
    /// Panics if it is called outside a tokio runtime.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn_boxed(Box::pin(task));
    }

    /// This function is not generic, so tokio's task machinery is compiled once for all tasks.
    fn spawn_boxed(&self, task: BoxFuture<'static, ()>) {
        let stopped = self.reached(Phase::Stopped);
        let tracker_tokens = self.tracker_tokens(|scope| &scope.tasks);
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = stopped => {}
                () = task => {}
            }
            drop(tracker_tokens);
        });
    }

    /// Drains for at most `drain_timeout`, then cancels the remaining tasks and waits for them to
    /// end.
    pub async fn shutdown(&self, drain_timeout: Duration) {
        self.advance_to(Phase::Draining);
        _ = tokio::time::timeout(drain_timeout, self.0.drain_guards.wait()).await;
        self.advance_to(Phase::Stopped);
        self.0.tasks.wait().await;
    }

    fn advance_to(&self, phase: Phase) {
        self.0
            .own_phase
            .update(|current| (*current < phase).then_some(phase));
    }

    /// Takes one token from this lifecycle and one from each of its ancestors. `tracker` selects
    /// which of a lifecycle's two trackers the token comes from.
    fn tracker_tokens(
        &self,
        tracker: impl Fn(&LifecycleInner) -> &TaskTracker,
    ) -> Vec<TaskTrackerToken> {
        let scopes = std::iter::successors(Some(self), |scope| scope.0.parent.as_ref());
        scopes.map(|scope| tracker(&scope.0).token()).collect()
    }
}

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.advance_to(Phase::Stopped);
    }
}

/// Lets hyper spawn the tasks of an HTTP/2 connection in a lifecycle, so that they end with their
/// owner even if the connection has stalled.
impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Lifecycle {
    fn execute(&self, task: F) {
        self.spawn(task);
    }
}
