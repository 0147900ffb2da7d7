//! Accepting: the handshake, and the check that follows it.

use std::{sync::Arc, time::Duration};

use rustls::{ServerConfig, server::Acceptor};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::LazyConfigAcceptor;

use super::{
    TrustSources, Workload,
    authorize::{ConnectionPurpose, InboundView},
    caller::Caller,
    stream::{InboundStream, MeshTlsStream, RevocableStream},
};
use crate::{
    dataplane::{
        http::{SERVER_ALPN_PROTOCOLS, transport::Transport},
        telemetry::recorder::ConnectionRecorder,
    },
    policy::intentions::policy::Policy,
    runtime::{
        capacity::{Capacity, ConnectionPermit},
        clock,
        error::Result,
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
    configs: Watch<Result<ServerConfigs>>,
    capacity: Capacity,
}

#[derive(Clone)]
struct ServerConfigs {
    without_alpn: Arc<ServerConfig>,
    with_http_alpn: Arc<ServerConfig>,
}

/// A finished handshake that has yet to be authorised.
pub(crate) struct AuthenticatedConnection {
    tls: Box<MeshTlsStream>,
    pub(crate) caller: Caller,
    /// Whether the handshake was made for HTTP, and so may have promised HTTP/2.
    pub(crate) is_http: bool,
    /// A further condition on which the connection stays open.
    pub(crate) extra_permit: Option<Permit>,
    pub(crate) recorder: Option<ConnectionRecorder>,
    slot: ConnectionPermit,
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
            sources.token_status.clone(),
            trust.clone(),
            policy.clone(),
            sources.settings.clone(),
        );
        let view = Watch::compile(inputs, |(phase, token_status, trust, policy, settings)| {
            // The `mesh` entry applies to a host's own intentions too.
            let policy = match &*settings {
                Some(settings) => policy.with_normalization(settings.normalization()),
                None => Policy::clone(&policy),
            };
            InboundView {
                phase: *phase,
                token_status: *token_status,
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
        let verifier_trust = trust.clone();
        let configs = Watch::compile(settings.clone(), move |settings| {
            let plain = mutual::mesh_server(&credential, &verifier_trust, &settings, |_| Ok(()))?;
            let mut http = plain.clone();
            http.alpn_protocols = SERVER_ALPN_PROTOCOLS.map(Vec::from).into();
            Ok(ServerConfigs {
                without_alpn: Arc::new(plain),
                with_http_alpn: Arc::new(http),
            })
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
            ConnectionPurpose::Tcp,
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
            ConnectionPurpose::Http,
        )
    }

    pub(crate) async fn authenticate(
        &self,
        io: Box<dyn Transport>,
        is_http: bool,
    ) -> Result<AuthenticatedConnection> {
        let inbound = &self.0.inbound;
        // Before the handshake, so that the caller moves on to another instance.
        inbound.view.peek().token_status.check_admits()?;
        let configs = Result::clone(&inbound.configs.peek())?;
        let trust_at_start = inbound.trust.get();
        let handshake = Box::pin(async {
            let accepting = async {
                let started = LazyConfigAcceptor::new(Acceptor::default(), io).await?;
                // rustls fails a handshake in which both ends name protocols and share none.
                let mut offered = started.client_hello().alpn().into_iter().flatten();
                let use_alpn =
                    is_http && offered.any(|protocol| SERVER_ALPN_PROTOCOLS.contains(&protocol));
                drop(offered);
                let config = if use_alpn {
                    configs.with_http_alpn
                } else {
                    configs.without_alpn
                };
                started.into_stream(config).await
            };
            accepting
                .await
                .map_err(|error| provider::handshake_error(&error))
        });
        let timeout = self.limits().handshake_timeout;
        let tls = clock::within(timeout, "the TLS handshake", handshake).await?;
        let tls = Box::new(MeshTlsStream::from(tls));
        let (_, session) = tls.get_ref();
        let verified = mutual::other_end(session, Side::Client, &inbound.trust, &trust_at_start)?;
        // Only now, so that a stranger cannot take a place.
        let slot = inbound.capacity.take()?;
        let caller = Caller::new(verified, &self.0.service.partition)?;
        Ok(AuthenticatedConnection {
            recorder: self.inbound_connection_recorder(&caller),
            tls,
            caller,
            is_http,
            extra_permit: None,
            slot,
        })
    }

    pub(super) fn admit(
        &self,
        mut connection: AuthenticatedConnection,
        purpose: ConnectionPurpose,
    ) -> Result<InboundStream> {
        let permit =
            self.permit_or_record_denial(&connection.caller, purpose, &mut connection.recorder)?;
        Ok(self.open_stream(connection, permit))
    }

    pub(crate) fn open_stream(
        &self,
        connection: AuthenticatedConnection,
        permit: Permit,
    ) -> InboundStream {
        let AuthenticatedConnection {
            tls,
            caller,
            extra_permit,
            recorder,
            slot,
            ..
        } = connection;
        let mut io = RevocableStream::new(tls, permit);
        io.work_guard = Some(self.work_guard());
        io.recorder = recorder;
        if let Some(extra_permit) = extra_permit {
            io.close_handle().close_on_revocation(&extra_permit);
            io.close_handle().keep_permit(extra_permit);
        }
        InboundStream {
            io,
            caller,
            _slot: slot,
        }
    }
}
