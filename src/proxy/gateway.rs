//! The mesh gateway.

use std::{fmt, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    io::AsyncWriteExt,
    net::{TcpStream, ToSocketAddrs},
};

use super::{
    client_hello::read_server_name,
    gateway_routes::Routes,
    gateway_tap::{Tap, Tapped},
    relay,
};
use crate::{
    base::{
        admission::{self, Admission},
        capacity::{Capacity, Place},
        clock,
        error::{Result, ResultExt, error},
        lifecycle::{Lifecycle, Owner, Phase},
        limits::Limits,
        watch::{Permit, Watch},
    },
    catalog::Catalog,
    mesh::{Mesh, Registration},
    model::{Health, HostPort, Instance, ServiceKind, address::Reach},
    net,
};

/// The door through which peers reach exported services. It runs until it is dropped.
///
/// It routes by the TLS server name and never opens TLS, so it holds no key and sees no data: the
/// service itself checks the caller. Connections for anything that is not exported are closed.
///
/// [`ClusterBuilder::gateway`](crate::ClusterBuilder::gateway) starts one with the cluster.
pub struct Gateway {
    address: SocketAddr,
    lifecycle: Lifecycle,
    ready: Watch<bool>,
    _held: (Owner, Registration, Mesh),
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

struct Shared {
    routes: Routes,
    capacity: Capacity,
    limits: Limits,
}

/// A connection that has been routed, and whose hello has been passed on.
struct Routed {
    caller: TcpStream,
    service: TcpStream,
    permit: Permit,
    _place: Place,
}

impl Gateway {
    /// A gateway for the exports of `mesh`.
    pub fn builder(mesh: &Mesh) -> GatewayBuilder {
        GatewayBuilder {
            mesh: mesh.clone(),
            catalog: mesh.parts.catalog.clone(),
            id: None,
            wan_address: None,
        }
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Whether it is accepting, for an [`Admin`](crate::Admin) port.
    pub fn readiness(&self) -> Watch<bool> {
        self.ready.clone()
    }

    /// Deregisters and stops accepting, lets open connections finish for up to `deadline`, and then
    /// closes the rest.
    pub async fn shutdown(&self, deadline: Duration) {
        self.lifecycle.shutdown(deadline).await;
    }
}

impl GatewayBuilder {
    /// Its ID in the catalog. By default that is made from its address.
    pub fn id(self, id: &str) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// The `host:port` that peers are told to dial, if that is not the address that it listens on.
    pub fn wan_address(self, address: impl fmt::Display) -> Self {
        Self { wan_address: Some(address.to_string()), ..self }
    }

    pub(crate) fn registered_in(self, catalog: Arc<dyn Catalog>) -> Self {
        Self { catalog, ..self }
    }

    /// Listens on `address`, and registers in the catalog so that peers learn of it.
    pub async fn bind(self, address: impl ToSocketAddrs) -> Result<Gateway> {
        let (listener, address) = admission::bind(address).await.context("the gateway")?;
        let instance = self.instance(address)?;
        let Self { mesh, catalog, .. } = self;
        let (lifecycle, owner) = Lifecycle::new(Some(&mesh.parts.lifecycle));
        let shared = Arc::new(Shared {
            routes: Routes::new(&mesh, lifecycle.phase()).await?,
            capacity: Capacity::new(&mesh.parts.limits),
            limits: mesh.parts.limits.clone(),
        });
        let ready = shared.routes.readiness();
        let (mut admission, tasks) = (Admission::new(listener, &shared.limits), lifecycle.clone());
        lifecycle.spawn(async move {
            let accepting = async {
                loop {
                    let routed = admission.next(|socket| shared.clone().route(socket)).await;
                    let (shared, busy, draining) =
                        (shared.clone(), tasks.busy(), tasks.reached(Phase::Draining));
                    // The permit lapses when the gateway stops, so this ends with it.
                    tokio::spawn(async move {
                        routed.relay(&shared.limits, draining).await;
                        drop(busy);
                    });
                }
            };
            tokio::select! {
                () = tasks.reached(Phase::Draining) => {}
                () = accepting => {}
            }
        });
        let registration = Registration::new(&mesh, &catalog, &lifecycle, instance).await?;
        Ok(Gateway { address, lifecycle, ready, _held: (owner, registration, mesh) })
    }

    fn instance(&self, bound: SocketAddr) -> Result<Instance> {
        let wan = self.wan_address.as_deref().map(str::parse::<HostPort>).transpose().at("wan_address")?;
        let address = HostPort::of_listener(bound).or_else(|| wan.clone());
        let address = address
            .ok_or_else(|| error!(Invalid, "peers cannot dial {bound}; give the gateway a WAN address"))?;
        let mut instance = Instance::new("mesh-gateway", address)?;
        let service = &mut instance.service;
        (service.kind, service.partition) = (ServiceKind::MeshGateway, self.mesh.parts.partition.clone());
        service.tagged_addresses.extend(wan.map(|wan| ("wan".into(), (&wan).into())));
        self.id.iter().for_each(|id| service.id.clone_from(id));
        Ok(instance.with_health(Health::Passing))
    }
}

impl Shared {
    async fn route(self: Arc<Self>, mut caller: TcpStream) -> Result<Routed> {
        let finding = async {
            let (name, hello) = read_server_name(&mut caller).await?;
            Ok((self.routes.find(&name).await?, name, hello))
        };
        let ((instances, permit), name, hello) =
            clock::within(self.limits.handshake_timeout, "the TLS hello", finding).await?;
        let place = self.capacity.take()?;
        let none = || error!(Unavailable, "{name} has no healthy instance");
        let dial = |(address, _): &(HostPort, u16)| {
            let (address, timeout) = (address.clone(), self.limits.connect_timeout);
            async move { net::dial(&address, Reach::Local, timeout).await }
        };
        let service = instances.first_success(none, dial).await;
        let mut service =
            service.inspect_err(|error| tracing::info!(%error, "the gateway cannot pass a call on"))?;
        // It fits in a new socket's buffer, so this does not wait.
        service.write_all(&hello).await.map_err(|cause| error!(Unavailable, "{name}: {cause}"))?;
        Ok(Routed { caller, service, permit, _place: place })
    }
}

impl Routed {
    async fn relay(self, limits: &Limits, draining: impl Future<Output = ()>) {
        let tap = Tap::default();
        let drained = async {
            draining.await;
            tap.finished().await;
        };
        tokio::select! {
            biased;
            reason = self.permit.revoked() => tracing::info!(%reason, "the gateway is closing a connection"),
            _ = relay(Tapped(self.caller, &tap), self.service, limits) => {}
            () = drained => {}
        }
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gateway").field("address", &self.address).finish_non_exhaustive()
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
