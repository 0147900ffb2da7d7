//! One value in the graph of watches, and how a change reaches what depends on it.
//!
//! The graph has no cycle, and a derived cell is locked only while it is computed.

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
    Freshness, Watch,
    batch::{Batch, Dependent},
    dependents::Dependents,
    write_lock::WriteLock,
};

/// A watch of any type, as the input of a derived one.
pub(crate) trait Input: Send + Sync {
    fn subscribe(&self, dependent: Weak<dyn Dependent>);
    /// Tells it that one of its dependents has gone.
    fn dependent_dropped(&self);
    fn rank(&self) -> usize;
    fn version(&self) -> usize;
    fn stale_since(&self) -> Option<SystemTime>;
    fn boxed(&self) -> Box<dyn Input>;
}

pub(super) struct Cell<T> {
    pub(super) value: ArcSwap<T>,
    pub(super) changed: tokio::sync::watch::Sender<()>,
    version: AtomicUsize,
    /// How many of its changes are still on their way to the dependents.
    changes_in_flight: AtomicUsize,
    /// Held from reading the old value until the new one is stored.
    write_lock: WriteLock,
    pub(super) dependents: Dependents,
    origin: Origin<T>,
}

enum Origin<T> {
    Source {
        freshness: Arc<Freshness>,
        _guard: Box<dyn Send + Sync>,
    },
    Derived {
        inputs: Mutex<Vec<Box<dyn Input>>>,
        compute: Mutex<Box<dyn FnMut() -> T + Send>>,
        is_equal: fn(&T, &T) -> bool,
        rank: usize,
        /// Stale from a panic in `compute` until it next returns.
        compute_freshness: Freshness,
    },
}

impl<T: Send + Sync + 'static> Cell<T> {
    pub(super) fn source(value: T, freshness: Arc<Freshness>) -> Arc<Self> {
        Self::source_with_guard(value, freshness, ())
    }

    /// `guard` is dropped with the cell.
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

    pub(super) fn derived(
        inputs: &[&dyn Input],
        mut compute: impl FnMut() -> T + Send + 'static,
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
        let compute = Mutex::new(Box::new(compute) as Box<dyn FnMut() -> T + Send>);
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
        if version_sum() != version_before {
            cell.clone().refresh(&mut Batch::default());
        }
        cell
    }

    /// A derived cell that gets its inputs later. None of them may depend on such a cell.
    pub(super) fn unwired(mut compute: impl FnMut() -> T + Send + 'static) -> Arc<Self> {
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

    /// Makes `all` the inputs, of which `added` are new, and computes the value again.
    pub(super) fn rewire(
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

    pub(super) fn update(self: &Arc<Self>, compute_next: impl FnOnce(&T) -> Option<T>) {
        let _write_guard = self.write_lock.lock();
        if let Some(value) = compute_next(&self.value.load_full()) {
            self.store(value, &mut Batch::default());
        }
    }

    /// Readers are woken once all that depends on the value has followed it.
    pub(super) fn store(self: &Arc<Self>, value: T, batch: &mut Batch) {
        let _old = self.value.swap(Arc::new(value));
        self.version.fetch_add(1, Ordering::SeqCst);
        self.changes_in_flight.fetch_add(1, Ordering::SeqCst);
        self.dependents.schedule(batch);
        let cell = self.clone();
        batch.defer(move || {
            cell.changes_in_flight.fetch_sub(1, Ordering::SeqCst);
            cell.changed.send_replace(());
        });
    }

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
        // This may be the host's code, and the thread may be the one that follows the store.
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let new = compute.lock()();
            if !is_equal(&self.value.load(), &new) {
                self.store(new, batch);
            } else if self.changes_in_flight.load(Ordering::SeqCst) > 0 {
                // Another thread has taken in our change, and we must not return before it has arrived.
                self.dependents.schedule(batch);
            }
        }));
        match outcome {
            Ok(()) => compute_freshness.set(None),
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

/// Its memory is held until its inputs have swept, and one that never changes needs this prompt.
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

    fn boxed(&self) -> Box<dyn Input> {
        Box::new(self.clone())
    }
}
