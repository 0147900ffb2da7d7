//! Observable values: [`Watch`] reads a value without a lock, and [`Publisher`] changes it.
//!
//! A watch can be derived from other watches. A derived value is recomputed on the publisher's
//! thread before `publish` returns. So by the time a write to a cluster is acknowledged, every
//! value that is derived from the written data is up to date. For example, a new intention that
//! denies a caller revokes the [`Permit`]s of that caller's open connections without waiting for
//! another task to run.
//!
//! - `cell` is one node in the graph of watches. A cell is either a *source*, which a publisher
//!   writes, or is *derived* from other cells. `dependents` lists what depends on a cell.
//! - `batch` recomputes the dependents of a change in the right order.
//! - `inputs` lets a derived watch take a tuple or list of watches as its inputs.
//! - `permit` is an access check that is repeated whenever a watch changes.
//! - `topics` is a map from keys to watches, in which a key exists only while it is being watched.
//! - `by_key` watches single keys of a watched map.
//! - `keyed` and `publish_batch` make `topics` and `batch` safe to use from outside the crate.
//! - `refusal` records that a source's backend refuses this process's credentials.
//! - `stream` presents a watch as a `Stream`.
//! - `write_lock` serializes the writers of a cell.

mod batch;
mod by_key;
mod cell;
mod dependents;
mod inputs;
mod keyed;
mod permit;
mod publish_batch;
mod refusal;
mod stream;
mod topics;
mod write_lock;

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;

pub(crate) use self::{
    batch::Batch, by_key::ByKey, cell::Input, refusal::RefusedSince, topics::Topics,
};
use self::{cell::Cell, inputs::Inputs, refusal::RefusalFlag, write_lock::WriteLock};
pub use self::{
    keyed::KeyedPublisher, permit::Permit, publish_batch::PublishBatch, stream::WatchStream,
};
use super::{
    clock,
    error::Result,
    log,
    persistent_map::{ListIndex, PersistentMap},
};

/// A handle that reads the current value of something, and waits for changes to it. A slow reader
/// skips intermediate values and sees only the latest.
///
/// If the source of the value becomes unavailable, the watch keeps its last value, and
/// [`stale_for`](Self::stale_for) reports how long the source has been unavailable.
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
    /// A value that lives as long as this handle, its clones, and the watches derived from them.
    attachment: Option<Arc<dyn Send + Sync>>,
}

/// The writing end of a [`Watch`]. This is for implementations of the traits in
/// [`parts`](crate::parts).
///
/// Once the publisher is dropped, its watches are stale. For a value that never changes, use
/// [`Watch::fixed`]. For one value per key, use a [`KeyedPublisher`]. To change several values
/// together, use a [`PublishBatch`].
pub struct Publisher<T> {
    cell: Arc<Cell<T>>,
    liveness: LivenessGuard,
    /// Orders the [`PublishBatch`]es that write to this publisher.
    batch_lock: WriteLock,
}

/// Records whether a source cell is stale, which means that it has stopped receiving updates, and
/// since when.
#[derive(Debug, Default)]
pub(crate) struct Freshness {
    stale_since: Mutex<Option<SystemTime>>,
    /// The freshness of whatever this source gets its data through, such as the store.
    parent: Option<Arc<Freshness>>,
    /// This is `None` for a source that cannot be refused, such as a table of the store.
    refusal: Option<RefusalFlag>,
}

/// Marks a source as stale when dropped. The task or publisher that updates the source holds this
/// guard.
pub(crate) struct LivenessGuard(pub(crate) Arc<Freshness>);

impl<T: Send + Sync + 'static> Watch<T> {
    /// Creates a watch whose value never changes.
    pub fn fixed(value: T) -> Self {
        Self::from_cell(Cell::source(value, Arc::default()))
    }

    /// Returns the current value, without taking a lock.
    pub fn get(&self) -> Arc<T> {
        self.cell.value.load_full()
    }

    /// Waits for a change that this handle has not seen yet, and returns the current value. Cancel
    /// safe.
    pub async fn changed(&mut self) -> Arc<T> {
        // This cannot fail, because the sender is part of the cell that this watch keeps alive.
        _ = self.changes.changed().await;
        self.get()
    }

    /// Waits until the value satisfies `condition`, and returns that value. Returns at once if the
    /// current value satisfies `condition`.
    ///
    /// The returned value counts as seen by [`changed`](Self::changed). So `wait_for(|_| true)`
    /// reads the current value and discards any pending notification.
    pub async fn wait_for(&mut self, mut condition: impl FnMut(&T) -> bool) -> Arc<T> {
        self.changes.mark_unchanged();
        let mut value = self.get();
        while !condition(&value) {
            value = self.changed().await;
        }
        value
    }

    /// Returns how long the source has been unable to update the value, or `None` if the value is
    /// up to date.
    pub fn stale_for(&self) -> Option<Duration> {
        self.cell.stale_since().map(clock::since)
    }

    /// Returns a watch whose value is computed from this one. It reports a change only when the
    /// result differs.
    ///
    /// `compute` runs on the thread that publishes the change, so it must not block. If `compute`
    /// panics, the new watch keeps its last value, and is stale until a later change is computed
    /// successfully.
    pub fn map<U>(&self, mut compute: impl FnMut(&T) -> U + Send + 'static) -> Watch<U>
    where
        U: PartialEq + Send + Sync + 'static,
    {
        Watch::derive(self.clone(), move |value| compute(&value))
    }

    /// Like [`map`](Self::map), but computes the value from two watches.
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

    /// Like [`map`](Self::map), for a computation that can fail. Fails if the first one does. After a
    /// later failure, the watch keeps its last value, and is stale until a computation succeeds.
    pub(crate) fn try_map<U>(
        &self,
        mut compute: impl FnMut(&T) -> Result<U> + Send + 'static,
    ) -> Result<Watch<U>>
    where
        U: Clone + PartialEq + Send + Sync + 'static,
    {
        let mut last = compute(&self.get())?;
        let freshness = Arc::<Freshness>::default();
        let staleness = Watch::from_cell(Cell::source((), freshness.clone()));
        Ok(self.combine(&staleness, move |value, ()| {
            match compute(value) {
                Ok(computed) => {
                    last = computed;
                    freshness.set_stale_since(None);
                }
                Err(error) => {
                    freshness.mark_stale();
                    log::limited!(warn, %error, "cannot use a new value; keeping the last one");
                }
            }
            last.clone()
        }))
    }

    /// Returns a watch that runs `compute` now and whenever one of `inputs` changes. A result that
    /// equals the previous one does not count as a change.
    pub(crate) fn derive<I: Inputs>(
        inputs: I,
        compute: impl FnMut(I::Values) -> T + Send + 'static,
    ) -> Self
    where
        T: PartialEq,
    {
        Self::derive_with(inputs, compute, T::eq)
    }

    /// Like [`derive`](Self::derive), for values that cannot be compared. Every recomputation
    /// counts as a change.
    pub(crate) fn derive_always<I: Inputs>(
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

    /// Like [`derive_always`](Self::derive_always), but for a value whose inputs are discovered
    /// while it is computed. The watch has no inputs until [`set_inputs`](Self::set_inputs) sets
    /// them.
    pub(crate) fn with_dynamic_inputs(compute: impl FnMut() -> T + Send + 'static) -> Self {
        Self::from_cell(Cell::with_dynamic_inputs(compute))
    }

    /// Replaces the inputs with `all_inputs`, and recomputes the value. `added` must list the
    /// inputs that are new, so that this watch can subscribe to them.
    pub(crate) fn set_inputs(&self, all_inputs: Vec<Box<dyn Input>>, added: &[Box<dyn Input>]) {
        self.cell.set_inputs(all_inputs, added);
    }

    /// Like [`get`](Self::get), but avoids updating the shared reference count. Hold the guard only
    /// briefly.
    pub(crate) fn peek(&self) -> arc_swap::Guard<Arc<T>> {
        self.cell.value.load()
    }

    /// Returns this handle, changed to keep `value` alive for as long as the handle is in use.
    pub(crate) fn attach(mut self, value: impl Send + Sync + 'static) -> Self {
        self.attachment = Some(Arc::new((self.attachment.take(), value)));
        self
    }

    fn from_cell(cell: Arc<Cell<T>>) -> Self {
        Self {
            changes: cell.changed.subscribe(),
            cell,
            attachment: None,
        }
    }
}

impl<T: PartialEq + Send + Sync + 'static> Watch<Vec<T>> {
    /// Watches this list as a map. `entry` gives the key and the value of each element.
    pub(crate) fn to_map<K, V>(&self, entry: fn(&T) -> (K, V)) -> Watch<PersistentMap<K, V>>
    where
        K: Ord + Clone + Send + Sync + 'static,
        V: PartialEq + Send + Sync + 'static,
    {
        let mut index = ListIndex::default();
        Watch::derive(self.clone(), move |list| {
            index.update(&list, |element| Some(entry(element))).clone()
        })
    }
}

impl<T: Send + Sync + 'static> Publisher<T> {
    /// Creates a publisher whose initial value is `value`.
    pub fn new(value: T) -> Self {
        Self::with_freshness(value, Freshness::refusable())
    }

    /// Creates a publisher whose value also counts as stale whenever `parent` is.
    pub(crate) fn with_parent(value: T, parent: &Arc<Freshness>) -> Self {
        let freshness = Freshness {
            parent: Some(parent.clone()),
            ..Freshness::refusable()
        };
        Self::with_freshness(value, freshness)
    }

    fn with_freshness(value: T, freshness: Freshness) -> Self {
        let freshness = Arc::new(freshness);
        Self {
            cell: Cell::source(value, freshness.clone()),
            liveness: LivenessGuard(freshness),
            batch_lock: WriteLock::default(),
        }
    }

    /// Returns a new watch of the value.
    pub fn watch(&self) -> Watch<T> {
        Watch::from_cell(self.cell.clone())
    }

    /// Marks the value as up to date. If `value` differs from the current value, stores it and
    /// wakes the readers.
    pub fn publish(&self, value: T)
    where
        T: PartialEq,
    {
        self.liveness.0.set_stale_since(None);
        self.update(|old| (*old != value).then_some(value));
        // End a refusal only now, so that no caller is accepted on the basis of the old value.
        self.liveness.0.end_refusal();
    }

    /// Marks the value as stale until the next call to [`publish`](Self::publish).
    pub fn mark_stale(&self) {
        self.liveness.0.mark_stale();
    }

    /// Marks the value as stale because the backend refuses this process's credentials, until the
    /// next call to [`publish`](Self::publish).
    ///
    /// A mesh keeps working through an outage, but a refusal may be permanent, and the mesh would
    /// then never learn that access has been withdrawn. So if the value controls access, as
    /// intentions, exports and roots do, the workloads and gateways that depend on it become
    /// unready at once, and reject all callers after 10 s.
    pub fn mark_refused(&self) {
        self.liveness.0.mark_refused();
    }

    /// Waits until no watch of this value is left, so that the task that feeds this publisher can
    /// stop.
    pub async fn unwatched(&self) {
        self.cell.changed.closed().await;
    }

    /// Returns the record of whether the value is stale or refused.
    pub(crate) fn freshness(&self) -> &Arc<Freshness> {
        &self.liveness.0
    }

    /// Stores `value` as part of `batch`, if it differs from the current value. This takes no write
    /// lock, so the publisher must have only one writer.
    pub(crate) fn publish_in(&self, value: T, batch: &mut Batch)
    where
        T: PartialEq,
    {
        if **self.cell.value.load() != value {
            self.cell.store(value, batch);
        }
    }

    /// Calls `compute_next` with the current value, and stores the result unless it is `None`.
    pub(crate) fn update(&self, compute_next: impl FnOnce(&T) -> Option<T>) {
        self.cell.update(compute_next);
    }
}

impl Freshness {
    /// Creates a `Freshness` that also reports its source as stale whenever `parent` is stale.
    pub(crate) fn with_parent(parent: &Arc<Self>) -> Self {
        Self {
            parent: Some(parent.clone()),
            ..Self::default()
        }
    }

    /// Creates the `Freshness` of a source whose backend can refuse it.
    fn refusable() -> Self {
        Self {
            refusal: Some(RefusalFlag::default()),
            ..Self::default()
        }
    }

    /// Sets the time since which the source has been stale. `None` marks the source as up to date.
    pub(crate) fn set_stale_since(&self, stale_since: Option<SystemTime>) {
        *self.stale_since.lock() = stale_since;
    }

    /// Marks the source as stale from now on, unless it is stale already.
    pub(crate) fn mark_stale(&self) {
        self.stale_since.lock().get_or_insert_with(clock::now);
    }

    pub(crate) fn mark_refused(&self) {
        self.mark_stale();
        if let Some(refusal) = &self.refusal {
            refusal.set();
        }
    }

    fn end_refusal(&self) {
        if let Some(refusal) = &self.refusal {
            refusal.clear();
        }
    }

    /// Marks the source as neither stale nor refused.
    pub(crate) fn mark_fresh(&self) {
        self.set_stale_since(None);
        self.end_refusal();
    }

    /// Returns the earliest time since which this source or any ancestor has been stale, or `None`
    /// if all of them are up to date.
    pub(crate) fn stale_since(&self) -> Option<SystemTime> {
        let own_stale_since = *self.stale_since.lock();
        own_stale_since
            .into_iter()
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
            attachment: self.attachment.clone(),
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
