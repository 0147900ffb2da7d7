//! Accepts a gateway's connections and dispatches each by its TLS server name. A connection is
//! either passed through as bytes, or has its TLS terminated so that its HTTP requests can be
//! forwarded. A connection arrives either at a listener, or as a call in a tunnel.

use std::{
    net::IpAddr,
    sync::{Arc, OnceLock},
};

use futures_util::future::OptionFuture;
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::{
    client_hello::read_server_name,
    loop_detector::LoopDetector,
    passthrough::PassthroughConnection,
    routes::{ConnectionInfo, GatewayRoute, Origin, Routes},
    tunnel::{
        accept::{AcceptedTunnel, InboundTunnels},
        status::TunnelStatus,
    },
};
use crate::{
    dataplane::{
        http::transport::transport,
        proxy::{
            forwarder::{Forwarder, NextHop},
            layers::ProxyService,
        },
        routing::table::CallerKind,
        telemetry::{meters::Meters, recorder::ConnectionRecorder},
        workload::{
            Workload,
            caller::SocketEnds,
            inbound::{AuthenticatedConnection, Serves},
            upstream::{Upstreams, passthrough::NextHopConnection},
        },
    },
    mesh::{Mesh, dialer::Dialer},
    model::{
        Partition, PeerName, Scope, ServiceKey,
        metrics::Metrics,
        target::Target,
        traffic::edge::{Observer, unknown_placeholder},
    },
    parts::{connector::Socket, peering_streams::StreamRoute},
    runtime::{
        accept::HandshakeAcceptor,
        capacity::Capacity,
        clock,
        error::{ErrorKind, Result, ensure, error},
        lifecycle::{Lifecycle, Phase},
        limits::Limits,
        log,
        prefixed_io::PrefixedIo,
        round_robin::RoundRobin,
        watch::{Permit, Watch},
    },
};

/// How many addresses of a peering port (the gRPC port on which a cluster's servers accept peering
/// streams) are tried for one connection.
const MAX_PEERING_PORT_ATTEMPTS: usize = 4;

/// Routes and serves the connections of all of one gateway's listeners.
pub(super) struct Dispatcher {
    routes: Routes,
    /// The upstreams for peers' TCP connections to exported services.
    ingress_upstreams: Arc<Upstreams>,
    /// The upstreams for connections from inside the cluster, whose callers have already run the
    /// discovery chain.
    relay_upstreams: Arc<Upstreams>,
    /// The gateway's own identity, which it needs to terminate TLS. The field holds an error if the
    /// control plane cannot issue a gateway certificate, which is the case with a Consul agent.
    pub(super) workload: Result<Workload>,
    /// The tunnels that peers have opened to this gateway.
    tunnels: Arc<InboundTunnels>,
    layers: ProxyService,
    meters: Arc<Meters>,
    partition: Partition,
    dialer: Dialer,
    /// The connection limit, shared by passed-through and terminated connections.
    capacity: Capacity,
    cpu: Arc<RoundRobin>,
    loop_detector: LoopDetector,
    limits: Limits,
    lifecycle: Lifecycle,
}

/// A connection that has been routed and is ready to be served.
pub(super) enum AcceptedConnection {
    Passthrough(PassthroughConnection),
    Terminated(AuthenticatedConnection, Forwarder),
    Tunnel(AcceptedTunnel),
}

impl Dispatcher {
    pub(super) async fn new(
        mesh: &Mesh,
        routes: Routes,
        layers: ProxyService,
        meters: &Arc<Meters>,
        tunnel_status: &Arc<TunnelStatus>,
        lifecycle: &Lifecycle,
    ) -> Result<Arc<Self>> {
        let roots = mesh.identity().roots().await?.get();
        let bundles = mesh.peerings().bundles().await?;
        let upstreams =
            |caller_kind| Upstreams::new(mesh, &roots, &bundles, caller_kind, lifecycle);
        let workload = match mesh.gateway_workload(meters, lifecycle).await {
            Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
            workload => workload,
        };
        let this = Arc::new(Self {
            routes,
            ingress_upstreams: upstreams(CallerKind::GatewayIngress),
            relay_upstreams: upstreams(CallerKind::GatewayRelay),
            workload,
            tunnels: InboundTunnels::new(mesh, tunnel_status, lifecycle),
            layers,
            meters: meters.clone(),
            partition: mesh.partition_name().clone(),
            dialer: mesh.dialer().clone(),
            capacity: Capacity::new("gateway", mesh.limits(), &meters.shed),
            cpu: mesh.caller_budget().cpu.clone(),
            loop_detector: LoopDetector::new(),
            limits: mesh.limits().clone(),
            lifecycle: lifecycle.clone(),
        });
        // Release the route tables and connections of services that stop being exported.
        let dispatcher = this.clone();
        lifecycle.spawn(async move {
            let http_upstreams = dispatcher.workload.iter().map(Workload::upstreams);
            let upstreams: Vec<_> = http_upstreams
                .chain([&dispatcher.ingress_upstreams])
                .map(Arc::as_ref)
                .collect();
            dispatcher.routes.evict_unexported(&upstreams).await;
        });
        Ok(this)
    }

    /// Watches whether both the routes and the gateway's workload, if it has one, are ready.
    pub(super) fn readiness(&self) -> Watch<bool> {
        let identity = self
            .workload
            .as_ref()
            .map_or_else(|_| Watch::fixed(true), Workload::readiness);
        self.routes
            .readiness()
            .combine(&identity, |routes, identity| *routes && *identity)
    }

    pub(super) fn metrics(&self, mesh: &Mesh) -> Metrics {
        let without_identity = |_| self.meters.add_to(Metrics::new(|_| {}), mesh.datacenter());
        self.workload
            .as_ref()
            .map_or_else(without_identity, Workload::metrics)
    }

    /// Accepts connections on `listener` until the gateway drains. `is_main` is true for the
    /// listener on the gateway's bind address, and false for the additional listeners of
    /// `gateway-networks`.
    pub(super) async fn serve(self: Arc<Self>, listener: TcpListener, is_main: bool) {
        let mut acceptor = HandshakeAcceptor::new(listener, &self.limits);
        let accepting = async {
            loop {
                let admit = |socket| self.clone().admit_socket(socket, is_main);
                self.start(acceptor.next(admit).await);
            }
        };
        tokio::select! {
            () = self.lifecycle.reached(Phase::Draining) => {}
            () = accepting => {}
        }
    }

    /// Serves `connection` in a task of its own.
    pub(super) fn start(self: &Arc<Self>, connection: AcceptedConnection) {
        let draining = self.lifecycle.reached(Phase::Draining);
        match connection {
            AcceptedConnection::Terminated(connection, forwarder) => {
                let workload = forwarder.workload.clone();
                workload.spawn_http(connection, forwarder, draining);
            }
            AcceptedConnection::Tunnel(tunnel) => {
                self.lifecycle.spawn(tunnel.offer_until(draining))
            }
            AcceptedConnection::Passthrough(connection) => {
                let this = self.clone();
                let drain_guard = self.lifecycle.drain_guard();
                // Anyone can hold a connection slot by sending a ClientHello. So once half the slots
                // are in use, a new connection runs as if the gateway were already draining: it is
                // closed when the next hop has closed its side and the caller is silent. An empty
                // `OptionFuture` resolves at once.
                let is_half_full = self.capacity.in_use() > self.limits.max_connections / 2;
                let draining = OptionFuture::from((!is_half_full).then_some(draining));
                // The task need not be spawned on the lifecycle: the route's permit is revoked when
                // the gateway stops, which ends the task.
                tokio::spawn(async move {
                    connection
                        .run(&this.limits, &this.lifecycle, draining)
                        .await;
                    drop(drain_guard);
                });
            }
        }
    }

    async fn admit_socket(
        self: Arc<Self>,
        socket: TcpStream,
        is_main: bool,
    ) -> Result<AcceptedConnection> {
        let ends = SocketEnds::of(&socket);
        let ends = ends.ok_or_else(|| error!(Unavailable, "the client has disconnected"))?;
        let origin = Origin::Listener(ConnectionInfo { ends, is_main });
        self.admit(Box::new(socket), origin).await
    }

    /// Reads the ClientHello, finds and authorizes its route, and then either terminates TLS or
    /// connects to the next hop.
    pub(super) async fn admit(
        &self,
        mut caller: Box<dyn Socket>,
        origin: Origin,
    ) -> Result<AcceptedConnection> {
        let socket_ends = origin.socket_ends();
        let source_ip = socket_ends.map(|ends| ends.remote.ip());
        let routing = async {
            let (name, hello) = read_server_name(&mut caller).await?;
            Ok((self.routes.find(&name, origin).await?, hello))
        };
        let (authorized_route, hello) =
            clock::with_timeout(self.limits.handshake_timeout, "the TLS hello", routing).await?;
        if let (GatewayRoute::Tunnel, Some(ends)) = (&authorized_route.route, socket_ends) {
            let io = Box::new(PrefixedIo {
                prefix: hello.into(),
                io: transport(caller),
                _guard: (),
            });
            let workload = self.workload.clone()?;
            let permit = authorized_route.permit;
            let accepting = self
                .tunnels
                .accept(&workload, io, ends, permit, &self.capacity);
            return Box::pin(accepting).await.map(AcceptedConnection::Tunnel);
        }
        if let GatewayRoute::Export {
            service,
            consumer,
            protocol,
        } = &authorized_route.route
            && protocol.is_http_like()
        {
            return Box::pin(self.terminate(
                caller,
                socket_ends,
                hello,
                service,
                consumer,
                authorized_route.permit,
            ))
            .await;
        }
        let loop_guard = self.loop_detector.enter(&hello);
        let loop_guard = loop_guard.inspect_err(
            |error| log::limited!(info, %error, "the gateway closed a connection that loops"),
        )?;
        // The caller's identity is inside the TLS session, so its address has to stand for it. Anyone
        // can name a peer in a ClientHello, so the group is not that of the peer's proven callers.
        let group = ("unproven", authorized_route.route.consumer());
        let slot = self.capacity.try_acquire_for(group, source_ip)?;
        let pacer = self.cpu.io_pacer(group, source_ip);
        let dial_result = Box::pin(self.dial(&authorized_route.route, &hello, source_ip)).await;
        let mut recorder = self.passthrough_recorder(&authorized_route.route);
        if let Some(recorder) = &mut recorder {
            recorder.record_read(hello.len());
        }
        let next_hop = dial_result.inspect_err(|error| {
            log::limited!(info, %error, "the gateway cannot connect to the next hop");
            if let Some(recorder) = &mut recorder {
                recorder.fail(error);
            }
        })?;
        let replying = write_first_bytes(&mut caller, &next_hop.reply);
        clock::with_timeout(self.limits.handshake_timeout, "the TLS handshake", replying).await?;
        if let Some(recorder) = &mut recorder {
            recorder.record_written(next_hop.reply.len());
        }
        Ok(AcceptedConnection::Passthrough(PassthroughConnection {
            caller,
            upstream: next_hop.socket,
            authorized_route,
            recorder,
            pacer,
            _slot: slot,
            _loop_guard: loop_guard,
            _load: next_hop.load,
        }))
    }

    /// Starts recording a passed-through connection, unless it is a peering stream. The source is
    /// recorded as unknown, because the caller's identity is inside the TLS session.
    fn passthrough_recorder(&self, route: &GatewayRoute) -> Option<ConnectionRecorder> {
        let (peer, destination) = match route {
            GatewayRoute::Export {
                service, consumer, ..
            } => (Some(consumer.clone()), service),
            GatewayRoute::Internal { service, .. }
            | GatewayRoute::Import(service)
            | GatewayRoute::OtherPartition(service) => (None, service),
            GatewayRoute::PeeringStream(_) | GatewayRoute::Tunnel => return None,
        };
        let source = unknown_placeholder(&Scope::new(self.partition.clone(), peer));
        Some(ConnectionRecorder::new(self.meters.meter(
            Observer::Gateway,
            &source,
            destination,
        )))
    }

    /// Completes the TLS handshake as the gateway, and checks that the caller belongs to
    /// `consumer`, the peer that the server name says the service is exported to.
    async fn terminate(
        &self,
        socket: Box<dyn Socket>,
        socket_ends: Option<SocketEnds>,
        hello: Vec<u8>,
        service: &ServiceKey,
        consumer: &PeerName,
        permit: Permit,
    ) -> Result<AcceptedConnection> {
        let workload = self.workload.clone()?;
        // The connection slot is taken only after the caller has authenticated. The stream holds
        // this cell, so the slot is released when the stream closes.
        let slot = Arc::new(OnceLock::new());
        let io = PrefixedIo {
            prefix: hello.into(),
            io: socket,
            _guard: slot.clone(),
        };
        let mut connection = workload
            .authenticate(Box::new(io), socket_ends, Serves::Http)
            .await?;
        let caller = &connection.caller;
        ensure!(
            caller.peer() == Some(consumer),
            Denied,
            "{caller} has asked for the export of {service} to {consumer}, but is not in that peer"
        );
        _ = slot.set(
            self.capacity
                .try_acquire_for(Some(consumer), caller.key())?,
        );
        let next_hop = NextHop::Export(service.into(), caller.gateway_xfcc(workload.id())?);
        connection.recorder = Some(ConnectionRecorder::new(self.meters.meter(
            Observer::Gateway,
            caller.key(),
            service,
        )));
        connection.extra_permit = Some(permit);
        Ok(AcceptedConnection::Terminated(
            connection,
            Forwarder::new(workload, next_hop, self.layers.clone()),
        ))
    }

    /// Connects to the next hop of a passed-through connection, and sends it the caller's `hello`.
    async fn dial(
        &self,
        route: &GatewayRoute,
        hello: &[u8],
        source_ip: Option<IpAddr>,
    ) -> Result<NextHopConnection> {
        let target = match route {
            GatewayRoute::Export { service, .. } => {
                let upstreams = &self.ingress_upstreams;
                return upstreams
                    .pass_through(&service.into(), hello, source_ip)
                    .await;
            }
            GatewayRoute::PeeringStream(routes) => {
                let mut socket = self.dial_peering_port(routes).await?;
                write_first_bytes(&mut socket, hello).await?;
                return Ok(NextHopConnection {
                    socket,
                    reply: Vec::new(),
                    load: None,
                });
            }
            GatewayRoute::Import(service) => {
                if let Some(peer) = &service.peer
                    && let Some(connection) = self.tunnels.call(peer, hello).await
                {
                    return Ok(connection);
                }
                Target::from(service)
            }
            GatewayRoute::Tunnel => return Err(error!(Internal, "a tunnel has no next hop")),
            GatewayRoute::Internal { service, subset } => {
                let mut target = Target::from(service);
                target.options.subset = subset.clone();
                target
            }
            // `relay_upstreams` sends any service of another partition to that partition's
            // gateways, so one name can stand for them all.
            GatewayRoute::OtherPartition(ServiceKey { partition, .. }) => {
                Target::from("mesh-gateway").partition(partition.as_str())
            }
        };
        self.relay_upstreams
            .pass_through(&target, hello, None)
            .await
    }

    /// Connects to one of the addresses of a peering port. The addresses are tried in random order,
    /// because a server that is not the leader rejects the peering stream, and the dialer's next
    /// connection should then reach another server.
    async fn dial_peering_port(&self, routes: &[StreamRoute]) -> Result<Box<dyn Socket>> {
        let mut addresses: Vec<_> = routes
            .iter()
            .flat_map(|route| {
                route
                    .addresses
                    .iter()
                    .map(move |address| (address, route.dial_policy()))
            })
            .collect();
        fastrand::shuffle(&mut addresses);
        let mut last_error = error!(Unavailable, "the peering port has no address");
        for (address, dial_policy) in addresses.into_iter().take(MAX_PEERING_PORT_ATTEMPTS) {
            match self
                .dialer
                .dial(address, dial_policy, self.limits.connect_timeout)
                .await
            {
                Ok(socket) => return Ok(socket),
                Err(error) => last_error = error,
            }
        }
        Err(last_error)
    }
}

/// Writes the start of a TLS handshake. It fits in a new socket's send buffer, so only a tunnel can make
/// this wait.
async fn write_first_bytes(socket: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<()> {
    socket
        .write_all(bytes)
        .await
        .map_err(|cause| error!(Unavailable, "{cause}"))
}
