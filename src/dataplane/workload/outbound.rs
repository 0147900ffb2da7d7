//! Connecting: to an endpoint that we pick, or over a stream that the host brings.

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use rustls::ClientConfig;
use rustls_pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::Instant,
};
use tokio_rustls::TlsConnector;
use tracing::Instrument;

use super::{
    TrustSources, Workload,
    stream::{OutboundStream, RevocableStream, Tls},
    upstream::Upstreams,
};
use crate::{
    dataplane::{
        http::{
            MULTIPLEXED,
            pool::Pool,
            transport::{Transport, transport},
        },
        routing::{backend::Backend, endpoint::Endpoint},
        telemetry::recorder::{AttemptRecorder, ConnectionRecorder},
    },
    model::{Protocol, ServiceKey, target::Target, traffic::edge::Observer},
    runtime::{
        clock,
        error::{Result, ResultExt},
        lifecycle::Phase,
        limits::Limits,
        watch::{Permit, Watch},
    },
    tls::{
        mutual, provider,
        trust::{Side, Trust, Verified},
    },
};

pub(super) struct Outbound {
    /// Our own roots, and those of every peer.
    pub(super) trust: Watch<Trust>,
    view: Watch<(Phase, Arc<Trust>)>,
    template: Watch<Result<ClientConfig>>,
    pub(super) upstreams: Arc<Upstreams>,
    handshake_timeout: Duration,
}

impl Outbound {
    pub(crate) fn new(sources: &TrustSources, upstreams: Arc<Upstreams>, limits: &Limits) -> Self {
        let trust = sources.roots.combine(&sources.bundles, |roots, bundles| {
            Trust::new(roots, bundles)
        });
        let view = Watch::compile((sources.phase.clone(), trust.clone()), |(phase, trust)| {
            (*phase, trust)
        });
        // The configuration reads these two at each handshake, so it need not be rebuilt when they change.
        let credential = sources.credential.clone();
        let trusted = trust.clone();
        let template = Watch::compile(sources.settings.clone(), move |mesh| {
            let settings = Option::as_ref(&mesh)
                .map(|mesh| mesh.tls.outgoing.clone())
                .unwrap_or_default();
            mutual::mesh_client(&credential, &trusted, &settings)
        });
        Self {
            trust,
            view,
            template,
            upstreams,
            handshake_timeout: limits.handshake_timeout,
        }
    }

    /// Holds for as long as `server`, which must be whom `endpoint` is for, is trusted.
    pub(crate) fn permit(&self, endpoint: &Endpoint, server: Verified) -> Result<Permit> {
        endpoint.expected.check(&server)?;
        self.view.permit(move |(phase, trust)| {
            phase.before(Phase::Stopped)?;
            trust.still_vouches_for(&server)
        })
    }

    pub(super) fn config_for(&self, endpoint: &Endpoint) -> Result<ClientConfig> {
        let template = self.template.peek();
        Ok(mutual::expecting(
            Result::as_ref(&template).map_err(Clone::clone)?,
            &self.trust,
            &endpoint.expected,
        ))
    }

    async fn handshake(
        &self,
        io: Box<dyn Transport>,
        endpoint: &Endpoint,
        offered: &[&[u8]],
    ) -> Result<OutboundStream> {
        let mut config = self.config_for(endpoint)?;
        config.alpn_protocols = offered.iter().map(|protocol| protocol.to_vec()).collect();
        let (connector, trusted) = (TlsConnector::from(Arc::new(config)), self.trust.get());
        let handshake = Box::pin(async {
            connector
                .connect(server_name(endpoint), io)
                .await
                .map_err(|error| provider::handshake_error(&error))
        });
        let tls = Box::new(Tls::from(
            clock::within(self.handshake_timeout, "the TLS handshake", handshake).await?,
        ));
        let verified = mutual::other_end(tls.get_ref().1, Side::Server, &self.trust, &trusted)?;
        let (server, multiplexes) = (
            verified.chain(),
            tls.get_ref().1.alpn_protocol() == Some(MULTIPLEXED),
        );
        let permit = self.permit(endpoint, verified)?;
        Ok(OutboundStream {
            io: RevocableStream::new(tls, permit),
            server,
            multiplexes,
            _load: None,
        })
    }
}

impl Workload {
    /// Opens a connection to a healthy endpoint of `target`, and moves on to another if that fails.
    /// Resolvers and splitters apply; routers do not, since there is no request to look at.
    ///
    /// The first calls to a service wait up to [`connect_timeout`](crate::Limits::connect_timeout) for
    /// it to be discovered. After that, a service without endpoints fails at once.
    pub async fn connect(&self, target: impl Into<Target>) -> Result<OutboundStream> {
        let (upstream, began) = (
            self.0.outbound.upstreams.get(&target.into())?,
            Instant::now(),
        );
        let mut attempt = self.own_meters().map(|meters| {
            AttemptRecorder::new(meters.of(Observer::Source, &self.0.service, &upstream.service))
        });
        let branch = upstream.branch(None).await;
        let branch =
            branch.inspect_err(|error| attempt.take().into_iter().for_each(|it| it.fail(error)))?;
        if let (Some(attempt), Some(meters)) = (&mut attempt, self.own_meters()) {
            attempt.turn_to(meters.of(Observer::Source, &self.0.service, &branch.service));
        }
        let dialing = branch.first_success(None, |backend| {
            self.dial(backend, &[], branch.leg.connect_timeout)
        });
        let span = tracing::debug_span!("connect", source = %self.0.service, destination = %branch.service);
        let dialed = dialing.instrument(span).await;
        let (stream, backend) =
            dialed.inspect_err(|error| attempt.take().into_iter().for_each(|it| it.fail(error)))?;
        attempt.into_iter().for_each(AttemptRecorder::succeed);
        backend.succeeded();
        stream
            .io
            .tally
            .iter()
            .for_each(|tally| tally.opened_in(began.elapsed()));
        Ok(self.held(OutboundStream {
            _load: branch.load_on(backend),
            ..stream
        }))
    }

    /// The healthy endpoints of `target`, now and as they change, for a proxy that does its own dialing.
    /// Redirects, subsets and failover have been applied, and splits are in the weights.
    pub async fn resolve(&self, target: impl Into<Target>) -> Result<Watch<Vec<Endpoint>>> {
        self.0
            .outbound
            .upstreams
            .get(&target.into())?
            .endpoints()
            .await
    }

    /// What `target` speaks; tcp if that cannot be found out.
    pub(crate) async fn protocol_of(&self, target: &Target) -> Result<Protocol> {
        self.0.outbound.upstreams.get(target)?.protocol().await
    }

    /// Runs the client's side of mTLS over `io`, which leads to `endpoint`. Fails, before anything is
    /// sent, unless the server is the service that the endpoint is for.
    pub async fn connect_over(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        endpoint: &Endpoint,
    ) -> Result<OutboundStream> {
        let mut tally = self.connection_to(endpoint.service.as_deref());
        let handshake = self.0.outbound.handshake(Box::new(io), endpoint, &[]).await;
        let mut stream =
            handshake.inspect_err(|error| tally.iter_mut().for_each(|tally| tally.fail(error)))?;
        stream.io.tally = tally;
        Ok(self.held(stream))
    }

    /// A connection that does not keep the workload running, and so can sit in its pool.
    ///
    /// A `timeout` covers the handshake too, since a gateway accepts at once whatever lies behind it.
    pub(crate) async fn dial(
        &self,
        backend: &Arc<Backend<Pool>>,
        offered: &'static [&'static [u8]],
        timeout: Option<Duration>,
    ) -> Result<OutboundStream> {
        let (outbound, dialed) = (self.0.outbound.clone(), backend.clone());
        let connect_timeout = timeout.unwrap_or(self.limits().connect_timeout);
        let dial = Box::pin(async move {
            let endpoint = &dialed.endpoint;
            let dialing = async {
                let socket = endpoint.dial(connect_timeout).await?;
                outbound
                    .handshake(transport(socket), endpoint, offered)
                    .await
                    .context(endpoint.address())
            };
            match timeout {
                Some(timeout) => {
                    clock::within(
                        timeout,
                        &format!("connecting to {}", endpoint.address()),
                        dialing,
                    )
                    .await
                }
                None => dialing.await,
            }
        });
        let mut stream = backend.see_through(dial, self.lifecycle()).await?;
        stream.io.tally = self.connection_to(backend.endpoint.service.as_deref());
        Ok(stream)
    }

    pub(super) fn connection_to(&self, service: Option<&ServiceKey>) -> Option<ConnectionRecorder> {
        Some(ConnectionRecorder::new(self.own_meters()?.of(
            Observer::Source,
            &self.0.service,
            service?,
        )))
    }

    fn held(&self, mut stream: OutboundStream) -> OutboundStream {
        stream.io.hold = Some(self.hold());
        stream
    }
}

/// With an IP address as the name, rustls sends none.
pub(super) fn server_name(endpoint: &Endpoint) -> ServerName<'static> {
    let named = endpoint
        .server_name()
        .and_then(|name| ServerName::try_from(name.to_owned()).ok());
    named.unwrap_or(Ipv4Addr::UNSPECIFIED.into())
}
