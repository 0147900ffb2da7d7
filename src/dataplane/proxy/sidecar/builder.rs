//! The settings of a [`Sidecar`], and its start-up.

use std::collections::HashMap;

use tokio::task::JoinSet;
use tower_layer::Layer;

use super::{
    Sidecar, config::SidecarConfig, definition::OwnRegistration, inbound::InboundProxy,
    listeners::SidecarListeners, upstream,
};
use crate::{
    dataplane::{http::service::HttpService, proxy::layers::ProxyService},
    mesh::Mesh,
    model::{Service, target::Target},
    runtime::{
        error::Result,
        lifecycle::{Lifecycle, Phase},
        watch::{Publisher, Watch},
    },
};

/// Settings for a [`Sidecar`]. Created by [`Sidecar::builder`], or by
/// [`SidecarDefinition::bind`](crate::SidecarDefinition::bind).
///
/// Each layer is applied once, so its state is shared by all connections. A layer that is added
/// later runs earlier, as in axum.
#[derive(Debug)]
#[must_use]
pub struct SidecarBuilder {
    mesh: Mesh,
    registration: Watch<Option<Service>>,
    /// What the sidecar registers when it starts, or `None` if it was registered by someone else.
    own_registration: Option<OwnRegistration>,
    inbound_layers: ProxyService,
    outbound_layers: ProxyService,
}

impl SidecarBuilder {
    pub(super) fn new(
        mesh: &Mesh,
        registration: Watch<Option<Service>>,
        own_registration: Option<OwnRegistration>,
    ) -> Self {
        Self {
            mesh: mesh.clone(),
            registration,
            own_registration,
            inbound_layers: ProxyService::BARE,
            outbound_layers: ProxyService::BARE,
        }
    }

    /// Wraps the requests from the mesh to the application in a tower layer. The layer runs after
    /// the intentions have allowed a request, which has its [`Caller`](crate::Caller) as an extension.
    ///
    /// The service must have an HTTP protocol. If its protocol later changes to `tcp`, the sidecar
    /// keeps serving HTTP, so that no caller bypasses the layer.
    pub fn inbound_layer<L>(self, layer: L) -> Self
    where
        L: Layer<ProxyService, Service: HttpService + Sync>,
    {
        Self {
            inbound_layers: self.inbound_layers.wrap(&layer),
            ..self
        }
    }

    /// Wraps the requests from the application to its upstreams in a tower layer. Each request has
    /// been [normalized](crate::normalize), and has its upstream's [`Target`] as an extension.
    /// Connections to a `tcp` upstream have no requests, and do not pass through the layer.
    pub fn outbound_layer<L>(self, layer: L) -> Self
    where
        L: Layer<ProxyService, Service: HttpService + Sync>,
    {
        Self {
            outbound_layers: self.outbound_layers.wrap(&layer),
            ..self
        }
    }

    /// Starts the sidecar.
    ///
    /// Later changes to the registration open and close listeners, and do not affect open
    /// connections. If the registration becomes invalid or is removed, the sidecar logs that and
    /// keeps its last configuration.
    ///
    /// # Errors
    ///
    /// - `NotFound` if the registration does not exist.
    /// - `Invalid` if it does not describe a proxy, or if a `tcp` service has an inbound layer.
    /// - `Conflict` if one of its ports is in use.
    /// - Otherwise the errors of [`Mesh::workload`] and [`Workload::register`](crate::Workload::register).
    pub async fn start(self) -> Result<Sidecar> {
        let Self {
            mesh,
            mut registration,
            mut own_registration,
            inbound_layers,
            outbound_layers,
        } = self;
        // `wait_for(|_| true)` returns the current registration at once, and marks it as seen.
        let config = SidecarConfig::from_registration(&*registration.wait_for(|_| true).await)?;
        let mesh = mesh.for_partition_or_own(&config.service.partition);
        let workload = mesh
            .workload(Target {
                partition: None,
                ..Target::from(&config.service)
            })
            .await?;
        workload.set_locality(config.locality.clone());
        upstream::declare_all(&workload, &config).await;
        let config = Publisher::new(config);
        let inbound = InboundProxy::new(&mesh, &workload, &config.watch(), inbound_layers).await?;
        // The HTTP connections from the application get a lifecycle with no parent, so that they
        // can outlive the workload until their responses have been sent.
        let (app_connections, stop_on_drop) = Lifecycle::new(None);
        let current_config = config.watch();
        let bound_sockets = own_registration
            .as_mut()
            .map(|own| std::mem::take(&mut own.sockets));
        let mut listeners = SidecarListeners {
            workload: workload.clone(),
            config,
            token_status: workload.token_status(),
            inbound,
            outbound_layers,
            app_connections: app_connections.clone(),
            bound_sockets: bound_sockets.unwrap_or_default(),
            accept_tasks: HashMap::new(),
        };
        listeners.reconcile().await?;
        let all_bound = Publisher::new(true);
        let ready = workload
            .readiness()
            .combine(&all_bound.watch(), |running, all_bound| {
                *running && *all_bound
            });
        let mut own_instance = None;
        if let Some(own) = own_registration {
            let is_healthy = ready.combine(&own.readiness, |sidecar, application| {
                *sidecar && *application
            });
            own_instance = Some(
                workload
                    .register_with_readiness(own.instance, Some(is_healthy))
                    .await?,
            );
        }
        let mut listeners_task = JoinSet::new();
        listeners_task.spawn(async move {
            tokio::select! {
                () = listeners.workload.lifecycle().reached(Phase::Stopped) => {}
                () = listeners.run(registration, &all_bound) => {}
            }
        });
        Ok(Sidecar {
            workload,
            config: current_config,
            ready,
            _own_instance: own_instance,
            app_connections,
            _listeners_task: listeners_task,
            _stop_on_drop: stop_on_drop,
        })
    }
}
