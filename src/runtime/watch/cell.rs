//! One value in the graph of watches. A cell is either a source, which a publisher writes, or is
//! derived from other cells.
//!
//! The graph has no cycles, and a derived cell is locked only while its value is being computed.
//! A `Batch` collects the dependents that a change affects, and refreshes them in topological order
//! when it is dropped.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
    time::SystemTime,
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::{
    Freshness, RefusalFlag, RefusedSince, Watch,
    batch::{Batch, Dependent},
    dependents::Dependents,
    write_lock::{self, REENTRY_MESSAGE, WriteLock},
};

/// A type-erased watch that serves as the input of a derived watch.
pub(crate) trait Input: Send + Sync {
    /// Arranges for `dependent` to be refreshed whenever this input changes.
    fn subscribe(&self, dependent: Weak<dyn Dependent>);
    /// Notifies the input that one of its dependents was dropped.
    fn dependent_dropped(&self);
    /// Returns the input's position in the topological order. A source has rank 0.
    fn rank(&self) -> usize;
    /// Returns a counter that increases with each change of the value.
    fn version(&self) -> usize;
    fn stale_since(&self) -> Option<SystemTime>;
    fn collect_refusal_flags(&self, flags: &mut Vec<Watch<RefusedSince>>);
    fn boxed(&self) -> Box<dyn Input>;
}

/// The state that all handles of one watch share.
pub(super) struct Cell<T> {
    pub(super) value: ArcSwap<T>,
    /// Wakes the tasks that are waiting in [`Watch::changed`].
    pub(super) changed: tokio::sync::watch::Sender<()>,
    version: AtomicUsize,
    /// The number of this cell's changes whose batch has not yet refreshed all dependents.
    changes_in_flight: AtomicUsize,
    /// A writer holds this lock from before it reads the old value until it has stored the new
    /// value.
    write_lock: WriteLock,
    pub(super) dependents: Dependents,
    origin: Origin<T>,
}

/// Where a cell's value comes from.
enum Origin<T> {
    Source {
        freshness: Arc<Freshness>,
        /// A value that is kept only so that it is dropped together with the cell.
        _guard: Box<dyn Send + Sync>,
    },
    Derived {
        inputs: Mutex<Vec<Box<dyn Input>>>,
        compute: Mutex<Box<dyn FnMut() -> T + Send>>,
        is_equal: fn(&T, &T) -> bool,
        rank: usize,
        /// Marks the cell as stale from the moment that `compute` panics until it next returns
        /// normally.
        compute_freshness: Freshness,
    },
}

impl<T: Send + Sync + 'static> Cell<T> {
    pub(super) fn source(value: T, freshness: Arc<Freshness>) -> Arc<Self> {
        Self::source_with_guard(value, freshness, ())
    }

    /// Creates a source cell that keeps `guard` alive until the cell is dropped.
    pub(super) fn source_with_guard(
        value: T,
        freshness: Arc<Freshness>,
        guard: impl Send + Sync + 'static,
    ) -> Arc<Self> {
        Self::new(
            value,
            Origin::Source {
                freshness,
                _guard: Box::new(guard),
            },
        )
    }

    /// Creates a cell that runs `compute` now and whenever one of `inputs` changes. A result that
    /// `is_equal` to the previous result does not count as a change.
    pub(super) fn derived(
        inputs: &[&dyn Input],
        compute: impl FnMut() -> T + Send + 'static,
        is_equal: fn(&T, &T) -> bool,
    ) -> Arc<Self> {
        Self::derived_from_boxed(inputs, Box::new(compute), is_equal)
    }

    /// This function is compiled once for each type of value, rather than once for each closure.
    fn derived_from_boxed(
        inputs: &[&dyn Input],
        mut compute: Box<dyn FnMut() -> T + Send>,
        is_equal: fn(&T, &T) -> bool,
    ) -> Arc<Self> {
        let version_sum = || {
            inputs
                .iter()
                .fold(0_usize, |sum, input| sum.wrapping_add(input.version()))
        };
        let version_before = version_sum();
        let initial = compute();
        let boxed_inputs = inputs.iter().map(|input| input.boxed()).collect();
        let compute = Mutex::new(compute);
        let rank = 1 + inputs.iter().map(|input| input.rank()).max().unwrap_or(0);
        let compute_freshness = Freshness::default();

        let cell = Self::new(
            initial,
            Origin::Derived {
                inputs: Mutex::new(boxed_inputs),
                compute,
                is_equal,
                rank,
                compute_freshness,
            },
        );
        for input in inputs {
            input.subscribe(Arc::downgrade(&cell) as _);
        }
        // If an input changed between the first computation and the subscriptions, that change did
        // not refresh this cell. So refresh the cell now.
        if version_sum() != version_before {
            cell.clone().refresh(&mut Batch::default());
        }
        cell
    }

    /// Creates a derived cell whose inputs are set later by [`set_inputs`](Self::set_inputs).
    ///
    /// Its rank is fixed in advance, above the rank of every ordinary cell. So none of its inputs
    /// may itself depend on a cell that was created this way.
    pub(super) fn with_dynamic_inputs(
        mut compute: impl FnMut() -> T + Send + 'static,
    ) -> Arc<Self> {
        let initial = compute();
        let origin = Origin::Derived {
            inputs: Mutex::default(),
            compute: Mutex::new(Box::new(compute)),
            is_equal: |_, _| false,
            rank: usize::MAX / 2,
            compute_freshness: Freshness::default(),
        };
        Self::new(initial, origin)
    }

    /// Replaces the inputs with `all_inputs`, and recomputes the value. `added` must list the
    /// inputs that are new.
    pub(super) fn set_inputs(
        self: &Arc<Self>,
        all_inputs: Vec<Box<dyn Input>>,
        added: &[Box<dyn Input>],
    ) {
        let Origin::Derived { inputs, .. } = &self.origin else {
            return;
        };
        *inputs.lock() = all_inputs;
        for input in added {
            input.subscribe(Arc::downgrade(self) as _);
        }
        self.clone().refresh(&mut Batch::default());
    }

    fn new(value: T, origin: Origin<T>) -> Arc<Self> {
        Arc::new(Self {
            value: ArcSwap::from_pointee(value),
            changed: tokio::sync::watch::Sender::new(()),
            version: AtomicUsize::new(0),
            changes_in_flight: AtomicUsize::new(0),
            write_lock: WriteLock::default(),
            dependents: Dependents::new(),
            origin,
        })
    }

    /// Calls `compute_next` with the current value. Unless the result is `None`, stores it and
    /// refreshes the dependents before returning.
    pub(super) fn update(self: &Arc<Self>, compute_next: impl FnOnce(&T) -> Option<T>) {
        // The function that computes a watch may not write to a cell that the watch depends on.
        // Panic before anything is stored, so that no change is left half propagated. A thread that
        // holds no cell's write lock is not computing a watch, so it skips the search.
        assert!(
            !(write_lock::holds_any() && self.dependents.any_computing_on_this_thread()),
            "{REENTRY_MESSAGE}"
        );
        let _write_guard = self.write_lock.lock();
        if let Some(value) = compute_next(&self.value.load_full()) {
            self.store(value, &mut Batch::default());
        }
    }

    /// Like [`update`](Self::update), but leaves it to `batch` to refresh the dependents.
    pub(super) fn update_in(self: &Arc<Self>, compute_next: impl FnOnce(&T) -> T, batch: &mut Batch)
    where
        T: PartialEq,
    {
        let _write_guard = self.write_lock.lock();
        let old = self.value.load_full();
        let new = compute_next(&old);
        if new != *old {
            self.store(new, batch);
        }
    }

    /// Stores `value` and schedules the dependents in `batch`. Readers are woken only after every
    /// dependent has been refreshed.
    pub(super) fn store(self: &Arc<Self>, value: T, batch: &mut Batch) {
        self.store_shared(Arc::new(value), batch);
    }

    /// Like [`store`](Self::store), for a value that its producer keeps too.
    pub(super) fn store_shared(self: &Arc<Self>, value: Arc<T>, batch: &mut Batch) {
        let _old = self.value.swap(value);
        self.version.fetch_add(1, Ordering::SeqCst);
        self.changes_in_flight.fetch_add(1, Ordering::SeqCst);
        self.dependents.schedule(batch);
        let cell = self.clone();
        batch.defer(move || {
            cell.changes_in_flight.fetch_sub(1, Ordering::SeqCst);
            cell.changed.send_replace(());
        });
    }

    /// Appends a watch of the refusal flag of each source that this cell is computed from. The flag
    /// says since when the control plane has refused to let this process read that source.
    pub(super) fn collect_refusal_flags(&self, flags: &mut Vec<Watch<RefusedSince>>) {
        match &self.origin {
            Origin::Source { freshness, .. } => {
                flags.extend(freshness.refusal.as_ref().map(RefusalFlag::watch));
            }
            Origin::Derived { inputs, .. } => {
                for input in inputs.lock().iter() {
                    input.collect_refusal_flags(flags);
                }
            }
        }
    }

    /// Returns since when the value has been stale. A derived cell is stale if any input is stale,
    /// or if its last computation panicked.
    pub(super) fn stale_since(&self) -> Option<SystemTime> {
        match &self.origin {
            Origin::Source { freshness, .. } => freshness.stale_since(),
            Origin::Derived {
                inputs,
                compute_freshness,
                ..
            } => inputs
                .lock()
                .iter()
                .filter_map(|input| input.stale_since())
                .chain(compute_freshness.stale_since())
                .min(),
        }
    }
}

impl<T: Send + Sync + 'static> Dependent for Cell<T> {
    fn rank(&self) -> usize {
        match self.origin {
            Origin::Source { .. } => 0,
            Origin::Derived { rank, .. } => rank,
        }
    }

    fn is_computing_on_this_thread(&self) -> bool {
        self.write_lock.is_held_by_this_thread() || self.dependents.any_computing_on_this_thread()
    }

    fn refresh(self: Arc<Self>, batch: &mut Batch) {
        let Origin::Derived {
            compute,
            is_equal,
            compute_freshness,
            ..
        } = &self.origin
        else {
            return;
        };
        let _write_guard = self.write_lock.lock();
        // Catch panics: `compute` may be the host application's code, and this thread may be the
        // one that applies the store's change feed for the whole cluster.
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let new = compute.lock()();
            if !is_equal(&self.value.load(), &new) {
                self.store(new, batch);
            } else if self.changes_in_flight.load(Ordering::SeqCst) > 0 {
                // Another thread has already stored a value that includes the change that this
                // thread is propagating, but may not have refreshed the dependents yet. Refresh
                // them here as well, so that the change has taken full effect when this thread's
                // `publish` returns.
                self.dependents.schedule(batch);
            }
        }));
        match outcome {
            Ok(()) => compute_freshness.set_stale_since(None),
            Err(_) => {
                compute_freshness.mark_stale();
                tracing::error!(
                    value_type = std::any::type_name::<T>(),
                    "computing a watch panicked; it keeps its last value"
                );
            }
        }
    }
}

/// Notifies the inputs that this cell is gone. Each input has a weak reference to the cell, which
/// keeps the cell's allocation alive until the input removes dead entries from its list of
/// dependents. Without the notification, an input that never changes would never remove them.
impl<T> Drop for Cell<T> {
    fn drop(&mut self) {
        if let Origin::Derived { inputs, .. } = &mut self.origin {
            for input in inputs.get_mut().iter() {
                input.dependent_dropped();
            }
        }
    }
}

impl<T: Send + Sync + 'static> Input for Watch<T> {
    fn subscribe(&self, dependent: Weak<dyn Dependent>) {
        self.cell.dependents.add(dependent);
    }

    fn dependent_dropped(&self) {
        self.cell.dependents.note_dropped();
    }

    fn rank(&self) -> usize {
        self.cell.rank()
    }

    fn version(&self) -> usize {
        self.cell.version.load(Ordering::SeqCst)
    }

    fn stale_since(&self) -> Option<SystemTime> {
        self.cell.stale_since()
    }

    fn collect_refusal_flags(&self, flags: &mut Vec<Watch<RefusedSince>>) {
        self.cell.collect_refusal_flags(flags);
    }

    fn boxed(&self) -> Box<dyn Input> {
        Box::new(self.clone())
    }
}
