//! Test certificates, and TLS clients that skip server verification. Tests use them to act as a
//! foreign or misbehaving endpoint, which meshpact's own API does not allow.

use std::{fs, io, net::SocketAddr, path::PathBuf, sync::Arc};

use meshpact::{Cluster, parts::Authority};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair, SanType,
};
use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::aws_lc_rs,
};
use rustls_pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

/// A certificate chain and the private key of its leaf.
pub type ChainAndKey = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

/// A certificate authority that signs any certificate, without checking its contents.
pub struct TestCa {
    /// The CA's chain in PEM, from its own certificate up to the root.
    pub chain: String,
    /// The CA's private key in PEM.
    pub key: String,
    issuer: Issuer<'static, KeyPair>,
}

impl TestCa {
    pub fn root() -> Self {
        Self::new(None)
    }

    pub fn intermediate(&self) -> Self {
        Self::new(Some(self))
    }

    fn new(parent: Option<&Self>) -> Self {
        let mut params = params_with_uris(&[]);
        let key = KeyPair::generate().unwrap();
        params
            .distinguished_name
            .push(DnType::CommonName, uuid::Uuid::new_v4().to_string());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let chain = match parent {
            Some(parent) => params.signed_by(&key, &parent.issuer).unwrap().pem() + &parent.chain,
            None => params.self_signed(&key).unwrap().pem(),
        };
        Self {
            chain,
            key: key.serialize_pem(),
            issuer: Issuer::new(params, key),
        }
    }

    /// Returns the certificate of this CA itself.
    pub fn certificate(&self) -> CertificateDer<'static> {
        CertificateDer::from_pem_slice(self.chain.as_bytes()).unwrap()
    }

    /// Returns an [`Authority`] that signs with this CA, in the trust domain `<datacenter>.test`.
    pub fn authority(&self, datacenter: &str) -> Authority {
        let domain = format!("{datacenter}.test");
        Authority::builder(datacenter)
            .existing(&self.chain, &self.key)
            .trust_domain(&domain)
            .build()
            .unwrap()
    }

    /// Starts a cluster whose certificates are signed by this CA.
    pub async fn cluster(&self, datacenter: &str) -> Cluster {
        super::cluster_builder(datacenter)
            .identity(self.authority(datacenter))
            .start()
            .await
            .unwrap()
    }

    /// Returns a certificate for 127.0.0.1 and its key, both in PEM. The certificate can be used by
    /// a server or a client, and expires on 1 January of `year`.
    pub fn loopback_certificate(&self, year: i32) -> (String, String) {
        let mut params = CertificateParams::new(["127.0.0.1".into()]).unwrap();
        let key = KeyPair::generate().unwrap();
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        (
            params.signed_by(&key, &self.issuer).unwrap().pem(),
            key.serialize_pem(),
        )
    }

    /// Signs a certificate with `params` for a new key. The returned chain holds only the leaf.
    pub fn sign(&self, params: &CertificateParams) -> ChainAndKey {
        let key = KeyPair::generate().unwrap();
        (
            vec![params.signed_by(&key, &self.issuer).unwrap().into()],
            key.into(),
        )
    }
}

/// The TLS files of one client or server, in a temporary directory. A test can overwrite them.
pub struct PemFiles {
    pub ca: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
    _directory: TempDir,
}

impl PemFiles {
    /// Creates files that trust `ca` and hold a certificate issued by `ca`.
    pub fn issued_by(ca: &TestCa) -> Self {
        let directory = TempDir::new().unwrap();
        let [roots, certificate, key] =
            ["ca.pem", "cert.pem", "key.pem"].map(|name| directory.path().join(name));
        let files = Self {
            ca: roots,
            certificate,
            key,
            _directory: directory,
        };
        files.trust(ca);
        files.set_certificate(ca.loopback_certificate(2100));
        files
    }

    /// Overwrites the CA file with the chain of `ca`.
    pub fn trust(&self, ca: &TestCa) {
        fs::write(&self.ca, &ca.chain).unwrap();
    }

    /// Overwrites the certificate and key files.
    pub fn set_certificate(&self, (certificate, key): (String, String)) {
        fs::write(&self.certificate, certificate).unwrap();
        fs::write(&self.key, key).unwrap();
    }
}

/// Returns certificate parameters with an empty subject and `uris` as the only SANs.
pub fn params_with_uris(uris: &[&str]) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.subject_alt_names = uris
        .iter()
        .map(|uri| SanType::URI((*uri).try_into().unwrap()))
        .collect();
    params
}

/// Returns the SPIFFE ID that `service` has under [`TestCa::authority`].
pub fn test_spiffe_id(datacenter: &str, service: &str) -> String {
    format!("spiffe://{datacenter}.test/ns/default/dc/{datacenter}/svc/{service}")
}

/// Returns a TLS client config that accepts any server certificate, and presents `identity` as its
/// client certificate, if there is one.
pub fn insecure_client_config(
    identity: Option<ChainAndKey>,
    versions: &[&'static rustls::SupportedProtocolVersion],
) -> ClientConfig {
    let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let builder = builder
        .with_protocol_versions(versions)
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AcceptAnyServer));
    match identity {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key).unwrap(),
        None => builder.with_no_client_auth(),
    }
}

/// Opens a TLS connection to `address`, with `server_name` as the SNI.
pub async fn tls_connect(
    address: SocketAddr,
    server_name: &str,
    config: ClientConfig,
) -> io::Result<TlsStream<TcpStream>> {
    let socket = TcpStream::connect(address).await?;
    let server_name = ServerName::try_from(server_name.to_owned()).unwrap();
    super::with_timeout(TlsConnector::from(Arc::new(config)).connect(server_name, socket)).await
}

/// Returns whether the echo service at `address` serves a client that presents `identity`.
pub async fn accepts_client(
    address: SocketAddr,
    server_name: &str,
    identity: Option<ChainAndKey>,
) -> bool {
    match tls_connect(
        address,
        server_name,
        insecure_client_config(identity, rustls::ALL_VERSIONS),
    )
    .await
    {
        Ok(mut stream) => super::echoes(&mut stream).await,
        Err(_) => false,
    }
}

#[derive(Debug)]
struct AcceptAnyServer;

type SignatureResult = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for AcceptAnyServer {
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

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> SignatureResult {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> SignatureResult {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        aws_lc_rs::default_provider()
            .signature_verification_algorithms
            .supported_schemes()
    }
}
