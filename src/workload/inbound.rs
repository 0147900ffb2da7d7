//! Accepting: the handshake, and the check that follows it.

use std::{sync::Arc, time::Duration};

use http::{HeaderName, Request};
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;

use super::{
    Caller, InboundStream, Sources, Workload,
    stream::{Guarded, Tls, Transport},
};
use crate::{
    base::{
        capacity::{Capacity, Place},
        clock,
        error::Result,
        lifecycle::Phase,
        watch::{Permit, Watch},
    },
    identity::{Credential, Side, Trust, Verified, tls},
    intentions::{Policy, Refusal},
    mesh::Mesh,
    model::{ServiceKey, config::http_match::RequestHead},
};

const FORWARDED_CLIENT_CERT: HeaderName = HeaderName::from_static("x-forwarded-client-cert");

pub(super) struct Inbound {
    pub(super) view: Watch<View>,
    /// Our own roots, and those of the peers that this service is exported to.
    pub(super) trust: Watch<Trust>,
    #[cfg(feature = "rustls_0_23")]
    pub(super) settings: Watch<crate::model::config::mesh::TlsSettings>,
    credential: Watch<Credential>,
    config: Watch<Result<Arc<ServerConfig>>>,
    capacity: Capacity,
}

/// Everything that a decision reads, as one value so that its parts agree.
pub(super) struct View {
    pub(super) phase: Phase,
    trust: Arc<Trust>,
    policy: Policy,
}

/// A finished handshake that has yet to be authorised.
pub(super) struct Authenticated {
    tls: Box<Tls>,
    pub(super) caller: Caller,
    place: Place,
}

/// What a connection is admitted for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// Bytes that nobody will look at.
    Bytes,
    /// Requests, each of which will be decided.
    Requests,
    /// Being told that it is denied.
    Refusal,
}

impl Inbound {
    pub(super) async fn new(mesh: &Mesh, service: &ServiceKey, sources: &Sources) -> Result<Self> {
        let (policy, key) = (mesh.parts.intentions.policy(service.clone()).await?, service.clone());
        let exported_to = sources.bundles.combine(&mesh.exports().watch().await?, move |bundles, exports| {
            bundles.iter().filter(|bundle| exports.covers(&key, &bundle.peer)).cloned().collect::<Vec<_>>()
        });
        let trust = sources.roots.combine(&exported_to, |roots, bundles| Trust::new(roots, bundles));
        let held = (sources.phase.clone(), trust.clone(), policy.clone(), sources.settings.clone());
        let view = Watch::compile(&[&sources.phase, &trust, &policy, &sources.settings], move || {
            let (phase, trust, policy, settings) = &held;
            // The `mesh` entry applies to a host's own intentions too.
            let policy = match &*settings.get() {
                Some(settings) => policy.get().with_normalization(settings.normalization()),
                None => Policy::clone(&policy.get()),
            };
            View { phase: *phase.get(), trust: trust.get(), policy }
        });
        let settings = sources
            .settings
            .map(|mesh| mesh.as_ref().map(|mesh| mesh.tls.incoming.clone()).unwrap_or_default());
        let held = (sources.credential.clone(), trust.clone(), settings.clone());
        let config = Watch::compile(&[&settings], move || {
            tls::mesh_server(&held.0, &held.1, &held.2.get(), |_| Ok(())).map(Arc::new)
        });
        let capacity = Capacity::new(&mesh.parts.limits);
        Ok(Self {
            view,
            trust,
            #[cfg(feature = "rustls_0_23")]
            settings,
            credential: sources.credential.clone(),
            config,
            capacity,
        })
    }

    pub(super) fn stale_for(&self) -> Option<Duration> {
        self.view.stale_for().max(self.credential.stale_for())
    }

    /// A configuration for someone else's TLS stack, which runs `admit` within the handshake.
    #[cfg(feature = "rustls_0_23")]
    pub(super) fn config_with(
        &self,
        admit: impl Fn(Verified) -> Result<()> + Send + Sync + 'static,
    ) -> Result<ServerConfig> {
        tls::mesh_server(&self.credential, &self.trust, &self.settings.get(), admit)
    }
}

impl View {
    pub(super) fn admit(&self, caller: &Caller, purpose: Purpose) -> Result<()> {
        self.vouch(caller.verified())?;
        let decision = self.policy.decide(caller.key());
        match purpose {
            Purpose::Refusal => Ok(()),
            Purpose::Requests if decision.depends_on_request() => Ok(()),
            Purpose::Bytes | Purpose::Requests => decision.into_result(caller.key()),
        }
    }

    fn vouch(&self, caller: &Verified) -> Result<()> {
        self.phase.before(Phase::Stopped)?;
        self.trust.still_vouches_for(caller)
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
        let connection = self.authenticate(Box::new(io)).await?;
        let permit = self.permit(&connection.caller, Purpose::Bytes)?;
        Ok(self.open(connection, permit))
    }

    /// [`accept`](Self::accept) for a proxy with its own HTTP stack. It also admits a caller whose
    /// intention depends on the request, so **every request must then pass
    /// [`authorize_request`](Self::authorize_request)**. [`serve_http`](Self::serve_http) does both.
    pub async fn accept_for_requests(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<InboundStream> {
        let connection = self.authenticate(Box::new(io)).await?;
        let permit = self.permit(&connection.caller, Purpose::Requests)?;
        Ok(self.open(connection, permit))
    }

    /// Decides whether `caller` may have a connection. It takes no lock and does not wait.
    pub fn authorize(&self, caller: &Caller) -> Result<Permit> {
        self.permit(caller, Purpose::Bytes)
    }

    /// Normalises `request` in place, and decides whether `caller` may make it. It takes no lock and
    /// does not wait. Pass on the request as it is afterwards.
    pub fn authorize_request<B>(&self, caller: &Caller, request: &mut Request<B>) -> Result<Permit, Refusal> {
        let view = &self.0.inbound.view;
        // Only a gateway could be believed about who is behind it.
        request.headers_mut().remove(FORWARDED_CLIENT_CERT);
        view.peek().policy.normalize(request)?;
        // Kept so that a rule which arrives while the request is running can be tried on it.
        let (method, uri, headers, caller) =
            (request.method().clone(), request.uri().clone(), request.headers().clone(), caller.clone());
        Ok(view.permit(move |view| {
            view.vouch(caller.verified())?;
            let head = RequestHead { method: &method, uri: &uri, headers: &headers };
            view.policy.decide_normalized(caller.key(), head).into_result(caller.key())
        })?)
    }

    pub(super) async fn authenticate(&self, io: Box<dyn Transport>) -> Result<Authenticated> {
        let inbound = &self.0.inbound;
        let (acceptor, trusted) =
            (TlsAcceptor::from(Result::clone(&inbound.config.peek())?), inbound.trust.get());
        let handshake =
            Box::pin(async { acceptor.accept(io).await.map_err(|error| tls::handshake_error(&error)) });
        let tls = Box::new(Tls::from(
            clock::within(self.limits().handshake_timeout, "the TLS handshake", handshake).await?,
        ));
        let verified = tls::other_end(tls.get_ref().1, Side::Client, &inbound.trust, &trusted)?;
        // Only now, so that a stranger cannot take a place.
        let place = inbound.capacity.take()?;
        Ok(Authenticated { tls, place, caller: Caller::new(verified, &self.0.service.partition)? })
    }

    pub(super) fn permit(&self, caller: &Caller, purpose: Purpose) -> Result<Permit> {
        let caller = caller.clone();
        self.0.inbound.view.permit(move |view| view.admit(&caller, purpose))
    }

    pub(super) fn open(
        &self,
        Authenticated { tls, caller, place }: Authenticated,
        permit: Permit,
    ) -> InboundStream {
        let mut io = Guarded::new(tls, permit);
        io.hold = Some(self.hold());
        InboundStream { io, caller, _place: place }
    }
}
