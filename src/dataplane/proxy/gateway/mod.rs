//! The mesh gateway. This file has its public API.
//!
//! `listeners` keeps the gateway's sockets and its catalog registration current. For each
//! connection, `dispatcher` reads the server name with `client_hello` and looks up that name's
//! route in `routes`. The dispatcher then either terminates TLS and forwards HTTP requests, or
//! hands the connection to `passthrough`, which relays its bytes. For a passed-through connection,
//! `loop_detector` checks that it has not looped back to this gateway, and `metered_stream` counts
//! its bytes.
//!
//! `routes` looks services up in the `service_index`, and gets the exports of other partitions from
//! `partitions`. `preload` keeps the instances behind the routes loaded.
//!
//! `tunnel` connects a gateway that dials out with the gateways of its peers.

pub(crate) mod client_hello;
mod dispatcher;
mod listeners;
mod loop_detector;
mod metered_stream;
mod partitions;
mod passthrough;
mod preload;
mod routes;
mod service_index;
mod tunnel;

use std::{collections::BTreeMap, fmt, net::SocketAddr, sync::Arc, time::Duration};

use tokio::net::ToSocketAddrs;
use tower_layer::Layer;

use self::{
    dispatcher::Dispatcher, listeners::GatewayListeners, routes::Routes,
    tunnel::status::TunnelStatus,
};
use super::{admin::with_readiness, layers::ProxyService};
use crate::{
    dataplane::{http::service::HttpService, telemetry::meters::Meters},
    mesh::Mesh,
    model::{
        ConfigKey, ConfigKind, Health, HostPort, Instance, ServiceKind, metrics::Metrics,
        tunnel::TunnelRole,
    },
    parts::catalog::Catalog,
    runtime::{
        accept,
        error::{Result, ResultExt, ensure, error},
        lifecycle::{Lifecycle, Phase, StopOnDrop},
        watch::Watch,
    },
};

/// The mesh gateway of one partition. Peers reach the partition's exported services through it, and
/// the partition's own services can send their outbound traffic through it. It runs until it is
/// dropped.
///
/// The gateway routes by TLS server name, and closes connections for names that it does not know.
/// For a `tcp` service it passes TLS through. For other protocols it terminates a peer's TLS and
/// forwards the caller's identity to the service, which checks its intentions. A `gateway-networks`
/// entry gives the gateway additional listeners, and says which networks are trusted.
///
/// [`ClusterBuilder::gateway`](crate::ClusterBuilder::gateway) starts a gateway together with the
/// cluster.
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

/// Settings for a [`Gateway`]. Created by [`Gateway::builder`].
#[must_use]
pub struct GatewayBuilder {
    mesh: Mesh,
    /// The catalog in which the gateway registers.
    catalog: Arc<dyn Catalog>,
    id: Option<String>,
    wan_address: Option<String>,
    role: TunnelRole,
    layers: ProxyService,
}

impl Gateway {
    /// Returns a builder for a gateway that serves the exports of `mesh`.
    pub fn builder(mesh: &Mesh) -> GatewayBuilder {
        GatewayBuilder {
            mesh: mesh.clone(),
            catalog: mesh.catalog_part().clone(),
            id: None,
            wan_address: None,
            role: TunnelRole::Accepts,
            layers: ProxyService::BARE,
        }
    }

    /// Returns the address that the gateway's main listener is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Returns whether the gateway is ready, for an [`Admin`](crate::Admin) port. The gateway is
    /// ready while it is accepting connections, its certificate is valid, and the control plane
    /// accepts its ACL token.
    pub fn readiness(&self) -> Watch<bool> {
        self.ready.clone()
    }

    /// Returns the gateway's metrics, for an [`Admin`](crate::Admin) port.
    pub fn metrics(&self) -> Metrics {
        with_readiness(self.metrics.clone(), self.readiness())
    }

    /// Deregisters the gateway and stops accepting connections, lets open connections finish for up
    /// to `deadline`, and then closes the connections that remain.
    pub async fn shutdown(&self, deadline: Duration) {
        self.lifecycle.shutdown(deadline).await;
        self.meters.flush().await;
    }
}

impl GatewayBuilder {
    /// Sets the gateway's service ID in the catalog. By default the ID is derived from its address.
    pub fn id(self, id: &str) -> Self {
        Self {
            id: Some(id.into()),
            ..self
        }
    }

    /// Sets the `host:port` that peers are told to dial, if that differs from the address that the
    /// gateway listens on.
    pub fn wan_address(self, address: impl fmt::Display) -> Self {
        Self {
            wan_address: Some(address.to_string()),
            ..self
        }
    }

    /// Makes the gateway dial out, for a cluster that its peers cannot connect to, such as one behind a
    /// NAT. The gateway keeps a tunnel open to each gateway of each peer, and the peer's calls come back
    /// through those tunnels. Exports and intentions decide as they do for any other gateway.
    ///
    /// Peers are not told the gateway's address, so [`bind`](Self::bind) it to a private or loopback
    /// address, which serves this cluster's own outgoing calls. A peer needs a meshpact gateway of its own.
    /// [`Peering::tunnels`](crate::Peering::tunnels) lists the open tunnels.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// # let mesh = meshpact::Cluster::builder("shop").start().await?;
    /// let gateway = meshpact::Gateway::builder(&mesh).dial_out().bind("127.0.0.1:0").await?;
    /// # Ok(()) }
    /// ```
    pub fn dial_out(self) -> Self {
        Self {
            role: TunnelRole::DialsOut,
            ..self
        }
    }

    /// Wraps the HTTP requests that peers send to exported services in a tower layer. A layer that
    /// is added later runs earlier.
    ///
    /// Each request has its authenticated [`Caller`](crate::Caller) and its [`Target`](crate::Target)
    /// as extensions. The service checks its intentions afterwards.
    ///
    /// These are the only requests that a gateway can read. Calls to `tcp` services, and this
    /// cluster's outbound calls, pass through it encrypted, so no layer sees them.
    pub fn inbound_layer<L>(self, layer: L) -> Self
    where
        L: Layer<ProxyService, Service: HttpService + Sync>,
    {
        Self {
            layers: self.layers.wrap(&layer),
            ..self
        }
    }

    /// Registers the gateway in `catalog` instead of the mesh's catalog.
    pub(crate) fn with_catalog(self, catalog: Arc<dyn Catalog>) -> Self {
        Self { catalog, ..self }
    }

    /// Listens on `address`, and registers the gateway in the catalog so that peers learn of it.
    ///
    /// # Errors
    ///
    /// Fails with `Conflict` if the address is in use, with `Invalid` if it cannot be bound or
    /// peers could not dial it, with `Denied` if the ACL token lacks a permission, and with
    /// `Unavailable` if the control plane cannot be reached. A gateway that dials out fails with
    /// `Unsupported` on a Consul agent or a read-only catalog, and with `Invalid` if it has a WAN address.
    pub async fn bind(self, address: impl ToSocketAddrs) -> Result<Gateway> {
        let (listener, address) = accept::bind(address).await.context("the gateway")?;
        let mut instance = self.instance(address)?;
        let Self {
            mesh,
            catalog,
            role,
            layers,
            ..
        } = self;
        let (lifecycle, stop_on_drop) = Lifecycle::new(Some(mesh.lifecycle()));
        let networks = ConfigKey::singleton(ConfigKind::GatewayNetworks, mesh.partition_name())?;
        let networks = mesh.config_part().entry(networks).await?;
        let routes = Routes::new(&mesh, &lifecycle, &networks, role).await?;

        let meters = Meters::start(&mesh, &lifecycle);
        let tunnel_status = Arc::new(TunnelStatus::default());
        let dispatcher =
            Dispatcher::new(&mesh, routes, layers, &meters, &tunnel_status, &lifecycle).await?;
        if role == TunnelRole::DialsOut {
            tunnel::dial::start(&mesh, &dispatcher, &tunnel_status, &lifecycle).await?;
        }
        // A tunnel's handshake needs the gateway's own certificate.
        if dispatcher.workload.is_ok() {
            role.write_to(&mut instance);
        }
        let ready = dispatcher.readiness();
        let status = tunnel_status.clone();
        let metrics = dispatcher
            .metrics(&mesh)
            .with_collector(move |out| status.encode_metrics(out));
        let is_main_listener = true;
        lifecycle.spawn(dispatcher.clone().serve(listener, is_main_listener));
        let mut listeners = GatewayListeners {
            mesh: mesh.clone(),
            catalog,
            lifecycle: lifecycle.clone(),
            dispatcher,
            networks,
            instance,
            bind_address: address,
            listeners: BTreeMap::new(),
            tunnel_status,
            registration: None,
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

    /// Builds the catalog entry for a gateway that listens on `bound`.
    fn instance(&self, bound: SocketAddr) -> Result<Instance> {
        let wan = self
            .wan_address
            .as_deref()
            .map(str::parse::<HostPort>)
            .transpose()
            .at("wan_address")?;
        if self.role == TunnelRole::DialsOut {
            ensure!(
                self.catalog.registry().is_some(),
                Unsupported,
                "a gateway that dials out must register itself, and this mesh's catalog is read-only"
            );
            ensure!(
                wan.is_none(),
                Invalid.at("wan_address"),
                "a gateway that dials out is not dialed by peers, and so takes no WAN address"
            );
            ensure!(
                !bound.ip().is_unspecified(),
                Invalid,
                "a gateway that dials out must not listen on every interface; replace {bound} with a \
                 private or loopback address"
            );
        }
        // A wildcard address such as `0.0.0.0` cannot be dialed, so register the WAN address then.
        let address = HostPort::from_bound_address(bound).or_else(|| wan.clone());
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
            .field("role", &self.role)
            .finish_non_exhaustive()
    }
}
