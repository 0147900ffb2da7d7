//! One value in the graph of watches, and how a change reaches what depends on it.
//!
//! Locks are taken from a source towards its dependents only, and the graph has no cycle.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering, fence},
        mpsc,
    },
    time::SystemTime,
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::{Freshness, Watch};

/// Something that is told, synchronously, when an input has changed.
pub(crate) trait Dependent: Send + Sync {
    fn refresh(&self);
}

/// A watch of any type, as the input of a derived one.
pub(crate) trait Input: Send + Sync {
    fn subscribe(&self, dependent: Weak<dyn Dependent>);
    fn version(&self) -> usize;
    fn stale_since(&self) -> Option<SystemTime>;
    fn boxed(&self) -> Box<dyn Input>;
}

pub(super) struct Cell<T> {
    pub(super) value: ArcSwap<T>,
    pub(super) changed: tokio::sync::watch::Sender<()>,
    version: AtomicUsize,
    /// Held from reading the old value until the dependents have seen the new one.
    writing: Mutex<()>,
    dependents: Dependents,
    origin: Origin<T>,
}

enum Origin<T> {
    Source(Arc<Freshness>),
    Derived {
        inputs: Vec<Box<dyn Input>>,
        compute: Mutex<Box<dyn FnMut() -> T + Send>>,
        same: fn(&T, &T) -> bool,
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
        let cell = Self::new(first, Origin::Derived { inputs: held, compute, same });
        for input in inputs {
            input.subscribe(Arc::downgrade(&cell) as _);
        }
        if versions() != before {
            cell.refresh();
        }
        cell
    }

    fn new(value: T, origin: Origin<T>) -> Arc<Self> {
        Arc::new(Self {
            value: ArcSwap::from_pointee(value),
            changed: tokio::sync::watch::Sender::new(()),
            version: AtomicUsize::new(0),
            writing: Mutex::new(()),
            dependents: Dependents::new(),
            origin,
        })
    }

    pub(super) fn update(&self, next: impl FnOnce(&T) -> Option<T>) {
        let _writing = self.writing.lock();
        if let Some(value) = next(&self.value.load_full()) {
            self.store(value);
            self.announce();
        }
    }

    pub(super) fn store(&self, value: T) {
        self.value.store(Arc::new(value));
        self.version.fetch_add(1, Ordering::SeqCst);
    }

    pub(super) fn announce(&self) {
        self.dependents.refresh();
        self.changed.send_replace(());
    }

    pub(super) fn stale_since(&self) -> Option<SystemTime> {
        match &self.origin {
            Origin::Source(freshness) => freshness.stale_since(),
            Origin::Derived { inputs, .. } => inputs.iter().filter_map(|input| input.stale_since()).min(),
        }
    }
}

impl<T: Send + Sync + 'static> Dependent for Cell<T> {
    fn refresh(&self) {
        if let Origin::Derived { compute, same, .. } = &self.origin {
            self.update(|old| Some(compute.lock()()).filter(|new| !same(old, new)));
        }
    }
}

impl<T: Send + Sync + 'static> Input for Watch<T> {
    fn subscribe(&self, dependent: Weak<dyn Dependent>) {
        self.cell.dependents.add(dependent);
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
        // With the fence in `refresh`: either the publisher sees us, or we see its value.
        fence(Ordering::SeqCst);
        let count_down = |left: usize| left.checked_sub(1);
        if self.until_sweep.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count_down).is_err()
            && let Some(mut roll) = self.roll.try_lock()
        {
            self.sweep(&mut roll);
        }
    }

    fn refresh(&self) {
        fence(Ordering::SeqCst);
        let mut roll = self.roll.lock();
        self.sweep(&mut roll);
        for dependent in roll.members.iter().filter_map(Weak::upgrade) {
            dependent.refresh();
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
