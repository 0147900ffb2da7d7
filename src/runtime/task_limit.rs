//! [`TaskLimit`]: a limit on concurrent tasks, which makes room for a new task by aborting the oldest.

use std::collections::VecDeque;

use tokio::task::AbortHandle;

/// A set of tasks that never has more than `max_tasks` running. Dropping it aborts none of them.
#[derive(Debug)]
pub(crate) struct TaskLimit {
    /// The tasks, in the order in which they were added. Some may have finished.
    oldest_first: VecDeque<AbortHandle>,
    pub(super) max_tasks: usize,
}

impl TaskLimit {
    pub(crate) fn new(max_tasks: usize) -> Self {
        Self {
            oldest_first: VecDeque::new(),
            max_tasks,
        }
    }

    /// Adds `task`, and aborts the oldest task if the limit has been reached.
    pub(crate) fn add(&mut self, task: AbortHandle) {
        if self.oldest_first.len() >= self.max_tasks && self.count_running() >= self.max_tasks {
            self.abort_oldest();
        }
        while self
            .oldest_first
            .front()
            .is_some_and(AbortHandle::is_finished)
        {
            self.oldest_first.pop_front();
        }
        self.oldest_first.push_back(task);
    }

    pub(crate) fn count_running(&mut self) -> usize {
        self.oldest_first.retain(|task| !task.is_finished());
        self.oldest_first.len()
    }

    /// Aborts the oldest task that is still running. Returns `false` if none is running.
    pub(super) fn abort_oldest(&mut self) -> bool {
        let oldest =
            std::iter::from_fn(|| self.oldest_first.pop_front()).find(|task| !task.is_finished());
        oldest.inspect(AbortHandle::abort).is_some()
    }
}
