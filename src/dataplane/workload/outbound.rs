//! The outbound side of a workload: opens mTLS connections, either to an endpoint that routing
//! picks or over a stream that the host program provides.
//!
//! In this file, a *server* is the TLS server at the other end of a connection.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use rustls::{AlertDescription, ClientConfig};
use rustls_pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::Instant,
};
use tokio_rustls::TlsConnector;
use tracing::Instrument;

use super::{
    TrustSources, Workload, channel::MeshTlsStream, stream::OutboundStream, upstream::Upstreams,
};
use crate::{
    dataplane::{
        http::{
            alpn::{Alpn, CARRIER_PROTOCOLS},
            pool::Pool,
            transport::{Transport, transport},
        },
        routing::{
            backend::Backend, breaker::Resource, call::Call, candidate::Candidate,
            endpoint::Endpoint, target::RouteTarget,
        },
        telemetry::recorder::{AttemptRecorder, ConnectionRecorder},
    },
    model::{Protocol, ServiceKey, target::Target, traffic::edge::Observer},
    runtime::{
        backoff::Backoff,
        cause::Cause,
        clock,
        error::{Error, ErrorKind, Result, ResultExt},
        lifecycle::Phase,
        limits::Limits,
        watch::{Permit, Watch},
    },
    tls::{
        mutual, provider,
        trust::{Side, Trust, Verified},
    },
};

/// How often a handshake is started again after an overwhelmed endpoint has aborted it.
const MAX_HANDSHAKE_RETRIES: u32 = 4;

/// The state with which a workload opens connections.
pub(super) struct Outbound {
    /// The local roots, and the roots of every peer.
    pub(super) trust: Watch<Trust>,
    /// The workload's phase and trusted roots. Each open connection holds a `Permit` to stay open,
    /// which is checked again when either changes.
    view: Watch<(Phase, Arc<Trust>)>,
    /// The TLS configuration that is copied and given an expected server for each endpoint.
    base_config: Watch<Result<ClientConfig>>,
    pub(super) upstreams: Arc<Upstreams>,
    handshake_timeout: Duration,
}

impl Outbound {
    pub(crate) fn new(sources: &TrustSources, upstreams: Arc<Upstreams>, limits: &Limits) -> Self {
        let trust = sources.roots.combine(&sources.bundles, |roots, bundles| {
            Trust::new(roots, bundles)
        });
        let view =
            Watch::derive_always((sources.phase.clone(), trust.clone()), |(phase, trust)| {
                (*phase, trust)
            });
        // The TLS configuration reads the credential and the trust at each handshake, so it does
        // not need to be rebuilt when they change.
        let credential = sources.credential.clone();
        let verifier_trust = trust.clone();
        let base_config = Watch::derive_always(sources.settings.clone(), move |mesh| {
            let settings = Option::as_ref(&mesh)
                .map(|mesh| mesh.tls.outgoing.clone())
                .unwrap_or_default();
            mutual::mesh_client(&credential, &verifier_trust, &settings)
        });
        Self {
            trust,
            view,
            base_config,
            upstreams,
            handshake_timeout: limits.handshake_timeout,
        }
    }

    /// Checks that `server` has the identity that `endpoint` expects, and returns a permit that
    /// lasts for as long as the server is trusted.
    pub(crate) fn permit(&self, endpoint: &Endpoint, server: Verified) -> Result<Permit> {
        endpoint.expected.check(&server)?;
        self.view.permit(move |(phase, trust)| {
            phase.ensure_before(Phase::Stopped)?;
            trust.reverify(&server)
        })
    }

    /// Returns a TLS configuration that accepts only the server identity that `endpoint` expects.
    pub(super) fn config_for(&self, endpoint: &Endpoint) -> Result<ClientConfig> {
        let base_config = self.base_config.peek();
        Ok(mutual::with_expected_server(
            Result::as_ref(&base_config).map_err(Clone::clone)?,
            &self.trust,
            &endpoint.expected,
        ))
    }

    async fn handshake(
        &self,
        io: Box<dyn Transport>,
        endpoint: &Endpoint,
        alpn_protocols: &[&[u8]],
    ) -> Result<OutboundStream> {
        let (tls, verified) = self.connect_tls(io, endpoint, alpn_protocols).await?;
        let server = verified.chain();
        let alpn = Alpn::from_protocol(tls.get_ref().1.alpn_protocol());
        let permit = self.permit(endpoint, verified)?;
        Ok(OutboundStream::new(tls, permit, server, alpn))
    }

    /// Runs the client side of the mTLS handshake, and returns the server's verified certificate.
    pub(super) async fn connect_tls(
        &self,
        io: Box<dyn Transport>,
        endpoint: &Endpoint,
        alpn_protocols: &[&[u8]],
    ) -> Result<(Box<MeshTlsStream>, Verified)> {
        let mut config = self.config_for(endpoint)?;
        config.alpn_protocols = alpn_protocols
            .iter()
            .map(|protocol| protocol.to_vec())
            .collect();
        let connector = TlsConnector::from(Arc::new(config));
        let trust_at_start = self.trust.get();
        let handshake = Box::pin(async {
            connector
                .connect(server_name(endpoint), io)
                .await
                .map_err(|error| provider::handshake_error(&error))
        });
        let tls = Box::new(MeshTlsStream::from(
            clock::with_timeout(self.handshake_timeout, "the TLS handshake", handshake).await?,
        ));
        let (_, session) = tls.get_ref();
        let verified =
            mutual::verified_remote(session, Side::Server, &self.trust, &trust_at_start)?;
        Ok((tls, verified))
    }

    /// Connects to `backend`, and runs the handshake. A listener aborts handshakes when it has too
    /// many, so during a burst of dials a failed handshake is tried again.
    async fn dial(
        &self,
        backend: &Backend<Pool>,
        mut alpn_protocols: &[&[u8]],
        connect_timeout: Duration,
    ) -> Result<OutboundStream> {
        let endpoint = &backend.endpoint;
        let started = Instant::now();
        let mut backoff = Backoff::NEARBY;
        loop {
            let socket = endpoint.dial(connect_timeout).await?;
            let error = match self
                .handshake(transport(socket), endpoint, alpn_protocols)
                .await
            {
                Ok(stream) => return Ok(stream),
                // Some servers, such as Consul's built-in proxy, refuse a protocol that they do not know.
                Err(error)
                    if alpn_protocols == CARRIER_PROTOCOLS && is_protocol_refused(&error) =>
                {
                    alpn_protocols = &[];
                    continue;
                }
                Err(error) => error.caused_by(Cause::HandshakeFailed),
            };
            let may_be_shed = error.response_cause() == Cause::HandshakeFailed
                && started.elapsed() < self.handshake_timeout
                && (backend.is_in_burst() || backoff.failures() > 0);
            if !may_be_shed || backoff.failures() == MAX_HANDSHAKE_RETRIES {
                return Err(explain_closed_handshake(error).context(endpoint.address()));
            }
            backoff.wait().await;
        }
    }
}

impl Workload {
    /// Opens a connection to a healthy endpoint of `target`, and tries other endpoints if that
    /// fails. Resolvers and splitters apply. Routers do not apply, because there is no request to
    /// match.
    ///
    /// Calls wait for a healthy endpoint until [`connect_timeout`](crate::Limits::connect_timeout)
    /// has passed since the workload first used `target`. The wait is at most a second if the mesh
    /// does not know the name at all. Once the wait is over, a call to a service without endpoints
    /// fails at once.
    ///
    /// # Errors
    ///
    /// - `Invalid` if the target is malformed.
    /// - `NotFound` if the service has no instance at all. That is also the case while its only
    ///   instance restarts, so a retry can succeed.
    /// - `Unavailable` if the service has no healthy endpoint, none accepts the connection, or one of
    ///   the upstream's [limits](crate::model::policy::UpstreamLimits) is reached.
    /// - `Untrusted` if the server is not the service that was asked for.
    ///
    /// A denial by the intentions is not among these errors, because the destination decides after
    /// the handshake. The first read from the stream fails instead.
    pub async fn connect(&self, target: impl Into<Target>) -> Result<OutboundStream> {
        self.connect_from(None, target).await
    }

    /// Works as [`connect`](Self::connect) does, for a sidecar's client whose address a hash policy
    /// may need.
    pub(crate) async fn connect_from(
        &self,
        client_ip: Option<IpAddr>,
        target: impl Into<Target>,
    ) -> Result<OutboundStream> {
        let upstreams = &self.0.outbound.upstreams;
        let upstream = upstreams.get(&target.into())?;
        let started = Instant::now();
        let mut attempt_recorder = self.service_meters().map(|meters| {
            AttemptRecorder::new(meters.meter(Observer::Source, &self.0.service, &upstream.service))
        });
        let route_target = upstream.pick_target(None).await;
        let route_target = route_target.inspect_err(|error| {
            if let Some(attempt_recorder) = attempt_recorder.take() {
                attempt_recorder.fail(error);
            }
        })?;
        let meter = self
            .service_meters()
            .map(|meters| meters.meter(Observer::Source, &self.0.service, &route_target.service));
        if let (Some(attempt_recorder), Some(meter)) = (&mut attempt_recorder, &meter) {
            attempt_recorder.set_meter(meter.clone());
        }
        let call = Call {
            hash_key: upstreams.hash_call(&route_target, None, client_ip).key,
            events: meter.as_ref().map(|meter| &meter.counts.events),
            ..Call::default()
        };
        let dialing = self.connect_to_any_endpoint(&route_target, &call);
        let span = tracing::debug_span!(
            "connect",
            source = %self.0.service,
            destination = %route_target.service,
        );
        let dial_result = dialing.instrument(span).await;
        let stream = dial_result.inspect_err(|error| {
            if let Some(attempt_recorder) = attempt_recorder.take() {
                attempt_recorder.fail(error);
            }
        })?;
        if let Some(attempt_recorder) = attempt_recorder {
            attempt_recorder.succeed();
        }
        if let Some(recorder) = &stream.io.recorder {
            recorder.record_connect_latency(started.elapsed());
        }
        Ok(self.with_work_guard(stream))
    }

    /// Opens a connection to the first endpoint of `route_target` that accepts it, within the
    /// upstream's limits.
    async fn connect_to_any_endpoint(
        &self,
        route_target: &RouteTarget<Pool>,
        call: &Call<'_>,
    ) -> Result<OutboundStream> {
        let RouteTarget {
            breaker,
            service,
            split,
            ..
        } = route_target;
        let slot = breaker
            .admit(Resource::Connections, call)
            .context(service)?;
        let _pending = breaker
            .admit(Resource::PendingRequests, call)
            .context(service)?;
        let connecting = route_target.try_endpoints(call, None, |candidate| async move {
            let load = candidate.load_guard();
            let started = Instant::now();
            let mut stream = self
                .open_tcp_call(&candidate, split.connect_timeout)
                .await?;
            candidate.backend.mark_reachable();
            candidate.record_connect_latency(started.elapsed());
            stream._load = load;
            Ok(stream)
        });
        let (mut stream, _) = connecting.await?;
        stream.breaker_slot = slot;
        Ok(stream)
    }

    /// Loads the routes and instances of `target` now, and keeps them current for as long as the
    /// workload lives. Calls to a declared upstream work during an outage of the control plane, even
    /// the first one. Any other upstream is loaded by its first call, and forgotten after ten minutes
    /// without a call.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the target is malformed, with `Denied` if the ACL token may not read
    /// what routing needs, and with `Unavailable` if that cannot be loaded or the workload has
    /// stopped. A service without instances is no error.
    pub async fn declare_upstream(&self, target: impl Into<Target>) -> Result<()> {
        let upstream = self.0.outbound.upstreams.get(&target.into())?;
        upstream.declare().await
    }

    /// Returns a watch of the healthy endpoints of `target`, for a proxy that does its own dialing.
    /// Redirects, subsets and failover have been applied, and traffic splits are reflected in the
    /// weights. Keep the workload for as long as you use the watch, which otherwise stops changing.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the target is malformed, and with `Unavailable` if the routing
    /// inputs cannot be loaded or the workload has stopped. An unknown service gives an empty list.
    pub async fn resolve(&self, target: impl Into<Target>) -> Result<Watch<Vec<Endpoint>>> {
        self.0
            .outbound
            .upstreams
            .get(&target.into())?
            .endpoints()
            .await
    }

    /// Returns the protocol of `target`, or `tcp` if it cannot be determined.
    pub(crate) async fn protocol_of(&self, target: &Target) -> Result<Protocol> {
        self.0.outbound.upstreams.get(target)?.protocol().await
    }

    /// Runs the client side of the mTLS handshake over `io`, which must be connected to `endpoint`.
    /// Fails, before any application data is sent, unless the server is the service that the
    /// endpoint expects.
    ///
    /// # Errors
    ///
    /// Fails with `Untrusted` if the server has another identity or an untrusted certificate, and
    /// with `Unavailable` if the handshake fails or times out.
    pub async fn connect_over(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        endpoint: &Endpoint,
    ) -> Result<OutboundStream> {
        let mut recorder = self.outbound_connection_recorder(endpoint.service.as_deref());
        let handshake = self.0.outbound.handshake(Box::new(io), endpoint, &[]).await;
        let mut stream = handshake.inspect_err(|error| {
            if let Some(recorder) = &mut recorder {
                recorder.fail(error);
            }
        })?;
        stream.io.recorder = recorder;
        Ok(self.with_work_guard(stream))
    }

    /// Opens an mTLS connection to `candidate`. The stream does not keep the workload running, so it
    /// can be stored in the workload's own pool.
    ///
    /// If `timeout` is given, it covers the handshake as well as the TCP connection, because a
    /// gateway accepts the TCP connection at once even if the service behind it is unreachable.
    pub(crate) async fn dial(
        &self,
        candidate: &Candidate<'_, Pool>,
        alpn_protocols: &'static [&'static [u8]],
        timeout: Option<Duration>,
    ) -> Result<OutboundStream> {
        let backend = candidate.backend;
        let outbound = self.0.outbound.clone();
        let owned_backend = backend.clone();
        let connect_timeout = timeout.unwrap_or(self.limits().connect_timeout);
        let dial = Box::pin(async move {
            let dialing = outbound.dial(&owned_backend, alpn_protocols, connect_timeout);
            let outcome = match timeout {
                Some(timeout) => {
                    let operation = format!("connecting to {}", owned_backend.endpoint.address());
                    clock::with_timeout(timeout, &operation, dialing).await
                }
                None => dialing.await,
            };
            outcome.map_err(|error| error.caused_by(Cause::ConnectFailed))
        });
        backend
            .dial_paced(dial, candidate.call, self.lifecycle())
            .await
    }

    /// Starts recording a connection to `service`. Returns `None` if there is no service, or if
    /// this is a gateway's workload.
    pub(super) fn outbound_connection_recorder(
        &self,
        service: Option<&ServiceKey>,
    ) -> Option<ConnectionRecorder> {
        Some(ConnectionRecorder::new(self.service_meters()?.meter(
            Observer::Source,
            &self.0.service,
            service?,
        )))
    }

    /// Makes `stream` keep the workload running, and makes a graceful shutdown wait for it.
    fn with_work_guard(&self, mut stream: OutboundStream) -> OutboundStream {
        stream.io.work_guard = Some(self.work_guard());
        stream
    }
}

/// Adds the usual cause to the error of a handshake that has failed without any TLS error. A sidecar closes
/// new connections while its application is down, which would otherwise look like a certificate problem.
fn explain_closed_handshake(error: Error) -> Error {
    if error.kind() == ErrorKind::Unavailable && error.find_source::<rustls::Error>().is_none() {
        error.context("the service may be down or overloaded")
    } else {
        error
    }
}

fn is_protocol_refused(error: &Error) -> bool {
    let refusal = rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol);
    error.find_source() == Some(&refusal)
}

/// Returns the TLS server name for `endpoint`. If it has none, returns an IP address, for which
/// rustls sends no SNI.
pub(super) fn server_name(endpoint: &Endpoint) -> ServerName<'static> {
    let dns_name = endpoint
        .server_name()
        .and_then(|name| ServerName::try_from(name.to_owned()).ok());
    dns_name.unwrap_or(Ipv4Addr::UNSPECIFIED.into())
}
