//! rustls configurations that follow a credential and a [`Trust`] as they change.
//!
//! Resumption is off everywhere, because a resumed session skips the verifier.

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

/// Who a client means to reach.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ExpectedServer {
    pub(crate) ids: Vec<SpiffeId>,
    pub(crate) peer: Option<PeerName>,
}

/// Accepts the callers that `trust` vouches for and `authorize` lets in.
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

/// A template that accepts no server at all, until [`expecting`] says which.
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

pub(crate) fn expecting(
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

/// The peering port asks for no certificate: only the secrets authenticate a dialer.
pub(crate) fn peering_server(credential: &Watch<Credential>) -> Result<ServerConfig> {
    let builder = server_builder(&TlsSettings::default())?.with_no_client_auth();
    let mut config = without_resumption(
        builder.with_cert_resolver(Arc::new(CertificateResolver(credential.clone()))),
    );
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}

/// Verifies the acceptor's DNS name against `roots` alone.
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

/// Who is at the other end of a finished handshake. `trust_at_start` is what `trust` held when it began.
pub(crate) fn other_end(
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

fn to_rustls_error(error: Error) -> rustls::Error {
    CertificateError::Other(OtherError(Arc::new(error))).into()
}

/// Presents whichever certificate is current.
#[derive(Debug)]
struct CertificateResolver(Watch<Credential>);

impl ResolvesServerCert for CertificateResolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.peek().key.clone())
    }
}

impl ResolvesClientCert for CertificateResolver {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.0.peek().key.clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

/// For a health check that is told to skip verification. Nothing in the mesh uses it.
#[derive(Debug)]
pub(crate) struct AnyServer;

impl ServerCertVerifier for AnyServer {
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
    /// None, or any stranger could list our peers.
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

#[derive(Debug)]
struct ServiceVerifier {
    trust: Watch<Trust>,
    expected: Arc<ExpectedServer>,
}

impl ServerCertVerifier for ServiceVerifier {
    /// The server name only routes. The identity is the SPIFFE ID.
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
