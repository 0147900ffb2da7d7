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
    due: BTreeMap<(usize, usize), Arc<dyn Dependent>>,
    afterwards: Vec<Box<dyn FnOnce() + Send>>,
}

impl Batch {
    pub(super) fn schedule(&mut self, dependent: Arc<dyn Dependent>) {
        self.due
            .entry((dependent.rank(), Arc::as_ptr(&dependent).addr()))
            .or_insert(dependent);
    }

    pub(super) fn afterwards(&mut self, action: impl FnOnce() + Send + 'static) {
        self.afterwards.push(Box::new(action));
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        while let Some((_, dependent)) = self.due.pop_first() {
            dependent.refresh(self);
        }
        self.afterwards.drain(..).for_each(|action| action());
    }
}
