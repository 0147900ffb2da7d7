//! Propagates changes through the graph of watches in topological order.

use std::{collections::BTreeMap, sync::Arc};

/// Something that depends on watches: a derived watch, or a [`Permit`](super::Permit). A dependent
/// is refreshed synchronously when one of its inputs changes.
pub(crate) trait Dependent: Send + Sync {
    /// Returns the position in the topological order, which is higher than the rank of every input.
    fn rank(&self) -> usize;
    /// Recomputes this dependent. If its value changes, schedules its own dependents in `batch`.
    fn refresh(self: Arc<Self>, batch: &mut Batch);
    /// Returns whether this thread is computing this dependent, or a watch that is derived from
    /// this dependent.
    fn is_computing_on_this_thread(&self) -> bool {
        false
    }
}

/// A group of changes that must be seen together.
///
/// When the batch is dropped, each dependent of those changes is refreshed once, after all of its
/// inputs. No value is therefore derived from half of a transaction.
#[derive(Default)]
pub(crate) struct Batch {
    /// The dependents that still need a refresh. The key is the dependent's rank and memory
    /// address. The rank orders the refreshes, and the address removes duplicates.
    pending: BTreeMap<(usize, usize), Arc<dyn Dependent>>,
    /// The actions to run once every dependent has been refreshed.
    deferred: Vec<Box<dyn FnOnce() + Send>>,
}

impl Batch {
    pub(super) fn schedule(&mut self, dependent: Arc<dyn Dependent>) {
        self.pending
            .entry((dependent.rank(), Arc::as_ptr(&dependent).addr()))
            .or_insert(dependent);
    }

    /// Runs `action` after every dependent has been refreshed.
    pub(super) fn defer(&mut self, action: impl FnOnce() + Send + 'static) {
        self.deferred.push(Box::new(action));
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        while let Some((_, dependent)) = self.pending.pop_first() {
            dependent.refresh(self);
        }
        for action in self.deferred.drain(..) {
            action();
        }
    }
}
