//! Who owns background tasks, and how they end: stop accepting, wait for work, then force.

use std::{sync::Arc, time::Duration};

use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::{
    error::{Result, ensure},
    watch::{Publisher, Watch},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Running,
    Draining,
    Stopped,
}

impl Phase {
    /// Fails once this phase has reached `limit`.
    pub(crate) fn before(self, limit: Self) -> Result<()> {
        ensure!(self < limit, Unavailable, "shutting down");
        Ok(())
    }
}

/// A scope for tasks and open connections. A child follows its parent's phase, and the parent
/// waits for the child's work.
#[derive(Clone, Debug)]
pub(crate) struct Lifecycle(Arc<LifecycleInner>);

#[derive(Debug)]
struct LifecycleInner {
    own_phase: Publisher<Phase>,
    phase: Watch<Phase>,
    drain_guards: TaskTracker,
    tasks: TaskTracker,
    parent: Option<Lifecycle>,
}

/// Stops its lifecycle when dropped. Public handles hold one; tasks never do.
#[derive(Debug)]
pub(crate) struct StopOnDrop(Lifecycle);

/// Holds up a drain for as long as it lives.
#[derive(Debug)]
pub(crate) struct DrainGuard {
    _tokens: Vec<TaskTrackerToken>,
}

impl Lifecycle {
    pub(crate) fn new(parent: Option<&Self>) -> (Self, StopOnDrop) {
        let own_phase = Publisher::new(Phase::Running);
        let phase = match parent {
            Some(parent) => own_phase
                .watch()
                .combine(parent.phase(), |own, parent| *own.max(parent)),
            None => own_phase.watch(),
        };
        let drain_guards = TaskTracker::new();
        let tasks = TaskTracker::new();
        // A closed tracker still counts; closing only lets `wait` return whenever it is empty.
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

    pub(crate) fn busy(&self) -> DrainGuard {
        DrainGuard {
            _tokens: self.tracker_tokens(|scope| &scope.drain_guards),
        }
    }

    /// Resolves once `phase` is reached. Unlike a shared signal, polling it contends with nobody.
    pub(crate) fn reached(&self, phase: Phase) -> impl Future<Output = ()> + Send + use<> {
        let permit = self.0.phase.permit(move |current| current.before(phase));
        async move {
            if let Ok(permit) = permit {
                permit.revoked().await;
            }
        }
    }

    /// Runs `task` until it ends or this lifecycle stops.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stopped = self.reached(Phase::Stopped);
        let tracker_tokens = self.tracker_tokens(|scope| &scope.tasks);
        // Boxed, or the wrapper would hold it twice: once as an argument and once while running.
        let task = Box::pin(task);
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = stopped => {}
                () = task => {}
            }
            drop(tracker_tokens);
        });
    }

    /// Drains for at most `deadline`, then ends what is left and waits for every task.
    pub(crate) async fn shutdown(&self, drain_timeout: Duration) {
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

/// So that the tasks of an HTTP/2 connection end with their owner, even on a link that has stalled.
impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Lifecycle {
    fn execute(&self, task: F) {
        self.spawn(task);
    }
}
