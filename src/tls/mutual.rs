//! rustls configurations for mesh traffic and for the peering port. The mesh configurations read
//! the current [`Credential`] and [`Trust`] at each handshake, so they need not be rebuilt when
//! either changes.
//!
//! Session resumption is disabled everywhere, because a resumed session skips the verifier.

use std::{fmt, sync::Arc};

use rustls::{
    CertificateError, ClientConfig, CommonState, DistinguishedName, OtherError, RootCertStore,
    ServerConfig, SignatureScheme,
    client::{
        ResolvesClientCert, Resumption,
        danger::{ServerCertVerified, ServerCertVerifier},
    },
    server::{
        ClientHello, ResolvesServerCert,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
};
use rustls_pki_types::{CertificateDer, ServerName, UnixTime};

use super::{
    credential::Credential,
    provider::{client_builder, now, server_builder, verify_signatures, without_resumption},
    trust::{Side, Trust, Verified},
};
use crate::{
    model::{PeerName, SpiffeId, config::mesh::TlsSettings},
    runtime::{
        error::{Error, Result, ensure},
        watch::Watch,
    },
};

/// The identity that a client requires of the server.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ExpectedServer {
    /// The server must have one of these SPIFFE IDs.
    pub(crate) ids: Vec<SpiffeId>,
    /// The peering that the server must belong to, or `None` for a local server.
    pub(crate) peer: Option<PeerName>,
}

/// Returns a server configuration that accepts a client if `trust` verifies its certificate and
/// `authorize` then returns `Ok`.
pub(crate) fn mesh_server(
    credential: &Watch<Credential>,
    trust: &Watch<Trust>,
    settings: &TlsSettings,
    authorize: impl Fn(Verified) -> Result<()> + Send + Sync + 'static,
) -> Result<ServerConfig> {
    let verifier = Arc::new(CallerVerifier {
        trust: trust.clone(),
        authorize: Box::new(authorize),
    });
    let builder = server_builder(settings)?.with_client_cert_verifier(verifier);
    Ok(without_resumption(builder.with_cert_resolver(Arc::new(
        CertificateResolver(credential.clone()),
    ))))
}

/// Returns a template for client configurations. The template itself rejects every server: pass it
/// to [`with_expected_server`] to say which server to accept.
pub(crate) fn mesh_client(
    credential: &Watch<Credential>,
    trust: &Watch<Trust>,
    settings: &TlsSettings,
) -> Result<ClientConfig> {
    let reject_all = Arc::new(ServiceVerifier {
        trust: trust.clone(),
        expected: Arc::default(),
    });
    let builder = client_builder(settings)?
        .dangerous()
        .with_custom_certificate_verifier(reject_all);
    let mut config =
        builder.with_client_cert_resolver(Arc::new(CertificateResolver(credential.clone())));
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// Returns a copy of `template` that accepts only the `expected` server.
pub(crate) fn with_expected_server(
    template: &ClientConfig,
    trust: &Watch<Trust>,
    expected: &Arc<ExpectedServer>,
) -> ClientConfig {
    let mut config = template.clone();
    config
        .dangerous()
        .set_certificate_verifier(Arc::new(ServiceVerifier {
            trust: trust.clone(),
            expected: expected.clone(),
        }));
    config
}

/// Returns the server configuration for the peering port. It requests no client certificate,
/// because a dialing peer authenticates with its peering secret alone.
pub(crate) fn peering_server(credential: &Watch<Option<Credential>>) -> Result<ServerConfig> {
    let builder = server_builder(&TlsSettings::default())?.with_no_client_auth();
    let mut config = without_resumption(
        builder.with_cert_resolver(Arc::new(PeeringResolver(credential.clone()))),
    );
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}

/// Returns the client configuration for dialing a peer. It verifies the accepting cluster's DNS
/// name, and trusts only `roots`.
pub(crate) fn peering_client(roots: Vec<CertificateDer<'static>>) -> Result<ClientConfig> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots);
    let mut config = client_builder(&TlsSettings::default())?
        .with_root_certificates(store)
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}

/// Returns the verified identity at the other end of a completed handshake. `side` says whether
/// that other end is the client or the server.
///
/// `trust_at_start` is the value that `trust` had when the handshake began. If `trust` has changed
/// since then, the chain is verified again.
pub(crate) fn verified_remote(
    session: &CommonState,
    side: Side,
    trust: &Watch<Trust>,
    trust_at_start: &Arc<Trust>,
) -> Result<Verified> {
    let chain = session.peer_certificates().unwrap_or_default();
    let current = trust.get();
    if Arc::ptr_eq(&current, trust_at_start) {
        current.identify_verified(chain, side, now())
    } else {
        current.verify(chain, side, now())
    }
}

impl ExpectedServer {
    /// Fails with `Untrusted` unless `server` has one of the expected IDs and belongs to the
    /// expected peering.
    pub(crate) fn check(&self, server: &Verified) -> Result<()> {
        let expected_id = || {
            self.ids
                .first()
                .map(ToString::to_string)
                .unwrap_or_default()
        };
        let is_expected = self.ids.contains(&server.id) && self.peer == server.peer;
        ensure!(
            is_expected,
            Untrusted,
            "asked for {}, but the server is {}",
            expected_id(),
            server.id
        );
        Ok(())
    }
}

/// Verifies a chain against the current value of `trust`. rustls passes the leaf and the
/// intermediates separately, so this joins them first.
fn verify(
    trust: &Watch<Trust>,
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    side: Side,
    now: UnixTime,
) -> Result<Verified> {
    let chain: Vec<_> = std::iter::once(leaf)
        .chain(intermediates)
        .map(|der| CertificateDer::from(&**der))
        .collect();
    trust.get().verify(&chain, side, now)
}

/// Wraps `error` in a rustls error, from which `provider::handshake_error` recovers it.
fn to_rustls_error(error: Error) -> rustls::Error {
    CertificateError::Other(OtherError(Arc::new(error))).into()
}

/// Presents whichever certificate is current.
#[derive(Debug)]
struct CertificateResolver(Watch<Credential>);

impl ResolvesServerCert for CertificateResolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.peek().for_handshake()
    }
}

impl ResolvesClientCert for CertificateResolver {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.0.peek().for_handshake()
    }

    fn has_certs(&self) -> bool {
        true
    }
}

/// Presents the peering port's current certificate. A server has none if it started while its CA was
/// away.
#[derive(Debug)]
struct PeeringResolver(Watch<Option<Credential>>);

impl ResolvesServerCert for PeeringResolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Option::as_ref(&self.0.peek())?.for_handshake()
    }
}

/// Accepts any server certificate. This is only for health checks that are configured to skip
/// verification, and never for mesh traffic.
#[derive(Debug)]
pub(crate) struct NoServerVerification;

impl ServerCertVerifier for NoServerVerification {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    verify_signatures!();
}

/// Verifies a client's certificate against the [`Trust`], and then passes the client's identity to
/// `authorize`.
struct CallerVerifier {
    trust: Watch<Trust>,
    authorize: Box<dyn Fn(Verified) -> Result<()> + Send + Sync>,
}

impl fmt::Debug for CallerVerifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallerVerifier").finish_non_exhaustive()
    }
}

impl ClientCertVerifier for CallerVerifier {
    /// Returns no hints, because the names of the roots would reveal to any unauthenticated client
    /// who this cluster's peers are.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        verify(&self.trust, leaf, intermediates, Side::Client, now)
            .and_then(&self.authorize)
            .map_err(to_rustls_error)?;
        Ok(ClientCertVerified::assertion())
    }

    verify_signatures!();
}

/// Verifies a server's certificate against the [`Trust`], and checks that the server has the
/// `expected` identity.
#[derive(Debug)]
struct ServiceVerifier {
    trust: Watch<Trust>,
    expected: Arc<ExpectedServer>,
}

impl ServerCertVerifier for ServiceVerifier {
    /// Ignores the server name, which is used only for routing. The server's identity is its SPIFFE
    /// ID.
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let server =
            verify(&self.trust, leaf, intermediates, Side::Server, now).map_err(to_rustls_error)?;
        self.expected.check(&server).map_err(to_rustls_error)?;
        Ok(ServerCertVerified::assertion())
    }

    verify_signatures!();
}
