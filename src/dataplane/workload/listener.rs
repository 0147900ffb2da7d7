//! A workload's listening socket, and its registration in the catalog.

use std::{fmt, net::SocketAddr};

use tokio::net::{TcpListener, ToSocketAddrs};

use super::{
    Workload, authorize::ConnectionPurpose, inbound::AuthenticatedConnection, stream::InboundStream,
};
use crate::{
    dataplane::http::{service::HttpService, transport::transport},
    mesh::registration::Registration,
    model::{HostPort, Instance, InstanceKey},
    runtime::{
        accept,
        accept::HandshakeAcceptor,
        error::{Error, Result, ensure, error},
        lifecycle::{Lifecycle, Phase, StopOnDrop},
        log,
    },
};

/// Accepts mTLS connections for a workload. The listener is registered in the catalog until it is
/// dropped.
pub struct Listener {
    workload: Workload,
    address: SocketAddr,
    instance: InstanceKey,
    /// Accepts sockets and runs their handshakes. It is `None` once the workload has begun to shut
    /// down.
    acceptor: Option<HandshakeAcceptor<AuthenticatedConnection>>,
    /// The lifecycle of the listener's HTTP connections. They drain when the workload does, or when
    /// the listener is dropped.
    lifecycle: Lifecycle,
    _stop_on_drop: StopOnDrop,
    registration: Option<Registration>,
}

impl Workload {
    /// Listens on `address`, and registers that address as an instance of this service. If the
    /// catalog is read-only, nothing is registered.
    pub async fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        let (socket, bound) = accept::bind(address).await?;
        let advertised = HostPort::from_bound_address(bound).ok_or_else(|| {
            error!(
                Invalid,
                "other services cannot dial {bound}; listen on one address, or use `listen_as`"
            )
        })?;
        self.listen_as(
            socket,
            Instance::new(self.0.service.name.as_str(), advertised)?.native(),
        )
        .await
    }

    /// Listens on your `socket`, and registers `instance` for it. Use this to advertise another
    /// address, or to add tags. `instance` must be a [`native`](Instance::native) instance of this
    /// service, or a proxy for it.
    pub async fn listen_as(&self, socket: TcpListener, instance: Instance) -> Result<Listener> {
        let registration = self.register(instance).await?;
        let mut listener = self.listen_unregistered(socket, registration.instance().clone())?;
        listener.registration = Some(registration);
        Ok(listener)
    }

    /// Registers `instance` for a socket that you manage yourself, and whose connections you pass
    /// to [`accept`](Self::accept). `instance` must be a [`native`](Instance::native) instance of
    /// this service, or a proxy for it.
    pub async fn register(&self, mut instance: Instance) -> Result<Registration> {
        let mesh = &self.0.mesh;
        let service = &self.0.service;
        self.0
            .lifecycle
            .phase()
            .get()
            .ensure_before(Phase::Draining)?;
        instance.service.partition = service.partition.clone();
        instance.service.namespace = service.namespace.clone();
        ensure!(
            instance.mesh_service().as_ref() == Some(service),
            Invalid,
            "the instance is neither a native one nor a proxy of {service}"
        );
        Registration::new(mesh, mesh.catalog_part(), &self.0.lifecycle, instance).await
    }

    /// Listens on `socket` without registering, for an `instance` that has been registered
    /// elsewhere.
    pub(crate) fn listen_unregistered(
        &self,
        socket: TcpListener,
        instance: InstanceKey,
    ) -> Result<Listener> {
        self.0
            .lifecycle
            .phase()
            .get()
            .ensure_before(Phase::Draining)?;
        let (lifecycle, stop_on_drop) = Lifecycle::new(Some(&self.0.lifecycle));
        Ok(Listener {
            workload: self.clone(),
            address: accept::local_address(&socket)?,
            instance,
            acceptor: Some(HandshakeAcceptor::new(socket, self.limits())),
            lifecycle,
            _stop_on_drop: stop_on_drop,
            registration: None,
        })
    }
}

impl Listener {
    /// Returns the address that the listener is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Returns the listener's key in the catalog, with which you can [set its
    /// health](crate::CatalogHandle::set_health).
    pub fn instance(&self) -> &InstanceKey {
        &self.instance
    }

    /// Returns the next connection that the intentions allow. Denied connections are closed and
    /// logged. Fails only when the workload shuts down. This method is cancel safe.
    pub async fn accept(&mut self) -> Result<InboundStream> {
        loop {
            let connection = self.next_authenticated(|| false).await?;
            if let Some(stream) = self.admit(connection) {
                return Ok(stream);
            }
        }
    }

    /// Serves HTTP/1.1 and HTTP/2 with a tower service, such as an axum router, until the workload
    /// shuts down.
    ///
    /// Each request is authorized on its normalized path, and carries its [`Caller`](crate::Caller)
    /// as an extension. A denied request gets a 403 and never reaches the service.
    pub async fn serve_http(mut self, service: impl HttpService) {
        while let Ok(connection) = self.next_authenticated(|| true).await {
            self.spawn_http(connection, service.clone());
        }
    }

    /// Opens `connection` as a TCP stream if the intentions allow it, and logs the denial
    /// otherwise.
    pub(crate) fn admit(&self, connection: AuthenticatedConnection) -> Option<InboundStream> {
        let service = &self.workload.0.service;
        let log_denial = |error: &Error| log::limited!(info, %service, %error, "connection denied");
        self.workload
            .admit(connection, ConnectionPurpose::Tcp)
            .inspect_err(log_denial)
            .ok()
    }

    pub(crate) fn spawn_http(
        &self,
        connection: AuthenticatedConnection,
        service: impl HttpService,
    ) {
        self.workload
            .spawn_http(connection, service, self.lifecycle.reached(Phase::Draining));
    }

    /// Returns the next connection that completes its handshake. `is_http` returns whether the
    /// connection will be served as HTTP. It is called at the start of each handshake, because a
    /// sidecar's protocol can change.
    pub(crate) async fn next_authenticated(
        &mut self,
        is_http: impl Fn() -> bool,
    ) -> Result<AuthenticatedConnection> {
        if let Some(acceptor) = &mut self.acceptor {
            let handshake = |socket| {
                let workload = self.workload.clone();
                let is_http = is_http();
                async move { workload.authenticate(transport(socket), is_http).await }
            };
            tokio::select! {
                biased;
                () = self.lifecycle.reached(Phase::Draining) => {}
                connection = acceptor.next(handshake) => return Ok(connection),
            }
        }
        self.acceptor = None;
        Err(error!(Unavailable, "shutting down"))
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener")
            .field("workload", &self.workload)
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}
