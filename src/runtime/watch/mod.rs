//! Values that change: read without a lock, and recompiled by whoever writes them.
//!
//! A derived value is recomputed on the publisher's thread before `publish` returns. So when a write
//! to a cluster has been acknowledged, every view compiled from it is already current, and no task
//! stands between a new deny and the connections that it ends.

mod batch;
mod cell;
mod dependents;
mod inputs;
mod permit;
mod topics;
mod write_lock;

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;

pub use self::permit::Permit;
pub(crate) use self::{batch::Batch, cell::Input, topics::Topics};
use self::{cell::Cell, inputs::Inputs};
use super::clock;

/// The current value of something, and its changes. A slow reader sees only the latest.
///
/// When the source goes away the last value stays, and [`stale_for`](Self::stale_for) says so.
///
/// ```
/// # #[tokio::main] async fn main() -> meshpact::Result<()> {
/// # let mesh = meshpact::Cluster::builder("east").start().await?;
/// let mut count = mesh.catalog().instances("db").await?.map(Vec::len);
/// mesh.catalog().register(meshpact::model::Instance::new("db", "10.0.0.7:5432")?).await?;
/// assert_eq!(*count.changed().await, 1);
/// # Ok(()) }
/// ```
pub struct Watch<T> {
    cell: Arc<Cell<T>>,
    changes: tokio::sync::watch::Receiver<()>,
}

/// The writing end of a [`Watch`], for implementations of the traits.
///
/// Once it is dropped its watches are stale. For a value that never changes, use [`Watch::fixed`].
pub struct Publisher<T> {
    cell: Arc<Cell<T>>,
    liveness: LivenessGuard,
}

/// Since when, if at all, a source has been out of touch with the truth.
#[derive(Debug, Default)]
pub(crate) struct Freshness {
    stale_since: Mutex<Option<SystemTime>>,
    /// What the source is itself read through.
    parent: Option<Arc<Freshness>>,
}

/// Held by whatever keeps a source current. The source is stale once this is dropped.
pub(crate) struct LivenessGuard(pub(crate) Arc<Freshness>);

impl<T: Send + Sync + 'static> Watch<T> {
    /// A value that never changes.
    pub fn fixed(value: T) -> Self {
        Self::from_cell(Cell::source(value, Arc::default()))
    }

    /// The current value. Takes no lock.
    pub fn get(&self) -> Arc<T> {
        self.cell.value.load_full()
    }

    /// Waits for a change that this handle has not yet waited for, and returns the current value.
    /// Cancel safe.
    pub async fn changed(&mut self) -> Arc<T> {
        // The sender lives in the cell that we hold, so this cannot fail.
        _ = self.changes.changed().await;
        self.get()
    }

    /// Waits until `condition` holds, which may be at once.
    pub async fn wait_for(&mut self, mut condition: impl FnMut(&T) -> bool) -> Arc<T> {
        self.changes.mark_unchanged();
        let mut value = self.get();
        while !condition(&value) {
            value = self.changed().await;
        }
        value
    }

    /// The age of the value if its source is out of touch, or `None` while it is current.
    pub fn stale_for(&self) -> Option<Duration> {
        self.cell.stale_since().map(clock::since)
    }

    /// A watch of something computed from this one, which changes only when the result does.
    ///
    /// `compute` runs on the thread that publishes the change, so it must not block. If it panics, the
    /// new watch keeps its last value and is stale until a later change is computed.
    pub fn map<U>(&self, mut compute: impl FnMut(&T) -> U + Send + 'static) -> Watch<U>
    where
        U: PartialEq + Send + Sync + 'static,
    {
        Watch::derive(self.clone(), move |value| compute(&value))
    }

    /// [`map`](Self::map) over two watches.
    pub fn combine<U, V>(
        &self,
        other: &Watch<U>,
        mut compute: impl FnMut(&T, &U) -> V + Send + 'static,
    ) -> Watch<V>
    where
        U: Send + Sync + 'static,
        V: PartialEq + Send + Sync + 'static,
    {
        Watch::derive((self.clone(), other.clone()), move |(first, second)| {
            compute(&first, &second)
        })
    }

    /// Runs `compute` now and whenever one of `inputs` changes. Equal results wake nobody.
    pub(crate) fn derive<I: Inputs>(
        inputs: I,
        compute: impl FnMut(I::Values) -> T + Send + 'static,
    ) -> Self
    where
        T: PartialEq,
    {
        Self::derive_with(inputs, compute, T::eq)
    }

    /// [`derive`](Self::derive) for values that cannot be compared.
    pub(crate) fn compile<I: Inputs>(
        inputs: I,
        compute: impl FnMut(I::Values) -> T + Send + 'static,
    ) -> Self {
        Self::derive_with(inputs, compute, |_, _| false)
    }

    fn derive_with<I: Inputs>(
        inputs: I,
        mut compute: impl FnMut(I::Values) -> T + Send + 'static,
        is_equal: fn(&T, &T) -> bool,
    ) -> Self {
        let mut input_list = Vec::new();
        inputs.append_to(&mut input_list);
        let owned_inputs = inputs.clone();
        Self::from_cell(Cell::derived(
            &input_list,
            move || compute(owned_inputs.values()),
            is_equal,
        ))
    }

    /// [`compile`](Self::compile) for a value that learns its inputs as it goes: see [`rewire`](Self::rewire).
    pub(crate) fn unwired(compute: impl FnMut() -> T + Send + 'static) -> Self {
        Self::from_cell(Cell::unwired(compute))
    }

    /// Makes `all` the inputs, of which `added` are new, and computes the value again.
    pub(crate) fn rewire(&self, all_inputs: Vec<Box<dyn Input>>, added: &[Box<dyn Input>]) {
        self.cell.rewire(all_inputs, added);
    }

    /// [`get`](Self::get) without touching the shared reference count. Not to be held for long.
    pub(crate) fn peek(&self) -> arc_swap::Guard<Arc<T>> {
        self.cell.value.load()
    }

    fn from_cell(cell: Arc<Cell<T>>) -> Self {
        Self {
            changes: cell.changed.subscribe(),
            cell,
        }
    }
}

impl<T: Send + Sync + 'static> Publisher<T> {
    /// Starts from `value`.
    pub fn new(value: T) -> Self {
        let freshness = Arc::<Freshness>::default();
        Self {
            cell: Cell::source(value, freshness.clone()),
            liveness: LivenessGuard(freshness),
        }
    }

    /// A new reader.
    pub fn watch(&self) -> Watch<T> {
        Watch::from_cell(self.cell.clone())
    }

    /// Records that the source is current, and wakes the readers if `value` is new.
    pub fn publish(&self, value: T)
    where
        T: PartialEq,
    {
        self.liveness.0.set(None);
        self.update(|old| (*old != value).then_some(value));
    }

    /// Records that the source is out of touch from now until the next `publish`.
    pub fn mark_stale(&self) {
        self.liveness.0.mark_stale();
    }

    /// Resolves when no reader is left, so that whatever feeds this publisher can stop.
    pub async fn unwatched(&self) {
        self.cell.changed.closed().await;
    }

    /// [`publish`](Self::publish) as part of `batch`, for the one writer that this has.
    pub(crate) fn publish_in(&self, value: T, batch: &mut Batch)
    where
        T: PartialEq,
    {
        if **self.cell.value.load() != value {
            self.cell.store(value, batch);
        }
    }

    /// Replaces the value with what `compute_next` makes of it, if anything.
    pub(crate) fn update(&self, compute_next: impl FnOnce(&T) -> Option<T>) {
        self.cell.update(compute_next);
    }
}

impl Freshness {
    /// One that is also stale whenever `parent` is.
    pub(crate) fn through(parent: &Arc<Self>) -> Self {
        Self {
            parent: Some(parent.clone()),
            ..Self::default()
        }
    }

    pub(crate) fn set(&self, stale_since: Option<SystemTime>) {
        *self.stale_since.lock() = stale_since;
    }

    pub(crate) fn mark_stale(&self) {
        self.stale_since.lock().get_or_insert_with(clock::now);
    }

    pub(crate) fn stale_since(&self) -> Option<SystemTime> {
        let own = *self.stale_since.lock();
        own.into_iter()
            .chain(self.parent.as_deref().and_then(Self::stale_since))
            .min()
    }
}

impl Drop for LivenessGuard {
    fn drop(&mut self) {
        self.0.mark_stale();
    }
}

impl<T> Clone for Watch<T> {
    fn clone(&self) -> Self {
        Self {
            cell: self.cell.clone(),
            changes: self.changes.clone(),
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for Watch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Watch")
            .field(&**self.cell.value.load())
            .finish()
    }
}

impl<T: fmt::Debug> fmt::Debug for Publisher<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Publisher")
            .field(&**self.cell.value.load())
            .finish()
    }
}
