//! One value in the graph of watches, and how a change reaches what depends on it.
//!
//! The graph has no cycle, and a derived cell is locked only while it is computed.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering, fence},
        mpsc,
    },
    time::SystemTime,
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::{Batch, Freshness, Watch, batch::Dependent};

/// A watch of any type, as the input of a derived one.
pub(crate) trait Input: Send + Sync {
    fn subscribe(&self, dependent: Weak<dyn Dependent>);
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
    spreading: AtomicUsize,
    /// Held from reading the old value until the new one is stored.
    writing: Mutex<()>,
    dependents: Dependents,
    origin: Origin<T>,
}

enum Origin<T> {
    Source(Arc<Freshness>),
    Derived {
        inputs: Mutex<Vec<Box<dyn Input>>>,
        compute: Mutex<Box<dyn FnMut() -> T + Send>>,
        same: fn(&T, &T) -> bool,
        rank: usize,
        /// Stale from a panic in `compute` until it next returns.
        computed: Freshness,
    },
}

impl<T: Send + Sync + 'static> Cell<T> {
    pub(super) fn source(value: T, freshness: Arc<Freshness>) -> Arc<Self> {
        Self::new(value, Origin::Source(freshness))
    }

    pub(super) fn derived(
        inputs: &[&dyn Input],
        mut compute: impl FnMut() -> T + Send + 'static,
        same: fn(&T, &T) -> bool,
    ) -> Arc<Self> {
        let versions = || inputs.iter().fold(0_usize, |sum, input| sum.wrapping_add(input.version()));
        let before = versions();
        let first = compute();
        let held = inputs.iter().map(|input| input.boxed()).collect();
        let compute = Mutex::new(Box::new(compute) as Box<dyn FnMut() -> T + Send>);
        let rank = 1 + inputs.iter().map(|input| input.rank()).max().unwrap_or(0);
        let computed = Freshness::default();
        let inputs_held = Mutex::new(held);
        let cell = Self::new(first, Origin::Derived { inputs: inputs_held, compute, same, rank, computed });
        for input in inputs {
            input.subscribe(Arc::downgrade(&cell) as _);
        }
        if versions() != before {
            cell.clone().refresh(&mut Batch::default());
        }
        cell
    }

    /// A derived cell that gets its inputs later. None of them may depend on such a cell.
    pub(super) fn unwired(mut compute: impl FnMut() -> T + Send + 'static) -> Arc<Self> {
        let first = compute();
        let origin = Origin::Derived {
            inputs: Mutex::default(),
            compute: Mutex::new(Box::new(compute)),
            same: |_, _| false,
            rank: usize::MAX / 2,
            computed: Freshness::default(),
        };
        Self::new(first, origin)
    }

    /// Makes `all` the inputs, of which `added` are new, and computes the value again.
    pub(super) fn rewire(self: &Arc<Self>, all: Vec<Box<dyn Input>>, added: &[Box<dyn Input>]) {
        let Origin::Derived { inputs, .. } = &self.origin else { return };
        *inputs.lock() = all;
        added.iter().for_each(|input| input.subscribe(Arc::downgrade(self) as _));
        self.clone().refresh(&mut Batch::default());
    }

    fn new(value: T, origin: Origin<T>) -> Arc<Self> {
        Arc::new(Self {
            value: ArcSwap::from_pointee(value),
            changed: tokio::sync::watch::Sender::new(()),
            version: AtomicUsize::new(0),
            spreading: AtomicUsize::new(0),
            writing: Mutex::new(()),
            dependents: Dependents::new(),
            origin,
        })
    }

    pub(super) fn update(self: &Arc<Self>, next: impl FnOnce(&T) -> Option<T>) {
        let _writing = self.writing.lock();
        if let Some(value) = next(&self.value.load_full()) {
            self.store(value, &mut Batch::default());
        }
    }

    /// Readers are woken once all that depends on the value has followed it.
    pub(super) fn store(self: &Arc<Self>, value: T, batch: &mut Batch) {
        let _old = self.value.swap(Arc::new(value));
        self.version.fetch_add(1, Ordering::SeqCst);
        self.spreading.fetch_add(1, Ordering::SeqCst);
        self.dependents.schedule(batch);
        let this = self.clone();
        batch.afterwards(move || {
            this.spreading.fetch_sub(1, Ordering::SeqCst);
            this.changed.send_replace(());
        });
    }

    pub(super) fn stale_since(&self) -> Option<SystemTime> {
        match &self.origin {
            Origin::Source(freshness) => freshness.stale_since(),
            Origin::Derived { inputs, computed, .. } => inputs
                .lock()
                .iter()
                .filter_map(|input| input.stale_since())
                .chain(computed.stale_since())
                .min(),
        }
    }
}

impl<T: Send + Sync + 'static> Dependent for Cell<T> {
    fn rank(&self) -> usize {
        match self.origin {
            Origin::Source(_) => 0,
            Origin::Derived { rank, .. } => rank,
        }
    }

    fn refresh(self: Arc<Self>, batch: &mut Batch) {
        let Origin::Derived { compute, same, computed, .. } = &self.origin else { return };
        let _writing = self.writing.lock();
        // This may be the host's code, and the thread may be the one that follows the store.
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let new = compute.lock()();
            if !same(&self.value.load(), &new) {
                self.store(new, batch);
            } else if self.spreading.load(Ordering::SeqCst) > 0 {
                // Another thread has taken in our change, and we must not return before it has arrived.
                self.dependents.schedule(batch);
            }
        }));
        match outcome {
            Ok(()) => computed.set(None),
            Err(_) => {
                computed.mark_stale();
                tracing::error!(
                    of = std::any::type_name::<T>(),
                    "computing a watch panicked; it keeps its last value"
                );
            }
        }
    }
}

impl<T: Send + Sync + 'static> Input for Watch<T> {
    fn subscribe(&self, dependent: Weak<dyn Dependent>) {
        self.cell.dependents.add(dependent);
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

/// Every connection subscribes here, so joining goes through a lock-free queue and never waits.
struct Dependents {
    inbox: mpsc::Sender<Weak<dyn Dependent>>,
    /// How many more may join before the dead ones are cleared out.
    until_sweep: AtomicUsize,
    roll: Mutex<Roll>,
}

struct Roll {
    inbox: mpsc::Receiver<Weak<dyn Dependent>>,
    members: Vec<Weak<dyn Dependent>>,
}

impl Dependents {
    const MIN_SWEEP: usize = 64;

    fn new() -> Self {
        let (sender, inbox) = mpsc::channel();
        Self {
            inbox: sender,
            until_sweep: AtomicUsize::new(Self::MIN_SWEEP),
            roll: Mutex::new(Roll { inbox, members: Vec::new() }),
        }
    }

    fn add(&self, dependent: Weak<dyn Dependent>) {
        _ = self.inbox.send(dependent);
        // With the fence in `schedule`: either the publisher sees us, or we see its value.
        fence(Ordering::SeqCst);
        let count_down = |left: usize| left.checked_sub(1);
        if self.until_sweep.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count_down).is_err()
            && let Some(mut roll) = self.roll.try_lock()
        {
            self.sweep(&mut roll);
        }
    }

    fn schedule(&self, batch: &mut Batch) {
        fence(Ordering::SeqCst);
        let mut roll = self.roll.lock();
        self.sweep(&mut roll);
        for dependent in roll.members.iter().filter_map(Weak::upgrade) {
            batch.schedule(dependent);
        }
    }

    fn sweep(&self, Roll { inbox, members }: &mut Roll) {
        members.extend(inbox.try_iter());
        members.retain(|member| member.strong_count() > 0);
        let room = members.len().max(Self::MIN_SWEEP);
        members.shrink_to(4 * room);
        self.until_sweep.store(room, Ordering::Relaxed);
    }
}
