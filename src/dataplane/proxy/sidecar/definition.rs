//! Describes a sidecar in code, for a host program that has no registration to follow.

use std::{collections::HashMap, fmt};

use tokio::net::{TcpListener, ToSocketAddrs};

use super::{Sidecar, builder::SidecarBuilder};
use crate::{
    mesh::Mesh,
    model::{HostPort, Instance, Proxy, ServiceKind, Upstream, target::Target},
    runtime::{
        accept,
        error::{Result, ResultExt, error},
        watch::Watch,
    },
};

/// The application and the upstreams of a sidecar that registers itself. Created by
/// [`Sidecar::define`].
#[derive(Debug)]
#[must_use]
pub struct SidecarDefinition {
    mesh: Mesh,
    service: Target,
    application: Option<String>,
    upstreams: Vec<(Target, String)>,
    readiness: Watch<bool>,
}

/// What a sidecar that registers itself has prepared before it starts.
#[derive(Debug)]
pub(super) struct OwnRegistration {
    pub(super) instance: Instance,
    /// Whether the application is ready.
    pub(super) readiness: Watch<bool>,
    /// The sidecar's sockets, by address. They are bound early, so that a port may be given as 0.
    pub(super) sockets: HashMap<HostPort, TcpListener>,
}

impl Sidecar {
    /// Begins to describe a sidecar for `service`. Such a sidecar registers itself as
    /// `<service>-sidecar-proxy` when it starts, and deregisters when it shuts down.
    pub fn define(mesh: &Mesh, service: impl Into<Target>) -> SidecarDefinition {
        SidecarDefinition {
            mesh: mesh.clone(),
            service: service.into(),
            application: None,
            upstreams: Vec::new(),
            readiness: Watch::fixed(true),
        }
    }
}

impl SidecarDefinition {
    /// Sets the `host:port` at which the application listens. Leave it out for an application that
    /// only makes calls.
    pub fn application(self, address: impl fmt::Display) -> Self {
        Self {
            application: Some(address.to_string()),
            ..self
        }
    }

    /// Lets the application reach `target` at the local `address`. Whoever can connect to that address
    /// calls as this service, so use a loopback address. With the port 0, a free port is chosen, which
    /// [`Sidecar::upstream_addr`] returns.
    pub fn upstream(mut self, target: impl Into<Target>, address: impl fmt::Display) -> Self {
        self.upstreams.push((target.into(), address.to_string()));
        self
    }

    /// Makes the sidecar healthy only while `readiness` is true. The sidecar does not probe the
    /// application itself.
    pub fn readiness(self, readiness: impl Into<Watch<bool>>) -> Self {
        Self {
            readiness: readiness.into(),
            ..self
        }
    }

    /// Binds the upstreams' ports, and the mesh port at `address`, which other services dial. Returns
    /// the builder with which to add layers and start the sidecar.
    ///
    /// # Errors
    ///
    /// Fails with `Conflict` if a port is in use, and with `Invalid` if a name or an address is
    /// malformed, or if an address is a wildcard such as `0.0.0.0`.
    pub async fn bind(self, address: impl ToSocketAddrs) -> Result<SidecarBuilder> {
        let service = self.mesh.local_key(&self.service)?;
        let mut sockets = HashMap::new();
        let mut proxy = Proxy::new(service.name.clone());
        if let Some(application) = &self.application {
            let application: HostPort = application.parse().at("application")?;
            proxy.local_service_address = application.host().into();
            proxy.local_service_port = application.port();
        }
        for (target, address) in &self.upstreams {
            target.check_mesh_name().at("upstream")?;
            let key = target.key(&service.partition).at("upstream")?;
            let address = bind_into(&mut sockets, address).await.at("upstream")?;
            let mut upstream = Upstream::new(key.name, address.port());
            upstream.local_bind_address = address.host().into();
            upstream.destination_namespace = Some(key.namespace);
            upstream.destination_partition = Some(key.partition).filter(|_| key.peer.is_none());
            upstream.destination_peer = key.peer;
            proxy.upstreams.push(upstream);
        }
        let address = bind_into(&mut sockets, address).await?;
        let mut instance = Instance::new(&format!("{}-sidecar-proxy", service.name), address)?;
        instance.service.kind = ServiceKind::ConnectProxy;
        instance.service.namespace = service.namespace;
        instance.service.partition = service.partition;
        instance.service.proxy = Some(proxy.into());
        let registration = Watch::fixed(Some(instance.service.clone()));
        let own_registration = OwnRegistration {
            instance,
            readiness: self.readiness,
            sockets,
        };
        Ok(SidecarBuilder::new(
            &self.mesh,
            registration,
            Some(own_registration),
        ))
    }
}

/// Binds `address`, adds the socket to `sockets`, and returns the address that it is bound to.
async fn bind_into(
    sockets: &mut HashMap<HostPort, TcpListener>,
    address: impl ToSocketAddrs,
) -> Result<HostPort> {
    let (socket, bound) = accept::bind(address).await?;
    let address = HostPort::from_bound_address(bound)
        .ok_or_else(|| error!(Invalid, "{bound} cannot be dialed; listen on one address"))?;
    sockets.insert(address.clone(), socket);
    Ok(address)
}
