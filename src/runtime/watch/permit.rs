//! An access check that is repeated whenever the watched value that it depends on changes.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    Watch,
    batch::{Batch, Dependent},
    cell::{Cell, Input},
};
use crate::runtime::error::{Error, Result};

/// Proof that access was granted. The permit is revoked if a later change withdraws that access.
///
/// Keep the permit for as long as the connection or request runs, and end the connection or request
/// when [`revoked`](Self::revoked) resolves. A revoked permit never becomes valid again.
///
/// The connection or request counts against its service's limits on connections and on concurrent
/// requests until the permit and its clones are dropped.
#[derive(Clone)]
#[must_use = "a dropped permit cannot report its revocation"]
pub struct Permit(Arc<PermitInner>);

type RevocationHook = Box<dyn FnOnce(&Error) + Send>;

struct PermitInner {
    check: Box<dyn Fn() -> Result<()> + Send + Sync>,
    /// The reason for the revocation. It is unset while the permit is valid.
    revocation: OnceLock<Error>,
    waiters: Notify,
    hook: Mutex<Option<RevocationHook>>,
    /// See [`Permit::holding`].
    guard: OnceLock<Box<dyn Send + Sync>>,
}

/// The cell (a watch's shared state) whose value a permit checks. Dropping this wrapper notifies
/// the cell that the permit is gone, so that the cell can prune its list of dependents. Otherwise a
/// burst of connections would leave dead permits in that list until the value next changed.
struct CheckedCell<T>(Arc<Cell<T>>);

impl<T: Send + Sync + 'static> Watch<T> {
    /// Returns a permit that is valid for as long as `check` accepts the watched value. Fails if
    /// `check` rejects the current value.
    pub(crate) fn permit(
        &self,
        check: impl Fn(&T) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Permit> {
        let cell = CheckedCell(self.cell.clone());
        let inner = Arc::new(PermitInner {
            check: Box::new(move || cell.run_check(&check)),
            revocation: OnceLock::new(),
            waiters: Notify::new(),
            hook: Mutex::new(None),
            guard: OnceLock::new(),
        });
        // Subscribe first, or a change between the check and the subscription would be lost.
        self.subscribe(Arc::downgrade(&inner) as _);
        (inner.check)()?;
        Ok(Permit(inner))
    }
}

impl Permit {
    /// Waits until the permit is revoked, and returns the reason. Cancel safe.
    pub async fn revoked(&self) -> Error {
        loop {
            let notified = self.0.waiters.notified();
            if let Some(reason) = self.revocation() {
                return reason;
            }
            notified.await;
        }
    }

    /// Returns the reason if the permit has been revoked.
    pub fn revocation(&self) -> Option<Error> {
        self.0.revocation.get().cloned()
    }

    /// Keeps `guard` until the last clone of the permit is dropped. A permit holds only one guard.
    pub(crate) fn holding(self, guard: impl Send + Sync + 'static) -> Self {
        _ = self.0.guard.set(Box::new(guard));
        self
    }

    /// Runs `hook` on the thread that revokes the permit, or at once if the permit is already
    /// revoked. A permit has one hook, so this replaces any earlier hook that has not run.
    pub(crate) fn on_revocation(&self, hook: impl FnOnce(&Error) + Send + 'static) {
        *self.0.hook.lock() = Some(Box::new(hook));
        self.0.run_hook();
    }
}

impl PermitInner {
    fn run_hook(&self) {
        let Some(reason) = self.revocation.get() else {
            return;
        };
        let hook = self.hook.lock().take();
        if let Some(hook) = hook {
            hook(reason);
        }
    }
}

impl<T> CheckedCell<T> {
    fn run_check(&self, check: impl Fn(&T) -> Result<()>) -> Result<()> {
        check(&self.0.value.load())
    }
}

impl<T> Drop for CheckedCell<T> {
    fn drop(&mut self) {
        self.0.dependents.note_dropped();
    }
}

impl Dependent for PermitInner {
    /// Returns the highest rank, so that permits are checked after every derived watch has been
    /// recomputed. A revocation is final, so it must not be based on a value that is about to be
    /// recomputed.
    fn rank(&self) -> usize {
        usize::MAX
    }

    fn refresh(self: Arc<Self>, _: &mut Batch) {
        if self.revocation.get().is_none()
            && let Err(reason) = (self.check)()
        {
            _ = self.revocation.set(reason);
            self.run_hook();
            self.waiters.notify_waiters();
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit")
            .field("revocation", &self.revocation())
            .finish()
    }
}
