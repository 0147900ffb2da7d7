//! Accepting: the handshake, and the check that follows it.

use std::{sync::Arc, time::Duration};

use http::Request;
use rustls::{ServerConfig, server::Acceptor};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::LazyConfigAcceptor;

use super::{
    TrustSources, Workload,
    caller::Caller,
    forwarded,
    stream::{InboundStream, RevocableStream, Tls},
};
use crate::{
    dataplane::{
        http::{SERVED_PROTOCOLS, forwarded::remove_forwarded_identity, transport::Transport},
        telemetry::recorder::{ConnectionRecorder, RequestRecorder},
    },
    mesh::refusals::TokenStatus,
    model::{config::http_match::RequestHead, traffic::edge::Observer},
    policy::{
        error_format::ErrorFormat,
        intentions::{normalize::Refusal, policy::Policy},
    },
    runtime::{
        capacity::{Capacity, ConnectionPermit},
        clock,
        error::{Result, ensure},
        lifecycle::Phase,
        watch::{Permit, Watch},
    },
    tls::{
        credential::Credential,
        mutual, provider,
        trust::{Side, Trust},
    },
};

pub(super) struct Inbound {
    pub(super) view: Watch<InboundView>,
    /// Our own roots, and those of the peers that this service is exported to.
    pub(super) trust: Watch<Trust>,
    #[cfg(feature = "rustls_0_23")]
    pub(super) settings: Watch<crate::model::config::mesh::TlsSettings>,
    credential: Watch<Credential>,
    /// Without ALPN, and with that of HTTP.
    configs: Watch<Result<[Arc<ServerConfig>; 2]>>,
    capacity: Capacity,
}

/// Everything that a decision reads, as one value so that its parts agree.
pub(super) struct InboundView {
    pub(super) phase: Phase,
    pub(super) standing: TokenStatus,
    trust: Arc<Trust>,
    policy: Policy,
}

/// A finished handshake that has yet to be authorised.
pub(crate) struct Authenticated {
    tls: Box<Tls>,
    pub(crate) caller: Caller,
    /// Whether the handshake was made for HTTP, and so may have promised HTTP/2.
    pub(crate) for_http: bool,
    /// A further condition on which the connection stays open.
    pub(crate) condition: Option<Permit>,
    pub(crate) tally: Option<ConnectionRecorder>,
    place: ConnectionPermit,
}

/// What a connection is admitted for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// Bytes that nobody will look at.
    Bytes,
    /// Requests, each of which will be decided.
    Requests,
    /// Being told that it is denied.
    Refusal,
}

impl Inbound {
    pub(crate) fn new(
        sources: &TrustSources,
        trust: Watch<Trust>,
        policy: &Watch<Policy>,
        capacity: Capacity,
    ) -> Self {
        let inputs = (
            sources.phase.clone(),
            sources.standing.clone(),
            trust.clone(),
            policy.clone(),
            sources.settings.clone(),
        );
        let view = Watch::compile(inputs, |(phase, standing, trust, policy, settings)| {
            // The `mesh` entry applies to a host's own intentions too.
            let policy = match &*settings {
                Some(settings) => policy.with_normalization(settings.normalization()),
                None => Policy::clone(&policy),
            };
            InboundView {
                phase: *phase,
                standing: *standing,
                trust,
                policy,
            }
        });
        let settings = sources.settings.map(|mesh| {
            mesh.as_ref()
                .map(|mesh| mesh.tls.incoming.clone())
                .unwrap_or_default()
        });
        // The configuration reads these two at each handshake, so it need not be rebuilt when they change.
        let credential = sources.credential.clone();
        let trusted = trust.clone();
        let configs = Watch::compile(settings.clone(), move |settings| {
            let plain = mutual::mesh_server(&credential, &trusted, &settings, |_| Ok(()))?;
            let mut http = plain.clone();
            http.alpn_protocols = SERVED_PROTOCOLS.map(Vec::from).into();
            Ok([plain, http].map(Arc::new))
        });
        Self {
            view,
            trust,
            #[cfg(feature = "rustls_0_23")]
            settings,
            credential: sources.credential.clone(),
            configs,
            capacity,
        }
    }

    pub(super) fn stale_for(&self) -> Option<Duration> {
        self.view.stale_for().max(self.credential.stale_for())
    }

    /// A configuration for someone else's TLS stack, which runs `admit` within the handshake.
    #[cfg(feature = "rustls_0_23")]
    pub(super) fn config_with(
        &self,
        admit: impl Fn(crate::tls::trust::Verified) -> Result<()> + Send + Sync + 'static,
    ) -> Result<ServerConfig> {
        mutual::mesh_server(&self.credential, &self.trust, &self.settings.get(), admit)
    }
}

impl InboundView {
    pub(super) fn admit(&self, caller: &Caller, purpose: Purpose) -> Result<()> {
        self.vouch(caller)?;
        if caller.is_gateway() {
            let names_its_callers = !matches!(purpose, Purpose::Bytes);
            ensure!(
                names_its_callers,
                Denied,
                "the gateway brings HTTP requests, and this service takes bytes"
            );
            return Ok(());
        }
        let decision = self.policy.decide(caller.key());
        match purpose {
            Purpose::Refusal => Ok(()),
            Purpose::Requests if decision.depends_on_request() => Ok(()),
            Purpose::Bytes | Purpose::Requests => decision.into_result(caller.key()),
        }
    }

    fn vouch(&self, caller: &Caller) -> Result<()> {
        self.phase.before(Phase::Stopped)?;
        self.standing.check_admits()?;
        caller.check_still_trusted(&self.trust)
    }

    /// Normalises `request`, and returns who is making it.
    fn receive<B>(&self, sender: &Caller, request: &mut Request<B>) -> Result<Caller, Refusal> {
        let forwarded = sender
            .is_gateway()
            .then(|| forwarded::named_in(request.headers()));
        remove_forwarded_identity(request.headers_mut());
        self.policy.normalize(request)?;
        Ok(forwarded.map_or_else(
            || Ok(sender.clone()),
            |id| sender.speaking_for(id?, &self.trust),
        )?)
    }
}

impl Workload {
    /// Runs the server's side of mTLS over `io`, and checks the intentions.
    ///
    /// An intention about HTTP requests denies here, since nobody will look at them.
    pub async fn accept(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<InboundStream> {
        self.admit(
            self.authenticate(Box::new(io), false).await?,
            Purpose::Bytes,
        )
    }

    /// [`accept`](Self::accept) for a proxy with its own HTTP stack. It also admits a caller whose
    /// intention depends on the request, and the gateway, so **every request must then pass
    /// [`authorize_request`](Self::authorize_request)**. [`serve_http`](Self::serve_http) does both.
    pub async fn accept_for_requests(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<InboundStream> {
        self.admit(
            self.authenticate(Box::new(io), false).await?,
            Purpose::Requests,
        )
    }

    /// Decides whether `caller` may have a connection, and counts one. It takes no lock and does not wait.
    ///
    /// It is for a proxy that runs TLS itself: [`accept`](Self::accept) has done this already.
    pub fn authorize(&self, caller: &Caller) -> Result<Permit> {
        self.counted_permit(caller, Purpose::Bytes, &mut self.connection_from(caller))
    }

    /// Normalises `request` in place, and decides whether `caller` may make it. It takes no lock and
    /// does not wait. Pass on the request as it is afterwards.
    ///
    /// If the connection is from this cluster's gateway, the request is a peer's and is decided as such.
    /// Either way it is left with its real [`Caller`] among its extensions.
    ///
    /// The stream closes by itself only when its sender may make no request at all. To end this one if a later rule
    /// denies it, await the permit, and pass it to [`Body::until_revoked`](crate::Body::until_revoked) with the answer.
    pub fn authorize_request<B>(
        &self,
        caller: &Caller,
        request: &mut Request<B>,
    ) -> Result<Permit, Refusal> {
        let (permit, tally) = self.decide(caller, request)?;
        tally.into_iter().for_each(RequestRecorder::admitted);
        Ok(permit)
    }

    /// [`authorize_request`](Self::authorize_request), with what is to be told of the answer.
    pub(super) fn decide<B>(
        &self,
        caller: &Caller,
        request: &mut Request<B>,
    ) -> Result<(Permit, Option<RequestRecorder>), Refusal> {
        let (view, mut source) = (&self.0.inbound.view, None);
        let permit = view.peek().receive(caller, request).and_then(|caller| {
            request
                .extensions_mut()
                .insert(source.insert(caller.clone()).clone());
            // Kept so that a rule which arrives while the request is running can be tried on it.
            let (method, uri, headers) = (
                request.method().clone(),
                request.uri().clone(),
                request.headers().clone(),
            );
            Ok(view.permit(move |view| {
                view.vouch(&caller)?;
                let head = RequestHead {
                    method: &method,
                    uri: &uri,
                    headers: &headers,
                };
                view.policy
                    .decide_normalized(caller.key(), head)
                    .into_result(caller.key())
            })?)
        });
        let tally = self.request_from(source.as_ref().unwrap_or(caller), request);
        match permit {
            Ok(permit) => Ok((permit, tally)),
            Err(refusal) => {
                tally
                    .into_iter()
                    .for_each(|tally| tally.fail(refusal.error()));
                Err(refusal.in_dialect(ErrorFormat::of(request.headers())))
            }
        }
    }

    pub(super) fn request_from<B>(
        &self,
        caller: &Caller,
        request: &Request<B>,
    ) -> Option<RequestRecorder> {
        let meter = self
            .own_meters()?
            .of(Observer::Destination, caller.key(), &self.0.service);
        Some(RequestRecorder::new(meter, request.method(), request.uri()))
    }

    /// The gateway's connections carry many callers' requests, so it is the one to count them.
    pub(super) fn connection_from(&self, caller: &Caller) -> Option<ConnectionRecorder> {
        let meters = self.own_meters().filter(|_| !caller.is_gateway())?;
        Some(ConnectionRecorder::new(meters.of(
            Observer::Destination,
            caller.key(),
            &self.0.service,
        )))
    }

    pub(crate) async fn authenticate(
        &self,
        io: Box<dyn Transport>,
        for_http: bool,
    ) -> Result<Authenticated> {
        let inbound = &self.0.inbound;
        // Before the handshake, so that the caller moves on to another instance.
        inbound.view.peek().standing.check_admits()?;
        let ([plain, http], trusted) =
            (Result::clone(&inbound.configs.peek())?, inbound.trust.get());
        let handshake = Box::pin(async {
            let accepting = async {
                let started = LazyConfigAcceptor::new(Acceptor::default(), io).await?;
                // rustls fails a handshake in which both ends name protocols and share none.
                let mut offered = started.client_hello().alpn().into_iter().flatten();
                let agrees =
                    for_http && offered.any(|protocol| SERVED_PROTOCOLS.contains(&protocol));
                drop(offered);
                started.into_stream(if agrees { http } else { plain }).await
            };
            accepting
                .await
                .map_err(|error| provider::handshake_error(&error))
        });
        let tls = Box::new(Tls::from(
            clock::within(
                self.limits().handshake_timeout,
                "the TLS handshake",
                handshake,
            )
            .await?,
        ));
        let verified = mutual::other_end(tls.get_ref().1, Side::Client, &inbound.trust, &trusted)?;
        // Only now, so that a stranger cannot take a place.
        let place = inbound.capacity.take()?;
        let caller = Caller::new(verified, &self.0.service.partition)?;
        Ok(Authenticated {
            tally: self.connection_from(&caller),
            tls,
            caller,
            for_http,
            condition: None,
            place,
        })
    }

    pub(super) fn admit(
        &self,
        mut connection: Authenticated,
        purpose: Purpose,
    ) -> Result<InboundStream> {
        let permit = self.counted_permit(&connection.caller, purpose, &mut connection.tally)?;
        Ok(self.open(connection, permit))
    }

    pub(super) fn counted_permit(
        &self,
        caller: &Caller,
        purpose: Purpose,
        tally: &mut Option<ConnectionRecorder>,
    ) -> Result<Permit> {
        self.permit(caller, purpose)
            .inspect_err(|error| tally.iter_mut().for_each(|tally| tally.fail(error)))
    }

    pub(crate) fn permit(&self, caller: &Caller, purpose: Purpose) -> Result<Permit> {
        let caller = caller.clone();
        self.0
            .inbound
            .view
            .permit(move |view| view.admit(&caller, purpose))
    }

    pub(crate) fn open(
        &self,
        Authenticated {
            tls,
            caller,
            condition,
            tally,
            place,
            ..
        }: Authenticated,
        permit: Permit,
    ) -> InboundStream {
        let mut io = RevocableStream::new(tls, permit);
        (io.hold, io.tally) = (Some(self.hold()), tally);
        if let Some(condition) = condition {
            io.closer().close_on_revocation(&condition);
            io.closer().keep(condition);
        }
        InboundStream {
            io,
            caller,
            _place: place,
        }
    }
}
