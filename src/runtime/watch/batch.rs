//! The order in which a change reaches what depends on it.

use std::{collections::BTreeMap, sync::Arc};

/// Something that is refreshed, synchronously, when an input has changed.
pub(crate) trait Dependent: Send + Sync {
    /// Higher than that of every input.
    fn rank(&self) -> usize;
    fn refresh(self: Arc<Self>, batch: &mut Batch);
}

/// Changes that belong together. When it is dropped, each of their dependents is refreshed once, after
/// all of its inputs, so that nothing is derived from half a transaction.
#[derive(Default)]
pub(crate) struct Batch {
    /// By rank and address.
    pending: BTreeMap<(usize, usize), Arc<dyn Dependent>>,
    deferred: Vec<Box<dyn FnOnce() + Send>>,
}

impl Batch {
    pub(super) fn schedule(&mut self, dependent: Arc<dyn Dependent>) {
        self.pending
            .entry((dependent.rank(), Arc::as_ptr(&dependent).addr()))
            .or_insert(dependent);
    }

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
