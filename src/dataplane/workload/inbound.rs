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
    channel::{Channel, MeshTlsStream},
    limits::{LimitUsage, ServiceLimits, slots::ConnectionSlot},
    stream::{InboundStream, RevocableStream},
};
use crate::{
    dataplane::{
        http::{
            alpn::{Alpn, CARRIER_PROTOCOLS, HTTP_PROTOCOLS, TUNNEL_PROTOCOLS},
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
        trust::{Side, Trust, Verified},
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
    pub(super) capacity: Capacity,
    /// The settings from a sidecar's `Config` maps, which override the workload's own limits.
    pub(super) overrides: OnceLock<Watch<InboundSettings>>,
}

/// What a server can take on a new connection, which decides the protocols that it agrees to in ALPN.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Serves {
    /// One byte stream, in a protocol that the host program chooses.
    OneStream,
    /// One byte stream, or a carrier with many.
    Streams,
    Http,
    /// The tunnel of a peer's dial-out gateway.
    Tunnel,
}

/// The configuration for each kind of [`Serves`], in the order of [`Serves::ALL`].
type ServerConfigs = [Arc<ServerConfig>; Serves::ALL.len()];

impl Serves {
    const ALL: [Self; 4] = [Self::OneStream, Self::Streams, Self::Http, Self::Tunnel];

    fn protocols(self) -> &'static [&'static [u8]] {
        match self {
            Self::OneStream => &[],
            Self::Streams => CARRIER_PROTOCOLS,
            Self::Http => HTTP_PROTOCOLS,
            Self::Tunnel => TUNNEL_PROTOCOLS,
        }
    }
}

/// An inbound connection that has completed its handshake and has not been authorized yet. It may also
/// be one call on a carrier.
pub(crate) struct AuthenticatedConnection {
    pub(super) channel: Box<dyn Channel>,
    pub(crate) caller: Caller,
    /// Whether the handshake was made for HTTP, in which case ALPN may have selected HTTP/2.
    pub(crate) is_http: bool,
    pub(super) alpn: Alpn,
    /// An additional permit whose revocation also closes the connection. A gateway puts the permit
    /// for its route here.
    pub(crate) extra_permit: Option<Permit>,
    pub(crate) recorder: Option<ConnectionRecorder>,
    /// The connection's slot under the connection limit.
    pub(super) slot: ConnectionPermit,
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
            let base = mutual::mesh_server(&credential, &verifier_trust, &settings, |_| Ok(()))?;
            Ok(Serves::ALL.map(|serves| {
                let mut config = base.clone();
                config.alpn_protocols = serves.protocols().iter().map(|it| it.to_vec()).collect();
                Arc::new(config)
            }))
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
        admit: impl Fn(Verified) -> Result<()> + Send + Sync + 'static,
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
        self.admit(
            self.authenticate_host_stream(io, Serves::OneStream).await?,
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
        self.admit(
            self.authenticate_host_stream(io, Serves::OneStream).await?,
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
        serves: Serves,
    ) -> Result<AuthenticatedConnection> {
        let socket_ends = SocketEnds::of(&io);
        self.authenticate(Box::new(io), socket_ends, serves).await
    }

    /// Runs the server side of the mTLS handshake, and identifies the caller.
    pub(crate) async fn authenticate(
        &self,
        io: Box<dyn Transport>,
        socket_ends: Option<SocketEnds>,
        serves: Serves,
    ) -> Result<AuthenticatedConnection> {
        let inbound = &self.0.inbound;
        let (tls, verified) = self.accept_tls(io, serves).await?;
        let (_, session) = tls.get_ref();
        let caller = Caller::new(verified, &self.0.service.partition, socket_ends)?;
        // Take a connection slot only after the handshake, so that unauthenticated clients cannot
        // use the slots up.
        let slot = inbound
            .capacity
            .try_acquire_for(caller.key().scope(), caller.key())?;
        let alpn = Alpn::from_protocol(session.alpn_protocol());
        Ok(AuthenticatedConnection {
            // A carrier is not counted, because each of its calls is.
            recorder: (alpn != Alpn::Carrier)
                .then(|| self.inbound_connection_recorder(&caller))
                .flatten(),
            alpn,
            channel: tls,
            caller,
            is_http: serves == Serves::Http,
            extra_permit: None,
            slot,
        })
    }

    /// Runs the server side of the mTLS handshake, and returns the client's verified certificate.
    pub(super) async fn accept_tls(
        &self,
        io: Box<dyn Transport>,
        serves: Serves,
    ) -> Result<(Box<MeshTlsStream>, Verified)> {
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
                let use_alpn = offered_protocols.any(|it| serves.protocols().contains(&it));
                drop(offered_protocols);
                let agreed = if use_alpn { serves } else { Serves::OneStream };
                start_handshake
                    .into_stream(configs[agreed as usize].clone())
                    .await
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
        Ok((tls, verified))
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
            channel,
            caller,
            extra_permit,
            recorder,
            slot,
            ..
        } = connection;
        let mut io = RevocableStream::new(channel, permit);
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
