//! A workload's listening socket, and its registration in the catalog.
//!
//! `builder` has the optional settings, and `readiness` lets the application report whether it is
//! ready for calls. `serve` serves HTTP on a listener, and shuts down gracefully. `carriers` accepts
//! the TCP calls that share a connection.

pub(crate) mod builder;
mod carriers;
pub(crate) mod readiness;
pub(crate) mod serve;

use std::{fmt, net::SocketAddr};

use tokio::net::{TcpListener, TcpStream, ToSocketAddrs};

use self::carriers::CallQueue;
use super::{
    Workload,
    authorize::ConnectionPurpose,
    caller::SocketEnds,
    inbound::{AuthenticatedConnection, Serves},
    stream::InboundStream,
};
use crate::{
    dataplane::http::{alpn::Alpn, service::HttpService, transport::transport},
    mesh::registration::Registration,
    model::{Instance, InstanceKey},
    runtime::{
        accept,
        accept::HandshakeAcceptor,
        error::{Error, Result, ensure, error},
        lifecycle::{Lifecycle, Phase, StopOnDrop},
        log,
        watch::Watch,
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
    calls: CallQueue,
    /// The lifecycle of the listener's HTTP connections and carriers. They drain when the workload does, or when
    /// the listener is dropped.
    lifecycle: Lifecycle,
    _stop_on_drop: StopOnDrop,
    registration: Option<Registration>,
}

impl Workload {
    /// Listens on `address`, and registers that address as an instance of this service. If the
    /// catalog is read-only, nothing is registered. [`listener`](Self::listener) has more settings.
    ///
    /// # Errors
    ///
    /// Fails as [`ListenerBuilder::bind`](crate::ListenerBuilder::bind) does.
    pub async fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        self.listener().bind(address).await
    }

    /// Listens on your `socket`, and registers `instance` for it. Use this to advertise another
    /// address, or to add tags. `instance` must be a [`native`](Instance::native) instance of this
    /// service, or a proxy for it.
    ///
    /// # Errors
    ///
    /// Fails as [`register`](Self::register) does.
    pub async fn listen_as(&self, socket: TcpListener, instance: Instance) -> Result<Listener> {
        self.listen_registered(socket, self.register(instance).await?)
    }

    /// Registers `instance` for a socket that you manage yourself, and whose connections you pass
    /// to [`accept`](Self::accept). `instance` must be a [`native`](Instance::native) instance of
    /// this service, or a proxy for it.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if `instance` is malformed or is for another service, with `Denied` if
    /// the ACL token may not register it, and with `Unavailable` or `TimedOut` if the catalog
    /// cannot be reached or the workload is shutting down.
    pub async fn register(&self, instance: Instance) -> Result<Registration> {
        self.register_with_readiness(instance, None).await
    }

    /// Like [`register`](Self::register). With `readiness`, the instance is healthy only while that
    /// watch is true.
    pub(crate) async fn register_with_readiness(
        &self,
        mut instance: Instance,
        readiness: Option<Watch<bool>>,
    ) -> Result<Registration> {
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
        if let Some(locality) = instance
            .service
            .locality
            .as_ref()
            .or(instance.node.locality.as_ref())
        {
            self.set_locality(locality.clone());
        }
        Registration::new(
            mesh,
            mesh.catalog_part(),
            &self.0.lifecycle,
            instance,
            readiness,
        )
        .await
    }

    /// Listens on `socket`, and keeps `registration` for as long as the listener is open.
    fn listen_registered(
        &self,
        socket: TcpListener,
        registration: Registration,
    ) -> Result<Listener> {
        let mut listener = self.listen_unregistered(socket, registration.instance().clone())?;
        listener.registration = Some(registration);
        Ok(listener)
    }

    /// Runs the handshake on a socket that a listener has accepted.
    pub(crate) async fn authenticate_socket(
        self,
        socket: TcpStream,
        serves: Serves,
    ) -> Result<AuthenticatedConnection> {
        let socket_ends = SocketEnds::of(&socket);
        self.authenticate(transport(socket), socket_ends, serves)
            .await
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
            calls: CallQueue::new(),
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

    /// Returns the next connection that the intentions allow. Denied connections, and those
    /// over the service's limits, are closed and logged. This method is cancel safe.
    ///
    /// # Errors
    ///
    /// Fails with `Unavailable` once the workload shuts down.
    pub async fn accept(&mut self) -> Result<InboundStream> {
        loop {
            let workload = self.workload.clone();
            let handshake = |socket| {
                workload
                    .clone()
                    .authenticate_socket(socket, Serves::Streams)
            };
            let connection = self.next_authenticated(handshake, || true).await?;
            if let Some(stream) = self.admit(connection) {
                return Ok(stream);
            }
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

    /// Returns the next connection for which `handshake` succeeds, or the next call on a carrier. While
    /// `takes_calls` returns `false`, such calls are refused, so that their callers run `handshake`.
    pub(crate) async fn next_authenticated<F>(
        &mut self,
        handshake: impl Fn(TcpStream) -> F,
        takes_calls: impl Fn() -> bool,
    ) -> Result<AuthenticatedConnection>
    where
        F: Future<Output = Result<AuthenticatedConnection>> + Send + 'static,
    {
        let Self {
            workload,
            acceptor,
            calls,
            lifecycle,
            ..
        } = self;
        let draining = || lifecycle.reached(Phase::Draining);
        let next = async {
            let acceptor = acceptor.as_mut()?;
            loop {
                tokio::select! {
                    connection = acceptor.next(&handshake) => match connection.alpn {
                        Alpn::Carrier => calls.serve(workload, connection, draining()),
                        _ => return Some(connection),
                    },
                    Some(call) = calls.next() => {
                        if takes_calls() && let Some(connection) = call.accept(workload) {
                            return Some(connection);
                        }
                    }
                }
            }
        };
        tokio::select! {
            biased;
            () = draining() => {}
            next = next => if let Some(connection) = next {
                return Ok(connection);
            },
        }
        self.calls.close();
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
