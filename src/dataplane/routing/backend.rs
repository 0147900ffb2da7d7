//! An endpoint together with its runtime state: connection pools, load, latency and health.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    call::Call,
    dial::{DialPermits, DialState},
    ejection::Ejection,
    endpoint::{Endpoint, Labels},
    outlier::Health,
    peak_ewma::PeakEwma,
    per_caller::PerCaller,
};
use crate::{
    model::{
        config::defaults::circuit_breaking::PassiveHealthCheck, traffic::call_event::CallEvent,
    },
    runtime::log,
};

/// An endpoint and its runtime state, which survives recompilation of the route table for as long
/// as the endpoint is unchanged.
///
/// `P` is the type of the connection pool. An [`Endpoint`] includes the expected server identity,
/// so connections are pooled by identity and not only by address.
pub(crate) struct Backend<P> {
    pub(crate) endpoint: Endpoint,
    /// The endpoint's latest tags, metadata and locality. The copy in `endpoint` dates from when
    /// the backend was created.
    pub(super) labels: Mutex<Arc<Labels>>,
    callers: PerCaller<CallerState<P>>,
    /// The ejection of an endpoint that cannot be connected to. It applies to every caller and
    /// every path, because no request can cause it.
    unreachable: Mutex<Ejection>,
    /// Whether that ejection is in force, so that the common case takes no lock.
    is_unreachable: AtomicBool,
    pub(super) dials: DialState,
    /// The guard that active calls clone, so that its reference count gives their number.
    load: LoadGuard,
}

/// One caller's connections to an endpoint, and its own judgement of that endpoint.
#[derive(Default)]
pub(crate) struct CallerState<P> {
    pub(crate) pool: P,
    pub(super) health: Mutex<Health>,
    pub(super) peak_ewma: Mutex<PeakEwma>,
    /// Keeps a burst of this caller's dials from queueing ahead of all the other callers' dials.
    pub(super) dial_permits: DialPermits,
}

/// Counts as one active call or open connection until it is dropped.
#[derive(Clone, Default)]
pub(crate) struct LoadGuard(Arc<()>);

impl<P: Default> Backend<P> {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        Self {
            labels: endpoint.labels.0.clone().into(),
            endpoint,
            callers: PerCaller::default(),
            unreachable: Mutex::default(),
            is_unreachable: false.into(),
            dials: DialState::default(),
            load: LoadGuard::default(),
        }
    }

    /// Returns the state that the endpoint has for the caller of `call`.
    pub(super) fn state_for(&self, call: &Call<'_>) -> Arc<CallerState<P>> {
        self.callers.get(call.caller)
    }
}

impl<P> Backend<P> {
    /// Records that the endpoint could not be connected to, and ejects it if it is not ejected yet.
    pub(crate) fn mark_unreachable(&self, call: &Call<'_>) {
        let mut ejection = self.unreachable.lock();
        if !self.is_unreachable.swap(true, Relaxed) {
            ejection.begin(Instant::now(), &PassiveHealthCheck::default());
            call.count(CallEvent::UnreachableEjection);
            let address = self.endpoint.address();
            log::limited!(info, %address, reason = "unreachable", "ejecting an endpoint");
        }
    }

    /// Records that a call has reached the service at the endpoint.
    pub(crate) fn mark_reachable(&self) {
        // Read before writing, so that the common case does not write to a cache line that every
        // thread shares.
        if !self.is_unreachable() {
            return;
        }
        let mut ejection = self.unreachable.lock();
        if self.is_unreachable.swap(false, Relaxed) {
            *ejection = Ejection::default();
            let address = self.endpoint.address();
            log::limited!(info, %address, "an ejected endpoint has recovered");
        }
    }

    pub(super) fn is_unreachable(&self) -> bool {
        self.is_unreachable.load(Relaxed)
    }

    /// Returns whether a call should try to connect to the endpoint now, possibly as a trial.
    pub(super) fn is_worth_dialing(&self) -> bool {
        let rules = PassiveHealthCheck::default();
        !self.dials.is_overdue()
            && (!self.is_unreachable() || self.unreachable.lock().try_admit(Instant::now(), &rules))
    }

    /// Drops the state of the callers that have gone, and calls `visit` with each remaining pool.
    pub(crate) fn sweep(&self, visit: impl Fn(&P)) {
        self.callers.sweep(|state| visit(&state.pool));
    }

    pub(super) fn load(&self) -> &LoadGuard {
        &self.load
    }
}

impl LoadGuard {
    /// Returns the number of clones. The original guard is not counted.
    pub(crate) fn count(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}
