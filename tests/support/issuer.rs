//! An issuer of JWTs for tests, and its key server. The JWTs are put together here, and not by the
//! library that the server verifies them with.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch};

use super::TestCa;

pub const ISSUER: &str = "https://issuer.test";

/// A key that signs JWTs with ES256.
pub struct SigningKey {
    pub id: String,
    key: rcgen::KeyPair,
}

/// An HTTPS server with an OpenID configuration, and with a key set at `/keys`.
pub struct KeyServer {
    pub url: String,
    /// The PEM certificate of the CA that the server's certificate is from.
    pub ca: String,
    /// The keys to list. While this is `None`, requests for them hang.
    pub keys: watch::Sender<Option<Vec<Value>>>,
    /// How often the keys have been asked for.
    pub requests: watch::Sender<usize>,
}

pub fn base64url(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

/// Returns the Unix time that is `offset` seconds from now.
pub fn unix_time(offset: i64) -> i64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs() as i64
        + offset
}

/// Returns the claims of a valid JWT for `subject`.
pub fn claims_for(subject: &str) -> Value {
    json!({"iss": ISSUER, "aud": "mesh", "iat": unix_time(0), "exp": unix_time(600), "sub": subject})
}

impl SigningKey {
    pub fn generate() -> Self {
        Self {
            id: fastrand::u64(..).to_string(),
            key: rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap(),
        }
    }

    pub fn public_pem(&self) -> String {
        self.key.public_key_pem()
    }

    pub fn jwk(&self) -> Value {
        let (x, y) = self.key.public_key_raw()[1..].split_at(32);
        json!({"kty": "EC", "crv": "P-256", "kid": self.id, "x": base64url(x), "y": base64url(y)})
    }

    /// Returns the settings of an auth method that trusts this key, and calls the subject `value.name`.
    pub fn method_config(&self) -> Value {
        json!({
            "JWTValidationPubKeys": [self.public_pem()],
            "JWTSupportedAlgs": ["ES256"],
            "BoundIssuer": ISSUER,
            "BoundAudiences": ["mesh"],
            "ClaimMappings": {"sub": "name"},
        })
    }

    pub fn sign(&self, claims: &Value) -> String {
        self.sign_with_header(&json!({"alg": "ES256", "kid": self.id}), claims)
    }

    pub fn sign_with_header(&self, header: &Value, claims: &Value) -> String {
        let message = [header, claims]
            .map(|part| base64url(part.to_string()))
            .join(".");
        let key =
            EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &self.key.serialize_der());
        let signature = key.unwrap().sign(&SystemRandom::new(), message.as_bytes());
        format!("{message}.{}", base64url(signature.unwrap()))
    }
}

impl KeyServer {
    pub async fn start(keys: Vec<Value>) -> Arc<Self> {
        let ca = TestCa::root();
        let (certificate, key) = ca.loopback_certificate(2100);
        let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let tls = rustls::ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                chain,
                PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap(),
            );
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(tls.unwrap()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Arc::new(Self {
            url: format!("https://{}", listener.local_addr().unwrap()),
            ca: ca.chain,
            keys: watch::Sender::new(Some(keys)),
            requests: watch::Sender::new(0),
        });
        let serving = server.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (accepting, server) = (acceptor.accept(socket), serving.clone());
                tokio::spawn(async move {
                    if let Ok(stream) = accepting.await {
                        let service = service_fn(|request| server.respond(request));
                        _ = http1::Builder::new()
                            .serve_connection(TokioIo::new(stream), service)
                            .await;
                    }
                });
            }
        });
        server
    }

    async fn respond(&self, request: Request<Incoming>) -> Result<Response<String>, Infallible> {
        let body = if request.uri().path() == "/keys" {
            self.requests.send_modify(|count| *count += 1);
            let mut keys = self.keys.subscribe();
            json!({"keys": *keys.wait_for(Option::is_some).await.unwrap()})
        } else {
            json!({"issuer": self.url, "jwks_uri": format!("{}/keys", self.url)})
        };
        Ok(Response::new(body.to_string()))
    }
}
