//! The inbound side of a workload: the mTLS handshake that authenticates a caller, and the opening
//! of its stream. `authorize` decides whether the caller is allowed.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use rustls::{ServerConfig, server::Acceptor};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::LazyConfigAcceptor;

use super::{
    TrustSources, Workload,
    authorize::{ConnectionPurpose, InboundView},
    caller::{Caller, SocketEnds},
    limits::{LimitUsage, ServiceLimits, slots::ConnectionSlot},
    stream::{InboundStream, MeshTlsStream, RevocableStream},
};
use crate::{
    dataplane::{
        http::{
            alpn::{Alpn, HTTP_PROTOCOLS},
            transport::Transport,
        },
        telemetry::recorder::ConnectionRecorder,
    },
    model::config::proxy_settings::InboundSettings,
    policy::intentions::policy::Policy,
    runtime::{
        capacity::{Capacity, ConnectionPermit},
        clock,
        error::Result,
        reset::Reset,
        watch::{Permit, Watch},
    },
    tls::{
        credential::Credential,
        mutual, provider,
        trust::{Side, Trust},
    },
};

/// The state with which a workload accepts connections.
pub(super) struct Inbound {
    /// The state that authorization decisions are based on.
    pub(super) view: Watch<InboundView>,
    pub(super) usage: LimitUsage,
    /// The local roots, and the roots of the peers that this service is exported to.
    pub(super) trust: Watch<Trust>,
    /// The `mesh` entry's TLS settings for incoming connections.
    #[cfg(feature = "rustls_0_23")]
    pub(super) settings: Watch<crate::model::config::mesh::TlsSettings>,
    credential: Watch<Credential>,
    /// The TLS configurations, or the error that prevented building them.
    configs: Watch<Result<ServerConfigs>>,
    /// The limit on inbound connections.
    capacity: Capacity,
    /// The settings from a sidecar's `Config` maps, which override the workload's own limits.
    pub(super) overrides: OnceLock<Watch<InboundSettings>>,
}

#[derive(Clone)]
struct ServerConfigs {
    without_alpn: Arc<ServerConfig>,
    with_http_alpn: Arc<ServerConfig>,
}

/// An inbound connection that has completed its handshake and has not been authorized yet.
pub(crate) struct AuthenticatedConnection {
    tls: Box<MeshTlsStream>,
    pub(crate) caller: Caller,
    /// Whether the handshake was made for HTTP, in which case ALPN may have selected HTTP/2.
    pub(crate) is_http: bool,
    pub(super) alpn: Alpn,
    /// An additional permit whose revocation also closes the connection. A gateway puts the permit
    /// for its route here.
    pub(crate) extra_permit: Option<Permit>,
    pub(crate) recorder: Option<ConnectionRecorder>,
    /// The connection's slot under the connection limit.
    slot: ConnectionPermit,
}

impl Inbound {
    pub(super) fn new(
        sources: &TrustSources,
        trust: Watch<Trust>,
        policy: &Watch<Policy>,
        limits: Watch<ServiceLimits>,
        capacity: Capacity,
    ) -> Self {
        let inputs = (
            sources.phase.clone(),
            sources.token_status.clone(),
            trust.clone(),
            (policy.clone(), limits),
            sources.settings.clone(),
        );
        let view = Watch::derive_always(
            inputs,
            |(phase, token_status, trust, (policy, limits), settings)| {
                // Apply the `mesh` entry's request normalization here, so that it also covers
                // intentions that the host program supplies.
                let policy = match &*settings {
                    Some(settings) => policy.with_normalization(settings.normalization()),
                    None => Policy::clone(&policy),
                };
                InboundView {
                    phase: *phase,
                    token_status: *token_status,
                    trust,
                    policy,
                    limits,
                }
            },
        );
        let settings = sources.settings.map(|mesh| {
            mesh.as_ref()
                .map(|mesh| mesh.tls.incoming.clone())
                .unwrap_or_default()
        });
        // The TLS configuration reads the credential and the trust at each handshake, so it does
        // not need to be rebuilt when they change.
        let credential = sources.credential.clone();
        let verifier_trust = trust.clone();
        let configs = Watch::derive_always(settings.clone(), move |settings| {
            let without_alpn =
                mutual::mesh_server(&credential, &verifier_trust, &settings, |_| Ok(()))?;
            let mut with_http_alpn = without_alpn.clone();
            with_http_alpn.alpn_protocols = HTTP_PROTOCOLS
                .iter()
                .map(|protocol| protocol.to_vec())
                .collect();
            Ok(ServerConfigs {
                without_alpn: Arc::new(without_alpn),
                with_http_alpn: Arc::new(with_http_alpn),
            })
        });
        Self {
            view,
            usage: LimitUsage::default(),
            trust,
            #[cfg(feature = "rustls_0_23")]
            settings,
            credential: sources.credential.clone(),
            configs,
            capacity,
            overrides: OnceLock::new(),
        }
    }

    pub(super) fn overrides(&self) -> InboundSettings {
        self.overrides
            .get()
            .map(|overrides| **overrides.peek())
            .unwrap_or_default()
    }

    pub(super) fn stale_for(&self) -> Option<Duration> {
        self.view.stale_for().max(self.credential.stale_for())
    }

    /// Returns a TLS configuration for a host program that runs TLS itself. The configuration calls
    /// `admit` during each handshake, and an error from `admit` fails the handshake.
    #[cfg(feature = "rustls_0_23")]
    pub(super) fn config_with(
        &self,
        admit: impl Fn(crate::tls::trust::Verified) -> Result<()> + Send + Sync + 'static,
    ) -> Result<ServerConfig> {
        mutual::mesh_server(&self.credential, &self.trust, &self.settings.get(), admit)
    }
}

impl Workload {
    /// Runs the server side of the mTLS handshake over `io`, and checks the intentions.
    ///
    /// A caller whose intention has HTTP permissions is denied, because nothing will check its
    /// requests.
    ///
    /// # Errors
    ///
    /// Fails with `Untrusted` if the caller's certificate is not trusted, with `Denied` if the
    /// intentions deny the caller, and with `Unavailable` if the handshake fails, a connection
    /// limit is reached, or the workload is not admitting callers.
    pub async fn accept(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<InboundStream> {
        // `false` means that no HTTP protocols are offered in ALPN.
        self.admit(
            self.authenticate_host_stream(io, false).await?,
            ConnectionPurpose::Tcp,
        )
    }

    /// Like [`accept`](Self::accept), for a proxy with its own HTTP stack. It also admits two kinds
    /// of caller that `accept` rejects: this partition's gateway, which forwards the HTTP requests
    /// of peers, and callers whose intention depends on the request. So **every request must then
    /// pass [`authorize_request`](Self::authorize_request)**. An
    /// [`AuthorizeLayer`](crate::AuthorizeLayer) does that for a tower service, and
    /// [`serve_http`](Self::serve_http) both accepts connections and authorizes their requests.
    ///
    /// # Errors
    ///
    /// Fails as [`accept`](Self::accept) does.
    pub async fn accept_for_requests(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<InboundStream> {
        // ALPN offers nothing, because the host program's HTTP stack decides the protocol.
        let offers_http_alpn = false;
        self.admit(
            self.authenticate_host_stream(io, offers_http_alpn).await?,
            ConnectionPurpose::Http,
        )
    }

    /// Makes a sidecar's `settings` override the handshake timeout and `MaxInboundConnections`.
    pub(crate) fn override_inbound_limits(&self, settings: Watch<InboundSettings>) {
        _ = self.0.inbound.overrides.set(settings);
    }

    /// Like [`authenticate`](Self::authenticate), for a stream that the host program has accepted.
    pub(super) async fn authenticate_host_stream(
        &self,
        io: impl Transport + 'static,
        is_http: bool,
    ) -> Result<AuthenticatedConnection> {
        let socket_ends = SocketEnds::of(&io);
        self.authenticate(Box::new(io), socket_ends, is_http).await
    }

    /// Runs the server side of the mTLS handshake, and identifies the caller. If `is_http` is set,
    /// HTTP protocols are offered in ALPN.
    pub(crate) async fn authenticate(
        &self,
        io: Box<dyn Transport>,
        socket_ends: Option<SocketEnds>,
        is_http: bool,
    ) -> Result<AuthenticatedConnection> {
        let inbound = &self.0.inbound;
        // Refuse before the handshake, so that the caller sees a failure to connect and tries
        // another instance.
        inbound.view.peek().token_status.ensure_not_locked_out()?;
        let configs = Result::clone(&inbound.configs.peek())?;
        let trust_at_start = inbound.trust.get();
        let handshake = Box::pin(async {
            let accepting = async {
                let start_handshake = LazyConfigAcceptor::new(Acceptor::default(), io).await?;
                // rustls fails a handshake if both sides list ALPN protocols and have none in
                // common. So use ALPN only if the client offers a protocol that this server
                // supports.
                let mut offered_protocols =
                    start_handshake.client_hello().alpn().into_iter().flatten();
                let use_alpn =
                    is_http && offered_protocols.any(|protocol| HTTP_PROTOCOLS.contains(&protocol));
                drop(offered_protocols);
                let config = if use_alpn {
                    configs.with_http_alpn
                } else {
                    configs.without_alpn
                };
                start_handshake.into_stream(config).await
            };
            accepting
                .await
                .map_err(|error| provider::handshake_error(&error))
        });
        let timeout = inbound
            .overrides()
            .handshake_timeout
            .filter(|timeout| !timeout.is_zero());
        let timeout = timeout.unwrap_or(self.limits().handshake_timeout);
        let tls = clock::with_timeout(timeout, "the TLS handshake", handshake).await?;
        let tls = Box::new(MeshTlsStream::from(tls));
        let (_, session) = tls.get_ref();
        let verified =
            mutual::verified_remote(session, Side::Client, &inbound.trust, &trust_at_start)?;
        let caller = Caller::new(verified, &self.0.service.partition, socket_ends)?;
        // Take a connection slot only after the handshake, so that unauthenticated clients cannot
        // use the slots up.
        let slot = inbound
            .capacity
            .try_acquire_for(caller.key().scope(), caller.key())?;
        Ok(AuthenticatedConnection {
            recorder: self.inbound_connection_recorder(&caller),
            alpn: Alpn::from_protocol(session.alpn_protocol()),
            tls,
            caller,
            is_http,
            extra_permit: None,
            slot,
        })
    }

    /// Authorizes `connection` for `purpose`, and opens its stream.
    pub(super) fn admit(
        &self,
        mut connection: AuthenticatedConnection,
        purpose: ConnectionPurpose,
    ) -> Result<InboundStream> {
        let permit =
            self.permit_or_record_denial(&connection.caller, purpose, &mut connection.recorder)?;
        match self.limit_connection(&connection.caller, purpose) {
            Ok(slot) => Ok(self.open_stream(connection, permit, Some(slot))),
            Err(refusal) => {
                // Abort the stream, because the caller would take a plain close for a denial.
                let mut stream = self.open_stream(connection, permit, None);
                stream.fail(refusal.error());
                stream.set_reset_on_drop(true);
                Err(refusal.error().clone())
            }
        }
    }

    /// Turns an authorized connection into a stream that closes when `permit` is revoked.
    pub(super) fn open_stream(
        &self,
        connection: AuthenticatedConnection,
        permit: Permit,
        service_slot: Option<ConnectionSlot>,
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
        io.pacer = Some(self.io_pacer(&caller));
        _ = caller.close_handle().set(io.close_handle());
        if let Some(extra_permit) = extra_permit {
            io.close_handle().close_on_revocation(&extra_permit);
            io.close_handle().keep_permit(extra_permit);
        }
        InboundStream {
            io,
            caller,
            _slot: slot,
            _service_slot: service_slot,
        }
    }
}
