//! An instance that is in the catalog for as long as its listener is open.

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

const TIMEOUT: Duration = Duration::from_secs(10);

/// Keeps an instance in the catalog until it is dropped, or its workload begins to shut down. From
/// [`Workload::register`](crate::Workload::register).
#[derive(Debug)]
#[must_use = "dropping it deregisters the instance"]
pub struct Registration {
    instance: InstanceKey,
    _open: StopOnDrop,
}

/// How many listeners hold each instance. One that is closed and at once opened again has the same
/// key, and the old one's farewell must not remove the new one.
#[derive(Default)]
pub(crate) struct Registrations(Mutex<HashMap<InstanceKey, usize>>);

impl Registration {
    /// Its key in the catalog, by which to [set its health](crate::CatalogHandle::set_health).
    pub fn instance(&self) -> &InstanceKey {
        &self.instance
    }

    /// Does nothing if `catalog` is read-only: its owner lists the instance.
    pub(crate) async fn new(
        mesh: &Mesh,
        catalog: &Arc<dyn Catalog>,
        lifecycle: &Lifecycle,
        instance: Instance,
    ) -> Result<Self> {
        let (open, owner) = Lifecycle::new(Some(lifecycle));
        let (mesh, catalog, busy) = (mesh.clone(), catalog.clone(), lifecycle.busy());
        let ((registered, outcome), key) = (oneshot::channel(), instance.key());
        // Not tied to the lifecycle, because its last step comes after that has stopped.
        tokio::spawn(async move {
            let Some(registry) = catalog.registry() else {
                return drop(registered.send(Ok(())));
            };
            let (holders, key) = (&mesh.registrations.0, instance.key());
            {
                let mut holders = holders.lock().await;
                if let Err(error) =
                    clock::within(TIMEOUT, "registering", registry.register_listener(instance))
                        .await
                {
                    return drop(registered.send(Err(error)));
                }
                *holders.entry(key.clone()).or_default() += 1;
            }
            _ = registered.send(Ok(()));
            open.reached(Phase::Draining).await;
            let mut holders = holders.lock().await;
            match holders.remove(&key) {
                Some(count @ 2..) => _ = holders.insert(key, count - 1),
                _ => {
                    match clock::within(TIMEOUT, "deregistering", registry.deregister(key)).await {
                        Err(error) if !is_own_store_stopped(&mesh, &error) => {
                            tracing::warn!(%error, "a closed listener is still in the catalog");
                        }
                        _ => {}
                    }
                }
            }
            drop(busy);
        });
        let outcome = outcome
            .await
            .unwrap_or_else(|_| Err(error!(Unavailable, "shutting down")));
        outcome
            .context("cannot register the listener")
            .map(|()| Self {
                instance: key,
                _open: owner,
            })
    }
}

/// The built-in catalog stops with its cluster. A host's or a remote one lives on, and its failures matter.
fn is_own_store_stopped(mesh: &Mesh, error: &Error) -> bool {
    *mesh.lifecycle().phase().get() == Phase::Stopped && error.is_shutdown()
}
