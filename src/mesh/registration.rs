//! Keeps an instance in the catalog for as long as its listener is open.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::sync::{Mutex, oneshot};

use super::Mesh;
use crate::{
    model::{Instance, InstanceKey},
    parts::catalog::Catalog,
    runtime::{
        clock,
        error::{Error, Result, ResultExt, error},
        lifecycle::{Lifecycle, Phase, StopOnDrop},
    },
};

const CATALOG_WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// Keeps an instance in the catalog until this value is dropped or its workload begins to shut
/// down. Returned by [`Workload::register`](crate::Workload::register).
#[derive(Debug)]
#[must_use = "dropping it deregisters the instance"]
pub struct Registration {
    instance: InstanceKey,
    _deregister_on_drop: StopOnDrop,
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

    /// Registers `instance`. Does nothing if `catalog` is read-only, because the owner of such a
    /// catalog is responsible for listing the instance.
    pub(crate) async fn new(
        mesh: &Mesh,
        catalog: &Arc<dyn Catalog>,
        lifecycle: &Lifecycle,
        instance: Instance,
    ) -> Result<Self> {
        let (registration_scope, stop_on_drop) = Lifecycle::new(Some(lifecycle));
        let mesh = mesh.clone();
        let catalog = catalog.clone();
        let drain_guard = lifecycle.drain_guard();
        let (result_sender, result_receiver) = oneshot::channel();
        let key = instance.key();
        // This task is not spawned on the lifecycle, because it must still deregister the instance
        // after the lifecycle has stopped.
        tokio::spawn(async move {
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
            registration_scope.reached(Phase::Draining).await;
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
                _deregister_on_drop: stop_on_drop,
            })
    }
}

/// Returns whether `error` only means that the built-in catalog stopped together with its cluster.
/// Such an error needs no warning. A custom or remote catalog outlives the mesh, so a failure to
/// deregister from that kind of catalog does need a warning.
fn is_builtin_catalog_stopped(mesh: &Mesh, error: &Error) -> bool {
    *mesh.lifecycle().phase().get() == Phase::Stopped && error.is_shutdown()
}
