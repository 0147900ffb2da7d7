//! Keeps an instance in the catalog for as long as its listener is open.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, oneshot},
    task::JoinHandle,
};

use super::Mesh;
use crate::{
    model::{Check, Health, Instance, InstanceKey},
    parts::catalog::{Catalog, Registry},
    runtime::{
        backoff::Backoff,
        clock,
        error::{Error, Result, ResultExt, error},
        lifecycle::{Lifecycle, Phase, StopOnDrop},
        log,
        watch::Watch,
    },
};

const CATALOG_WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// Keeps an instance in the catalog until this value is dropped or its workload begins to shut
/// down. Returned by [`Workload::register`](crate::Workload::register).
#[derive(Debug)]
#[must_use = "dropping it deregisters the instance"]
pub struct Registration {
    instance: InstanceKey,
    deregister_on_drop: StopOnDrop,
    /// The task that registers the instance, and ends when it has deregistered it.
    task: JoinHandle<()>,
}

/// Counts the live registrations of each instance, so that only the last one to end deregisters the
/// instance. A listener that is closed and immediately reopened has the same key, and the old
/// listener's deregistration must not remove the new listener from the catalog.
#[derive(Default)]
pub(crate) struct Registrations(Mutex<HashMap<InstanceKey, usize>>);

impl Registration {
    /// Returns the instance's key in the catalog, which you need to [set its
    /// health](crate::CatalogHandle::set_health).
    pub fn instance(&self) -> &InstanceKey {
        &self.instance
    }

    /// Deregisters the instance as dropping this value does, and waits until the catalog has been
    /// changed, or has failed to respond for 10 s.
    pub async fn deregister(self) {
        drop(self.deregister_on_drop);
        _ = self.task.await;
    }

    /// Registers `instance`. Does nothing if `catalog` is read-only, because the owner of such a
    /// catalog is responsible for listing the instance.
    ///
    /// With `readiness`, the instance gets a check that passes only while that watch is true.
    pub(crate) async fn new(
        mesh: &Mesh,
        catalog: &Arc<dyn Catalog>,
        lifecycle: &Lifecycle,
        mut instance: Instance,
        readiness: Option<Watch<bool>>,
    ) -> Result<Self> {
        let readiness = readiness.map(ReadinessCheck::new);
        if let Some(readiness) = &readiness {
            instance.checks.push(readiness.check(&instance.service.id));
        }
        let (registration_scope, stop_on_drop) = Lifecycle::new(Some(lifecycle));
        let mesh = mesh.clone();
        let catalog = catalog.clone();
        let drain_guard = lifecycle.drain_guard();
        let (result_sender, result_receiver) = oneshot::channel();
        let key = instance.key();
        // This task is not spawned on the lifecycle, because it must still deregister the instance
        // after the lifecycle has stopped.
        let task = tokio::spawn(async move {
            let Some(registry) = catalog.registry() else {
                _ = result_sender.send(Ok(()));
                return;
            };
            let listener_counts = &mesh.registrations.0;
            let key = instance.key();
            {
                let mut listener_counts = listener_counts.lock().await;
                if let Err(error) = clock::with_timeout(
                    CATALOG_WRITE_TIMEOUT,
                    "registering",
                    registry.register_listener(instance),
                )
                .await
                {
                    _ = result_sender.send(Err(error));
                    return;
                }
                *listener_counts.entry(key.clone()).or_default() += 1;
            }
            _ = result_sender.send(Ok(()));
            let draining = registration_scope.reached(Phase::Draining);
            match readiness {
                Some(readiness) => tokio::select! {
                    biased;
                    () = draining => {}
                    () = readiness.keep_stored(registry, &key) => {}
                },
                None => draining.await,
            }
            let mut listener_counts = listener_counts.lock().await;
            match listener_counts.remove(&key) {
                Some(count @ 2..) => _ = listener_counts.insert(key, count - 1),
                _ => {
                    match clock::with_timeout(
                        CATALOG_WRITE_TIMEOUT,
                        "deregistering",
                        registry.deregister(key),
                    )
                    .await
                    {
                        Err(error) if !is_builtin_catalog_stopped(&mesh, &error) => {
                            tracing::warn!(%error, "a closed listener is still in the catalog");
                        }
                        _ => {}
                    }
                }
            }
            drop(drain_guard);
        });
        let outcome = result_receiver
            .await
            .unwrap_or_else(|_| Err(error!(Unavailable, "shutting down")));
        outcome
            .context("cannot register the listener")
            .map(|()| Self {
                instance: key,
                deregister_on_drop: stop_on_drop,
                task,
            })
    }
}

/// The health check that follows an application's readiness.
struct ReadinessCheck {
    readiness: Watch<bool>,
    /// The value that was last sent to the catalog.
    is_ready: bool,
}

impl ReadinessCheck {
    fn new(readiness: Watch<bool>) -> Self {
        let is_ready = *readiness.get();
        Self {
            readiness,
            is_ready,
        }
    }

    fn check(&self, service_id: &str) -> Check {
        let (status, output) = if self.is_ready {
            (Health::Passing, "The application is ready")
        } else {
            (Health::Critical, "The application is not ready")
        };
        Check {
            id: format!("service:{service_id}:ready"),
            name: "Readiness".into(),
            output: output.into(),
            ..Check::for_service(service_id, status)
        }
    }

    /// Writes each change of the readiness to `registry`, and retries until the latest value has
    /// been stored. Never returns.
    async fn keep_stored(mut self, registry: &dyn Registry, instance: &InstanceKey) {
        loop {
            let stored = self.is_ready;
            self.readiness
                .wait_for(|is_ready| *is_ready != stored)
                .await;
            let mut backoff = Backoff::NEARBY;
            loop {
                self.is_ready = *self.readiness.get();
                let writing = registry.set_check(instance.clone(), self.check(&instance.id));
                match clock::with_timeout(CATALOG_WRITE_TIMEOUT, "setting a check", writing).await {
                    Ok(()) => break,
                    Err(error) => {
                        log::limited!(warn, %error, "cannot store a listener's readiness")
                    }
                }
                backoff.wait().await;
            }
        }
    }
}

/// Returns whether `error` only means that the built-in catalog stopped together with its cluster.
/// Such an error needs no warning. A custom or remote catalog outlives the mesh, so a failure to
/// deregister from that kind of catalog does need a warning.
fn is_builtin_catalog_stopped(mesh: &Mesh, error: &Error) -> bool {
    *mesh.lifecycle().phase().get() == Phase::Stopped && error.is_shutdown()
}
