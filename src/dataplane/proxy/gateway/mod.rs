//! The mesh gateway.

pub(crate) mod client_hello;
mod dispatcher;
mod listeners;
mod loop_detector;
mod metered_stream;
mod partitions;
mod passthrough;
mod routes;
mod service_index;

use std::{collections::BTreeMap, fmt, net::SocketAddr, sync::Arc, time::Duration};

use tokio::net::ToSocketAddrs;

use self::{dispatcher::Dispatcher, listeners::GatewayListeners, routes::Routes};
use super::admin::with_readiness;
use crate::{
    dataplane::telemetry::meters::Meters,
    mesh::Mesh,
    model::{ConfigKey, ConfigKind, Health, HostPort, Instance, ServiceKind, metrics::Metrics},
    parts::catalog::Catalog,
    runtime::{
        accept,
        error::{Result, ResultExt, error},
        lifecycle::{Lifecycle, Phase, StopOnDrop},
        watch::Watch,
    },
};

/// The door of one partition: peers reach its exported services here, and its own services can leave
/// through it. It runs until it is dropped.
///
/// It routes by the TLS server name, and closes connections for any name that it does not know. For a `tcp`
/// service it passes TLS through. For the others it ends a peer's TLS, and names the caller to the service,
/// whose intentions decide. A `gateway-networks` entry gives it further listeners, and says which are trusted.
///
/// [`ClusterBuilder::gateway`](crate::ClusterBuilder::gateway) starts one with the cluster.
///
/// ```
/// # #[tokio::main] async fn main() -> meshpact::Result<()> {
/// # let mesh = meshpact::Cluster::builder("east").start().await?;
/// let gateway = meshpact::Gateway::builder(&mesh)
///     .wan_address("mesh.example.com:443")
///     .bind("127.0.0.1:0")
///     .await?;
/// gateway.readiness().wait_for(|ready| *ready).await;
/// # Ok(()) }
/// ```
pub struct Gateway {
    address: SocketAddr,
    lifecycle: Lifecycle,
    ready: Watch<bool>,
    metrics: Metrics,
    meters: Arc<Meters>,
    _stop_on_drop: StopOnDrop,
    _mesh: Mesh,
}

/// Settings for a [`Gateway`]. From [`Gateway::builder`].
#[must_use]
pub struct GatewayBuilder {
    mesh: Mesh,
    /// Where it registers.
    catalog: Arc<dyn Catalog>,
    id: Option<String>,
    wan_address: Option<String>,
}

impl Gateway {
    /// A gateway for the exports of `mesh`.
    pub fn builder(mesh: &Mesh) -> GatewayBuilder {
        GatewayBuilder {
            mesh: mesh.clone(),
            catalog: mesh.catalog_part().clone(),
            id: None,
            wan_address: None,
        }
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Whether it is accepting, with a valid certificate and a token that the control plane takes, for an [`Admin`](crate::Admin) port.
    pub fn readiness(&self) -> Watch<bool> {
        self.ready.clone()
    }

    /// Its figures, for that port too.
    pub fn metrics(&self) -> Metrics {
        with_readiness(self.metrics.clone(), self.readiness())
    }

    /// Deregisters and stops accepting, lets open connections finish for up to `deadline`, and then
    /// closes the rest.
    pub async fn shutdown(&self, deadline: Duration) {
        self.lifecycle.shutdown(deadline).await;
        self.meters.flush().await;
    }
}

impl GatewayBuilder {
    /// Its ID in the catalog. By default that is made from its address.
    pub fn id(self, id: &str) -> Self {
        Self {
            id: Some(id.into()),
            ..self
        }
    }

    /// The `host:port` that peers are told to dial, if that is not the address that it listens on.
    pub fn wan_address(self, address: impl fmt::Display) -> Self {
        Self {
            wan_address: Some(address.to_string()),
            ..self
        }
    }

    pub(crate) fn registered_in(self, catalog: Arc<dyn Catalog>) -> Self {
        Self { catalog, ..self }
    }

    /// Listens on `address`, and registers in the catalog so that peers learn of it.
    pub async fn bind(self, address: impl ToSocketAddrs) -> Result<Gateway> {
        let (listener, address) = accept::bind(address).await.context("the gateway")?;
        let instance = self.instance(address)?;
        let Self { mesh, catalog, .. } = self;
        let (lifecycle, stop_on_drop) = Lifecycle::new(Some(mesh.lifecycle()));
        let networks = ConfigKey::only(ConfigKind::GatewayNetworks, mesh.partition_name())?;
        let networks = mesh.config_part().entry(networks).await?;
        let routes = Routes::new(&mesh, lifecycle.phase(), &networks).await?;

        let meters = Meters::start(&mesh, &lifecycle);
        let dispatcher = Dispatcher::new(&mesh, routes, &meters, &lifecycle).await?;
        let ready = dispatcher.readiness();
        let metrics = dispatcher.metrics(&mesh);
        lifecycle.spawn(dispatcher.clone().serve(listener, true));
        let mut listeners = GatewayListeners {
            mesh: mesh.clone(),
            catalog,
            lifecycle: lifecycle.clone(),
            dispatcher,
            networks,
            instance,
            bound: address,
            listeners: BTreeMap::new(),
            registered: None,
        };
        listeners.reconcile().await?;
        let draining = lifecycle.reached(Phase::Draining);
        lifecycle.spawn(async move {
            tokio::select! {
                biased;
                () = draining => {}
                () = listeners.run() => {}
            }
        });
        Ok(Gateway {
            address,
            lifecycle,
            ready,
            metrics,
            meters,
            _stop_on_drop: stop_on_drop,
            _mesh: mesh,
        })
    }

    fn instance(&self, bound: SocketAddr) -> Result<Instance> {
        let wan = self
            .wan_address
            .as_deref()
            .map(str::parse::<HostPort>)
            .transpose()
            .at("wan_address")?;
        let address = HostPort::of_listener(bound).or_else(|| wan.clone());
        let address = address.ok_or_else(|| {
            error!(
                Invalid,
                "peers cannot dial {bound}; give the gateway a WAN address"
            )
        })?;
        let mut instance = Instance::new("mesh-gateway", address)?;
        let service = &mut instance.service;
        service.kind = ServiceKind::MeshGateway;
        service.partition = self.mesh.partition_name().clone();
        service
            .tagged_addresses
            .extend(wan.map(|wan| ("wan".into(), (&wan).into())));
        if let Some(id) = &self.id {
            service.id.clone_from(id);
        }
        Ok(instance.with_health(Health::Passing))
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gateway")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for GatewayBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GatewayBuilder")
            .field("id", &self.id)
            .field("wan_address", &self.wan_address)
            .finish_non_exhaustive()
    }
}
