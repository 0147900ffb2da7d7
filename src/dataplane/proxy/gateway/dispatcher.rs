//! What a gateway does with one connection: pass its bytes on, or end its TLS and pass its requests on.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::future::OptionFuture;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
};

use super::{
    client_hello::read_server_name,
    loop_detector::{LoopDetector, RelayedHello},
    metered_stream::{MeteredStream, StreamMeter},
    routes::{AuthorizedRoute, ConnectionInfo, GatewayRoute, Routes},
};
use crate::{
    dataplane::{
        proxy::{
            forward::{Forwarder, NextHop},
            relay::relay,
        },
        routing::{backend::LoadGuard, table::CallerKind},
        telemetry::{meters::Meters, recorder::ConnectionRecorder},
        workload::{Workload, inbound::Authenticated, upstream::Upstreams},
    },
    mesh::{Mesh, dialer::Dialer},
    model::{
        Partition, PeerName, Scope, ServiceKey,
        metrics::Metrics,
        target::Target,
        traffic::edge::{Observer, unknown_in},
    },
    parts::peering_streams::StreamRoute,
    runtime::{
        accept::HandshakeAcceptor,
        capacity::{Capacity, ConnectionPermit},
        clock,
        error::{ErrorKind, Result, ensure, error},
        lifecycle::{Lifecycle, Phase},
        limits::Limits,
        log,
        prefixed_io::PrefixedIo,
        watch::{Permit, Watch},
    },
};

/// How long a stream to our peering port outlasts its route. The peer can hear of the new one only over it.
const STREAM_GRACE: Duration = Duration::from_secs(30);

pub(super) struct Dispatcher {
    routes: Routes,
    arrivals: Arc<Upstreams>,
    relays: Arc<Upstreams>,
    /// The gateway's own identity. A Consul agent issues none.
    workload: Result<Workload>,
    meters: Arc<Meters>,
    partition: Partition,
    dialer: Dialer,
    /// For relayed and terminated connections alike.
    capacity: Capacity,
    in_flight: LoopDetector,
    limits: Limits,
    lifecycle: Lifecycle,
}

enum AcceptedConnection {
    Bytes(Relayed),
    Requests(Authenticated, Forwarder),
}

/// A connection whose hello has been passed on.
struct Relayed {
    caller: TcpStream,
    next: TcpStream,
    clearance: AuthorizedRoute,
    tally: Option<ConnectionRecorder>,
    _held: (ConnectionPermit, RelayedHello, Option<LoadGuard>),
}

impl Dispatcher {
    pub(super) async fn new(
        mesh: &Mesh,
        routes: Routes,
        meters: &Arc<Meters>,
        lifecycle: &Lifecycle,
    ) -> Result<Arc<Self>> {
        let (roots, bundles) = (
            mesh.identity().roots().await?.get(),
            mesh.peerings().bundles().await?,
        );
        let upstreams =
            |vantage| Upstreams::new(mesh, (roots.trust_domain(), &bundles), vantage, lifecycle);
        let workload = match mesh.gateway_workload(meters, lifecycle).await {
            Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
            workload => workload,
        };
        let this = Arc::new(Self {
            routes,
            arrivals: upstreams(CallerKind::Arrival),
            relays: upstreams(CallerKind::Relay),
            workload,
            meters: meters.clone(),
            partition: mesh.partition_name().clone(),
            dialer: mesh.dialer().clone(),
            capacity: Capacity::new("gateway", mesh.limits(), &meters.shed),
            in_flight: LoopDetector::new(),
            limits: mesh.limits().clone(),
            lifecycle: lifecycle.clone(),
        });
        let tidied = this.clone();
        lifecycle.spawn(async move {
            let terminated = tidied.workload.iter().map(Workload::upstreams);
            tidied
                .routes
                .tidy(&Vec::from_iter(
                    terminated.chain([&tidied.arrivals]).map(Arc::as_ref),
                ))
                .await;
        });
        Ok(this)
    }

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
        let without_identity = |_| self.meters.beside(Metrics::new(|_| {}), mesh.datacenter());
        self.workload
            .as_ref()
            .map_or_else(without_identity, Workload::metrics)
    }

    /// Accepts on `listener` until the gateway drains.
    pub(super) async fn serve(self: Arc<Self>, listener: TcpListener, is_main: bool) {
        let mut admission = HandshakeAcceptor::new(listener, &self.limits);
        let accepting = async {
            loop {
                let admitted = admission
                    .next(|socket| self.clone().admit(socket, is_main))
                    .await;
                let draining = self.lifecycle.reached(Phase::Draining);
                match admitted {
                    AcceptedConnection::Requests(connection, forwarder) => {
                        forwarder
                            .workload
                            .clone()
                            .spawn_http(connection, forwarder, draining);
                    }
                    AcceptedConnection::Bytes(relayed) => {
                        let (this, busy) = (self.clone(), self.lifecycle.busy());
                        // A stranger's hello is enough to take a place, so the second half is lent as in a drain.
                        let is_crowded = self.capacity.taken() > self.limits.max_connections / 2;
                        let draining = OptionFuture::from((!is_crowded).then_some(draining));
                        // The permit lapses when the gateway stops, so this ends with it.
                        tokio::spawn(async move {
                            relayed.run(&this.limits, &this.lifecycle, draining).await;
                            drop(busy);
                        });
                    }
                }
            }
        };
        tokio::select! {
            () = self.lifecycle.reached(Phase::Draining) => {}
            () = accepting => {}
        }
    }

    async fn admit(
        self: Arc<Self>,
        mut caller: TcpStream,
        is_main: bool,
    ) -> Result<AcceptedConnection> {
        let [address, source] = [caller.local_addr(), caller.peer_addr()].map(|end| {
            end.map(|end| end.ip())
                .map_err(|cause| error!(Unavailable, "{cause}"))
        });
        let door = ConnectionInfo {
            address: address?,
            source: source?,
            is_main,
        };
        let finding = async {
            let (name, hello) = read_server_name(&mut caller).await?;
            Ok((self.routes.find(&name, door).await?, hello))
        };
        let (clearance, hello) =
            clock::within(self.limits.handshake_timeout, "the TLS hello", finding).await?;
        if let GatewayRoute::Export {
            service,
            consumer,
            protocol,
        } = &clearance.passage
            && protocol.is_http_like()
        {
            return Box::pin(self.terminate((caller, hello), service, consumer, clearance.permit))
                .await;
        }
        let flight = self.in_flight.enter(&hello);
        let flight = flight
            .inspect_err(|error| log::limited!(info, %error, "the gateway has cut a loop"))?;
        let place = self.capacity.take()?;
        let dialed = Box::pin(self.dial(&clearance.passage)).await;
        let mut tally = self.connection_through(&clearance.passage);
        tally.iter_mut().for_each(|tally| tally.read(hello.len()));
        let (mut next, load) = dialed.inspect_err(|error| {
            log::limited!(info, %error, "the gateway cannot pass a call on");
            tally.iter_mut().for_each(|tally| tally.fail(error));
        })?;
        // It fits in a new socket's buffer, so this does not wait.
        next.write_all(&hello)
            .await
            .map_err(|cause| error!(Unavailable, "{cause}"))?;
        Ok(AcceptedConnection::Bytes(Relayed {
            caller,
            next,
            clearance,
            tally,
            _held: (place, flight, load),
        }))
    }

    /// Who is calling is inside the TLS that passes through.
    fn connection_through(&self, passage: &GatewayRoute) -> Option<ConnectionRecorder> {
        let (peer, destination) = match passage {
            GatewayRoute::Export {
                service, consumer, ..
            } => (Some(consumer.clone()), service),
            GatewayRoute::Internal { service, .. }
            | GatewayRoute::Import(service)
            | GatewayRoute::Sibling(service) => (None, service),
            GatewayRoute::Stream(_) => return None,
        };
        let source = unknown_in(&Scope::new(self.partition.clone(), peer));
        Some(ConnectionRecorder::new(self.meters.of(
            Observer::Gateway,
            &source,
            destination,
        )))
    }

    async fn terminate(
        &self,
        (socket, hello): (TcpStream, Vec<u8>),
        service: &ServiceKey,
        consumer: &PeerName,
        permit: Permit,
    ) -> Result<AcceptedConnection> {
        let workload = self.workload.clone()?;
        // Filled once the caller has proved who it is.
        let place = Arc::new(OnceLock::new());
        let io = PrefixedIo {
            seen: hello.into(),
            io: socket,
            _held: place.clone(),
        };
        let mut connection = workload.authenticate(Box::new(io), true).await?;
        let caller = &connection.caller;
        ensure!(
            caller.peer() == Some(consumer),
            Denied,
            "{caller} has asked for {service} as exported to {consumer}"
        );
        _ = place.set(self.capacity.take()?);
        let next = NextHop::Export(service.into(), caller.forwarded_by(workload.id())?);
        connection.tally = Some(ConnectionRecorder::new(self.meters.of(
            Observer::Gateway,
            caller.key(),
            service,
        )));
        connection.condition = Some(permit);
        Ok(AcceptedConnection::Requests(
            connection,
            Forwarder::new(workload, next),
        ))
    }

    async fn dial(&self, passage: &GatewayRoute) -> Result<(TcpStream, Option<LoadGuard>)> {
        match passage {
            GatewayRoute::Export { service, .. } => self.arrivals.dial(&service.into()).await,
            GatewayRoute::Import(service) => self.relays.dial(&service.into()).await,
            GatewayRoute::Internal { service, subset } => {
                let mut target = Target::from(service);
                target.hints.subset = subset.clone();
                self.relays.dial(&target).await
            }
            GatewayRoute::Sibling(ServiceKey { partition, .. }) => {
                self.relays
                    .dial(&Target::from("mesh-gateway").partition(partition.as_str()))
                    .await
            }
            GatewayRoute::Stream(routes) => Ok((self.dial_peering_port(routes).await?, None)),
        }
    }

    /// In a new order each time, since a server that is not the leader turns a stream away.
    async fn dial_peering_port(&self, routes: &[StreamRoute]) -> Result<TcpStream> {
        let mut choices: Vec<_> = routes
            .iter()
            .flat_map(|route| {
                route
                    .addresses
                    .iter()
                    .map(move |address| (address, route.reach()))
            })
            .collect();
        fastrand::shuffle(&mut choices);
        let mut failure = error!(Unavailable, "the peering port has no address");
        for (address, reach) in choices.into_iter().take(4) {
            match self
                .dialer
                .dial(address, reach, self.limits.connect_timeout)
                .await
            {
                Ok(socket) => return Ok(socket),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

impl Relayed {
    async fn run(self, limits: &Limits, lifecycle: &Lifecycle, draining: impl Future) {
        let tap = StreamMeter::default();
        let drained = async {
            draining.await;
            tap.finished().await;
        };
        let AuthorizedRoute {
            passage,
            permit,
            export,
        } = &self.clearance;
        let lapsed = async {
            let reason = tokio::select! {
                reason = permit.revoked() => reason,
                Some(reason) = OptionFuture::from(export.as_ref().map(Permit::revoked)) => reason,
            };
            if passage.is_own_peering_port() {
                _ = tokio::time::timeout(STREAM_GRACE, lifecycle.reached(Phase::Stopped)).await;
            }
            reason
        };
        tokio::select! {
            biased;
            reason = lapsed => log::limited!(info, %reason, "the gateway is closing a connection"),
            _ = relay(MeteredStream(self.caller, &tap, self.tally), self.next, limits) => {}
            () = drained => {}
        }
    }
}
