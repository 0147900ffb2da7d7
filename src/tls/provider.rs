//! The crypto provider and the clock that every rustls configuration in this crate uses.

use std::{
    io,
    sync::{Arc, LazyLock},
    time::SystemTime,
};

use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, NamedGroup, OtherError, ServerConfig,
    SupportedProtocolVersion, WantsVerifier,
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs},
    server::NoServerSessionStorage,
    time_provider::TimeProvider,
    version::{TLS12, TLS13},
};
use rustls_pki_types::UnixTime;

use crate::{
    model::config::mesh::{TlsSettings, TlsVersion},
    runtime::{
        clock,
        error::{Error, ErrorKind, Result, error},
    },
};

static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let mut provider = aws_lc_rs::default_provider();
    // Fix the order of preference, so that it does not depend on which rustls features another
    // crate enables. AES-128-GCM comes first, as it does in Envoy.
    provider.cipher_suites.sort_by_key(|suite| {
        !suite
            .suite()
            .as_str()
            .is_some_and(|name| name.contains("AES_128"))
    });
    // A ClientHello carries key shares for the first hybrid group and the first classical group. In
    // this order the classical share needs no extra key generation, because X25519 is one half of
    // X25519MLKEM768.
    let preferred_groups = [
        NamedGroup::X25519MLKEM768,
        NamedGroup::X25519,
        NamedGroup::secp256r1,
    ];
    provider.kx_groups.sort_by_key(|group| {
        preferred_groups
            .iter()
            .position(|name| *name == group.name())
            .unwrap_or(preferred_groups.len())
    });
    Arc::new(provider)
});

pub(crate) fn provider() -> &'static Arc<CryptoProvider> {
    &PROVIDER
}

pub(crate) fn algorithms() -> &'static WebPkiSupportedAlgorithms {
    &PROVIDER.signature_verification_algorithms
}

/// Reads the operating system's root certificates, and skips those that cannot be read or parsed.
#[cfg(any(feature = "egress", feature = "remote", feature = "vault"))]
pub(crate) fn system_roots() -> rustls::RootCertStore {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}

/// Returns [`clock::now`] in the form that rustls and webpki take.
pub(crate) fn now() -> UnixTime {
    UnixTime::since_unix_epoch(
        clock::now()
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default(),
    )
}

/// Converts the error of a failed handshake, and keeps the rustls error, if there is one, as the
/// source.
///
/// If one of this crate's verifiers rejected the certificate, returns that verifier's own error.
pub(crate) fn handshake_error(error: &io::Error) -> Error {
    let tls_error = error
        .get_ref()
        .and_then(|inner| inner.downcast_ref::<rustls::Error>());
    let converted = match tls_error {
        Some(rustls::Error::InvalidCertificate(CertificateError::Other(OtherError(cause)))) => {
            Error::from_chain(ErrorKind::Untrusted, &**cause)
        }
        Some(cause @ rustls::Error::InvalidCertificate(_)) => error!(Untrusted, "{cause}"),
        _ => error!(Unavailable, "the TLS handshake failed: {error}"),
    };
    match tls_error {
        Some(source) => converted.with_source(source.clone()),
        None => converted,
    }
}

pub(crate) fn server_builder(
    settings: &TlsSettings,
) -> Result<ConfigBuilder<ServerConfig, WantsVerifier>> {
    let builder = ServerConfig::builder_with_details(PROVIDER.clone(), Arc::new(WallClock));
    builder
        .with_protocol_versions(&allowed_versions(settings))
        .map_err(|cause| error!(Internal, "{cause}"))
}

pub(crate) fn client_builder(
    settings: &TlsSettings,
) -> Result<ConfigBuilder<ClientConfig, WantsVerifier>> {
    let builder = ClientConfig::builder_with_details(PROVIDER.clone(), Arc::new(WallClock));
    builder
        .with_protocol_versions(&allowed_versions(settings))
        .map_err(|cause| error!(Internal, "{cause}"))
}

fn allowed_versions(settings: &TlsSettings) -> Vec<&'static SupportedProtocolVersion> {
    let all = [(TlsVersion::V1_3, &TLS13), (TlsVersion::V1_2, &TLS12)];
    all.into_iter()
        .filter_map(|(name, version)| settings.allows(name).then_some(version))
        .collect()
}

/// Disables session resumption in `config`, so that every connection runs a full handshake.
pub(crate) fn without_resumption(mut config: ServerConfig) -> ServerConfig {
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config
}

/// Makes rustls check validity periods against [`clock::now`], which follows tokio's clock in
/// tests.
#[derive(Debug)]
struct WallClock;

impl TimeProvider for WallClock {
    fn current_time(&self) -> Option<UnixTime> {
        Some(now())
    }
}

/// Expands to the methods of a rustls certificate verifier that check the handshake signature,
/// which proves that the other end holds its certificate's key. The methods delegate to rustls.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &rustls_pki_types::CertificateDer<'_>,
            signature: &rustls::DigitallySignedStruct,
        ) -> Result<rustls::client::danger::HandshakeSignatureValid, rustls::Error> {
            rustls::crypto::verify_tls12_signature(
                message,
                certificate,
                signature,
                $crate::tls::provider::algorithms(),
            )
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &rustls_pki_types::CertificateDer<'_>,
            signature: &rustls::DigitallySignedStruct,
        ) -> Result<rustls::client::danger::HandshakeSignatureValid, rustls::Error> {
            rustls::crypto::verify_tls13_signature(
                message,
                certificate,
                signature,
                $crate::tls::provider::algorithms(),
            )
        }

        fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
            $crate::tls::provider::algorithms().supported_schemes()
        }
    };
}

pub(crate) use verify_signatures;
