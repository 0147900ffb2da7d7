//! The certificate authority of a Consul cluster, and bare TLS endpoints that stand in for the
//! cluster's Envoy proxies.

use std::{net::SocketAddr, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use meshpact::parts::{Authority, CertificateRequest, Identity};
use rcgen::KeyPair;
use rustls::{ServerConfig, crypto::aws_lc_rs};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, client::TlsStream};

use crate::support::*;

/// A CA whose root names its trust domain, as the root of Consul's built-in CA does.
pub struct Ca {
    pub datacenter: String,
    pub domain: String,
    authority: Authority,
}

impl Ca {
    /// Creates a CA for the trust domain `<datacenter>.consul`.
    pub fn new(datacenter: &str) -> Self {
        Self::with_domain(datacenter, &format!("{datacenter}.consul"))
    }

    pub fn with_domain(datacenter: &str, domain: &str) -> Self {
        let authority = Authority::builder(datacenter).trust_domain(domain);
        Self {
            datacenter: datacenter.into(),
            domain: domain.into(),
            authority: authority.build().unwrap(),
        }
    }

    pub async fn root_pem(&self) -> String {
        let roots = self.authority.roots().await.unwrap().get();
        roots.to_pem().remove(0)
    }

    pub fn spiffe_id(&self, service: &str) -> String {
        let Self {
            domain, datacenter, ..
        } = self;
        format!("spiffe://{domain}/ns/default/dc/{datacenter}/svc/{service}")
    }

    /// Issues a certificate to `service`, in the JSON of an agent's leaf route.
    pub async fn leaf_json(&self, service: &str) -> Value {
        let (chain, key) = self.issue(service).await;
        let pem = |label: &str, der: &[u8]| {
            let text = BASE64_STANDARD.encode(der);
            format!("-----BEGIN {label}-----\n{text}\n-----END {label}-----\n")
        };
        json!({
            "CertPEM": pem("CERTIFICATE", &chain[0]),
            "PrivateKeyPEM": pem("PRIVATE KEY", key.secret_der()),
            "Service": service,
            "ServiceURI": self.spiffe_id(service),
        })
    }

    /// Starts a TLS echo server with the identity `service`, and returns its address.
    pub async fn serve_echo(&self, service: &str) -> SocketAddr {
        let (chain, key) = self.issue(service).await;
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key);
        let tls = TlsAcceptor::from(Arc::new(config.unwrap()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                if let Ok(stream) = tls.accept(socket).await {
                    tokio::spawn(echo(stream));
                }
            }
        });
        address
    }

    /// Connects as `caller` to the echo service at `address`. Returns the connection if it echoes.
    pub async fn call(&self, caller: &str, address: SocketAddr) -> Option<TlsStream<TcpStream>> {
        let config = insecure_client_config(Some(self.issue(caller).await), rustls::ALL_VERSIONS);
        let mut stream = tls_connect(address, "localhost", config).await.ok()?;
        echoes(&mut stream).await.then_some(stream)
    }

    async fn issue(&self, service: &str) -> ChainAndKey {
        let id = self.spiffe_id(service);
        let key = KeyPair::generate().unwrap();
        let csr = params_with_uris(&[&id]).serialize_request(&key).unwrap();
        let request = CertificateRequest::new(id.parse().unwrap(), csr.into());
        let issued = self.authority.issue(request).await.unwrap();
        (issued.chain().to_vec(), key.into())
    }
}
