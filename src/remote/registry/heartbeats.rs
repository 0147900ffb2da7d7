//! What the catalog should say about each *listener*, which is a port on which this process accepts
//! mesh traffic.
//!
//! A change is recorded here before anything is sent, and the listener's [`Reconciler`] does the
//! sending. A change is therefore not lost if a request fails, or if the caller stops waiting.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Tenancy, reconciler::Reconciler};
use crate::{
    model::{Check, Health, Instance, health::upsert},
    remote::RemoteBackend,
    runtime::error::{Error, ErrorKind, Result},
};

/// The listeners for which this process sends heartbeats, and the closed listeners that it has not
/// finished removing.
#[derive(Default)]
pub(in crate::remote) struct Heartbeats(Mutex<HashMap<ListenerId, Channels>>);

/// A listener's tenancy and service ID.
pub(super) type ListenerId = (Tenancy, String);

/// What the catalog should say about one listener.
#[derive(Clone, Default)]
pub(super) struct Desired {
    /// The number of changes so far.
    pub(super) version: u64,
    /// The `version` at which the instance was last replaced as a whole.
    pub(super) registered_at: u64,
    /// The instance with its latest checks, or `None` if it has been deregistered.
    pub(super) instance: Option<Arc<Instance>>,
}

/// The outcome of the latest attempt to store a listener's [`Desired`] state.
pub(super) struct Report {
    pub(super) version: u64,
    pub(super) outcome: Result<()>,
}

/// The channels to and from one listener's [`Reconciler`].
#[derive(Clone)]
struct Channels {
    desired: watch::Sender<Desired>,
    reports: watch::Receiver<Report>,
}

/// Undoes a registration that fails or is cancelled, because nobody would deregister it.
struct Rollback {
    channels: Channels,
    /// The version that the registration created, or `None` once the registration has succeeded.
    version: Option<u64>,
    previous: Option<Arc<Instance>>,
}

impl Heartbeats {
    /// Adds or replaces a listener, and waits until it is registered.
    pub(super) async fn register(&self, backend: &RemoteBackend, instance: Instance) -> Result<()> {
        let id = (Tenancy::of(&instance.key()), instance.service.id.clone());
        let (channels, version, previous) = {
            let mut listeners = self.0.lock();
            let channels = listeners
                .entry(id.clone())
                .or_insert_with(|| Channels::spawn(backend, id));
            let previous = channels.desired.borrow().instance.clone();
            let version = channels.replace(Some(Arc::new(instance)));
            (channels.clone(), version, previous)
        };
        let mut rollback = Rollback {
            channels: channels.clone(),
            version: Some(version),
            previous,
        };
        let outcome = channels.outcome_of(version).await;
        outcome.unwrap_or_else(|| Err(Error::shutdown()))?;
        // The registration has succeeded, so disarm the rollback.
        rollback.version.take();
        Ok(())
    }

    /// Adds or replaces a check of the listener that `check` names, and waits for one attempt to
    /// store it. Returns `None` if there is no such listener, or if its task has stopped.
    pub(super) async fn set_check(&self, tenancy: &Tenancy, check: &Check) -> Option<Result<()>> {
        let id = (tenancy.clone(), check.service_id.clone());
        let channels = self.0.lock().get(&id)?.clone();
        let version = channels.edit_checks(|checks| upsert(checks, check))?;
        let outcome = channels.outcome_of(version).await?;
        // The server will never accept a check whose ID is malformed or taken. While such a check
        // has a failing status, it stays in the desired state and keeps the instance critical. Once
        // its status is passing, it is forgotten.
        let is_refused = outcome.as_ref().is_err_and(|error| {
            matches!(
                error.kind(),
                ErrorKind::Invalid | ErrorKind::TooLarge | ErrorKind::Conflict
            )
        });
        if is_refused && check.status == Health::Passing {
            channels.edit_checks(|checks| checks.retain(|other| other != check));
        }
        Some(outcome)
    }

    /// Deregisters the listener `id`, and waits for one attempt to remove it from every node on
    /// which it is registered (a failover can leave it on several). Returns `None` if there is no
    /// such listener, or if its `Reconciler` task has stopped.
    pub(super) async fn deregister(&self, tenancy: &Tenancy, id: &str) -> Option<Result<()>> {
        let (channels, version) = {
            let listeners = self.0.lock();
            let channels = listeners.get(&(tenancy.clone(), id.into()))?;
            channels.desired.borrow().instance.as_ref()?;
            (channels.clone(), channels.replace(None))
        };
        channels.outcome_of(version).await
    }

    /// Forgets the listener `id`, unless it has changed since `version`. Returns whether the
    /// listener's task may end.
    pub(super) fn retire(&self, id: &ListenerId, version: u64) -> bool {
        match self.0.lock().entry(id.clone()) {
            Entry::Occupied(entry) if entry.get().desired.borrow().version != version => false,
            Entry::Occupied(entry) => {
                entry.remove();
                true
            }
            Entry::Vacant(_) => true,
        }
    }
}

impl Channels {
    /// Starts the task of a listener. The task waits for the first change.
    fn spawn(backend: &RemoteBackend, id: ListenerId) -> Self {
        let (desired, changes) = watch::channel(Desired::default());
        let (reporter, reports) = watch::channel(Report {
            version: 0,
            outcome: Ok(()),
        });
        let reconciler = Reconciler::new(backend.clone(), id);
        backend.0.lifecycle.spawn(reconciler.run(changes, reporter));
        Self { desired, reports }
    }

    /// Replaces the whole instance, and returns the new version.
    fn replace(&self, instance: Option<Arc<Instance>>) -> u64 {
        let mut version = 0;
        self.desired.send_modify(|desired| {
            desired.replace(instance);
            version = desired.version;
        });
        version
    }

    /// Edits the instance's checks, and returns the new version. Returns `None` if the listener has
    /// been deregistered.
    fn edit_checks(&self, edit: impl FnOnce(&mut Vec<Check>)) -> Option<u64> {
        let mut version = None;
        self.desired.send_if_modified(|desired| {
            if let Some(instance) = &mut desired.instance {
                edit(&mut Arc::make_mut(instance).checks);
                desired.version += 1;
                version = Some(desired.version);
            }
            version.is_some()
        });
        version
    }

    /// Waits for an attempt that includes `version`. Returns `None` if the task has stopped.
    async fn outcome_of(&self, version: u64) -> Option<Result<()>> {
        let mut reports = self.reports.clone();
        let report = reports.wait_for(|report| report.version >= version).await;
        report.ok().map(|report| report.outcome.clone())
    }
}

impl Desired {
    fn replace(&mut self, instance: Option<Arc<Instance>>) {
        self.version += 1;
        self.registered_at = self.version;
        self.instance = instance;
    }
}

impl Drop for Rollback {
    fn drop(&mut self) {
        self.channels.desired.send_if_modified(|desired| {
            let is_latest = self.version == Some(desired.registered_at);
            if is_latest {
                desired.replace(self.previous.take());
            }
            is_latest
        });
    }
}
