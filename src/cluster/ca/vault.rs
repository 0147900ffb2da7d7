//! [`VaultCa`], an external CA that has each certificate signed by the PKI engine of Vault.

use std::{
    fmt,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use http::{HeaderValue, Method, Request, StatusCode, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use parking_lot::Mutex;
use rustls_pki_types::CertificateDer;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::signing::LEAF_TTL;
use crate::{
    dataplane::http::body::Body,
    model::{HostPort, files::read_text},
    parts::{external_ca::ExternalCa, identity::CertificateRequest},
    runtime::{
        BoxFuture, clock,
        error::{Error, ErrorKind, Quoted, Result, ResultExt, ensure, error},
        secret::Secret,
    },
    tls::{
        certificate::{self, ParsedCertificate},
        client_files::ClientTls,
        pem, provider,
    },
};

const MAX_RESPONSE_BYTES: usize = 1 << 20;
/// After a rotation every workload renews, and must not get a connection to Vault each.
const MAX_CONCURRENT_REQUESTS: usize = 16;
/// How long before the CA a leaf expires at the latest. Vault refuses a leaf that would outlive it.
const EXPIRY_MARGIN: Duration = Duration::from_secs(60);

/// An [`ExternalCa`] that has each certificate signed by a role of Vault's PKI engine. No key of the CA
/// ever enters this process.
///
/// The token needs `update` on `<mount>/sign/<role>`, and Vault's `default` policy. The CA renews a
/// renewable token when half of its lifetime has passed.
///
/// ```no_run
/// # async fn run() -> meshpact::Result<()> {
/// use meshpact::{Cluster, parts::VaultCa};
///
/// let vault = VaultCa::builder("https://vault.corp.example:8200", "mesh-pki")
///     .token_file("/run/secrets/vault-token")
///     .build()?;
/// let cluster = Cluster::builder("east").external_ca(vault).start().await?;
/// # Ok(()) }
/// ```
pub struct VaultCa {
    settings: VaultCaBuilder,
    client: Client<HttpsConnector<HttpConnector>, Body>,
    turns: Semaphore,
    /// The earliest expiry in the chain that was last read.
    not_after: Mutex<Option<SystemTime>>,
}

/// Settings for a [`VaultCa`].
#[derive(Debug)]
#[must_use]
pub struct VaultCaBuilder {
    address: String,
    mount: String,
    role: String,
    namespace: Option<String>,
    token: Option<TokenSource>,
    ca_file: Option<PathBuf>,
    client_certificate: Option<(PathBuf, PathBuf)>,
}

#[derive(Debug)]
enum TokenSource {
    Fixed(Secret),
    File(PathBuf),
}

/// The data in the responses of `sign` and of `cert/ca_chain`.
#[derive(Deserialize)]
struct Certificates {
    certificate: String,
    /// A list of PEM texts after `sign`.
    #[serde(default)]
    ca_chain: Value,
}

/// The data in the response of `auth/token/lookup-self`. The times are in seconds.
#[derive(Deserialize)]
struct TokenStatus {
    #[serde(default)]
    renewable: bool,
    ttl: u64,
    creation_ttl: u64,
}

impl VaultCa {
    /// Starts building a client of the Vault at the URL `address`, whose PKI engine is mounted at `mount`.
    pub fn builder(address: &str, mount: &str) -> VaultCaBuilder {
        VaultCaBuilder {
            address: address.trim_end_matches('/').into(),
            mount: mount.trim_matches('/').into(),
            role: "leaf-cert".into(),
            namespace: None,
            token: None,
            ca_file: None,
            client_certificate: None,
        }
    }

    /// Checks that Vault accepts the token, and renews it if that is due.
    async fn maintain_token(&self) -> Result<()> {
        let status: TokenStatus = self.call("auth/token/lookup-self", None).await?;
        if status.renewable && status.ttl <= status.creation_ttl / 2 {
            let renewal = self.call::<Value>("auth/token/renew-self", Some(json!({})));
            // The token works until it expires.
            if let Err(error) = renewal.await {
                tracing::warn!(%error, "cannot renew the token for Vault");
            }
        }
        Ok(())
    }

    fn leaf_ttl(&self) -> Duration {
        let time_left = |end: SystemTime| end.duration_since(clock::now() + EXPIRY_MARGIN).ok();
        let time_left = self.not_after.lock().and_then(time_left);
        // Vault takes zero to mean the role's default.
        time_left
            .unwrap_or(LEAF_TTL)
            .clamp(Duration::from_secs(1), LEAF_TTL)
    }

    /// Sends `body` to `path`, or reads `path` if there is no body. Returns the data in the response.
    async fn call<T: DeserializeOwned>(&self, path: &str, body: Option<Value>) -> Result<T> {
        let exchange = async {
            let request = self.request(path, body)?;
            let _turn = self.turns.acquire().await;
            let response = self.client.request(request).await;
            let response =
                response.map_err(|cause| Error::from_chain(ErrorKind::Unavailable, &cause))?;
            let status = response.status();
            let body = Body::wrap(response.into_body())
                .bytes(MAX_RESPONSE_BYTES)
                .await?;
            parse_response(status, &body)
        };
        let address = &self.settings.address;
        exchange
            .await
            .context(format_args!("Vault at {address}/v1/{path}"))
    }

    fn request(&self, path: &str, body: Option<Value>) -> Result<Request<Body>> {
        let settings = &self.settings;
        let mut request = Request::builder()
            .method(if body.is_some() {
                Method::POST
            } else {
                Method::GET
            })
            .uri(format!("{}/v1/{path}", settings.address))
            .header("x-vault-request", "true");
        if let Some(token) = &settings.token {
            request = request.header("x-vault-token", token.read()?);
        }
        if let Some(namespace) = &settings.namespace {
            request = request.header("x-vault-namespace", namespace);
        }
        let body = body.map_or_else(Body::empty, |json| json.to_string().into());
        request
            .body(body)
            .map_err(|cause| error!(Invalid, "{cause}"))
    }
}

impl ExternalCa for VaultCa {
    fn chain(&self) -> BoxFuture<'_, Result<Vec<CertificateDer<'static>>>> {
        Box::pin(async {
            self.maintain_token().await?;
            let mount = &self.settings.mount;
            let data: Certificates = self.call(&format!("{mount}/cert/ca_chain"), None).await?;
            let chain = pem::certificates_from_pem(&data.certificate).map_err(|_| {
                error!(
                    Invalid,
                    "Vault's PKI engine at {mount} has no CA certificate"
                )
            })?;
            let parsed = chain.iter().flat_map(|der| ParsedCertificate::new(der));
            *self.not_after.lock() = parsed.map(|it| it.not_after()).min();
            Ok(chain)
        })
    }

    fn sign(
        &self,
        request: CertificateRequest,
    ) -> BoxFuture<'_, Result<Vec<CertificateDer<'static>>>> {
        Box::pin(async move {
            // Whether Vault takes the names from the CSR or from these fields depends on the role.
            let body = json!({
                "csr": certificate::pem_block("CERTIFICATE REQUEST", &request.csr),
                "uri_sans": request.id.to_string(),
                "alt_names": certificate::dns_name(&request.id).unwrap_or_default(),
                "ttl": format!("{}s", self.leaf_ttl().as_secs()),
            });
            let VaultCaBuilder { mount, role, .. } = &self.settings;
            let data: Certificates = self
                .call(&format!("{mount}/sign/{role}"), Some(body))
                .await?;
            let mut texts = vec![data.certificate.as_str()];
            texts.extend(
                data.ca_chain
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(Value::as_str),
            );
            pem::certificates_from_pem(&texts.join("\n")).context("the certificate from Vault")
        })
    }
}

/// Returns the data in one of Vault's responses, or the error that the response reports.
fn parse_response<T: DeserializeOwned>(status: StatusCode, body: &[u8]) -> Result<T> {
    let mut response: Value = serde_json::from_slice(body).unwrap_or_default();
    if status.is_success() {
        // serde's own message could quote the token, which some responses hold.
        let data = response.get_mut("data").map(Value::take);
        let data = data.and_then(|data| T::deserialize(data).ok());
        return data.ok_or_else(|| error!(Invalid, "the response is not one of Vault's"));
    }
    let kind = match status {
        StatusCode::FORBIDDEN => ErrorKind::Denied,
        StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND => ErrorKind::Invalid,
        // Among these are a sealed Vault, and a standby that knows no active node.
        _ => ErrorKind::Unavailable,
    };
    let reason = response["errors"][0].as_str().unwrap_or_default();
    let reason = Vec::from_iter(reason.split_whitespace()).join(" ");
    Err(Error::new(
        kind,
        format_args!("it answered {status}: {}", Quoted(&reason)),
    ))
}

impl TokenSource {
    fn read(&self) -> Result<HeaderValue> {
        let (token, source) = match self {
            Self::Fixed(token) => (token.clone(), "the token for Vault".into()),
            // After a reboot, Vault Agent writes the file only once it has reached Vault.
            Self::File(path) => {
                let text =
                    read_text(path).map_err(|error| error.with_kind(ErrorKind::Unavailable))?;
                (Secret::new(text), path.display().to_string())
            }
        };
        let token = token.expose().trim();
        ensure!(!token.is_empty(), Unavailable, "{source}: is empty");
        let is_token = token.bytes().all(|byte| byte.is_ascii_graphic());
        let value = HeaderValue::from_str(token).ok().filter(|_| is_token);
        let mut value =
            value.ok_or_else(|| error!(Invalid, "{source}: must be one word of ASCII"))?;
        value.set_sensitive(true);
        Ok(value)
    }
}

impl VaultCaBuilder {
    /// Sets the role that signs. The default is `leaf-cert`, the name that Consul gives its role.
    pub fn role(mut self, name: &str) -> Self {
        self.role = name.into();
        self
    }

    /// Sets the Vault namespace that the PKI engine and the token are in.
    pub fn namespace(mut self, name: &str) -> Self {
        self.namespace = Some(name.into());
        self
    }

    /// Authenticates with `token`.
    pub fn token(mut self, token: &str) -> Self {
        self.token = Some(TokenSource::Fixed(Secret::new(token.into())));
        self
    }

    /// Authenticates with the token in the file at `path`, which is read for each request. Vault Agent can
    /// therefore log in by any method, and keep the file current.
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.token = Some(TokenSource::File(path.into()));
        self
    }

    /// Verifies Vault's certificate with the PEM roots in the file at `path`, instead of the system's.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.ca_file = Some(path.into());
        self
    }

    /// Presents the certificate in these PEM files to Vault.
    pub fn client_certificate(
        mut self,
        chain: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.client_certificate = Some((chain.into(), key.into()));
        self
    }

    /// Builds the CA. It does not contact Vault yet.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if a setting or a file is unusable, if there is no token, or if the address is
    /// `http://` and not on loopback. Fails with `NotFound` if a TLS file is missing.
    pub fn build(self) -> Result<VaultCa> {
        let is_https = check_address(&self.address).context("the address of Vault")?;
        for (what, path) in [("mount", &self.mount), ("role", &self.role)] {
            let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte);
            ensure!(
                !path.is_empty() && path.bytes().all(is_allowed),
                Invalid,
                "{} is not the name of a {what} in Vault",
                Quoted(path)
            );
        }
        ensure!(
            self.token.is_some(),
            Invalid.resolved_by("token_file"),
            "Vault needs a token"
        );
        let has_tls_files = self.ca_file.is_some() || self.client_certificate.is_some();
        ensure!(
            is_https || !has_tls_files,
            Invalid,
            "the TLS files for Vault would have no effect, because its address is not https://"
        );
        let fallback_roots = match self.ca_file {
            None if is_https => provider::system_roots(),
            _ => rustls::RootCertStore::empty(),
        };
        let tls = ClientTls::open(self.ca_file.as_deref(), self.client_certificate.as_ref())?;
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls.config(fallback_roots)?)
            .https_or_http();
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .build(connector.enable_http1().build());
        Ok(VaultCa {
            settings: self,
            client,
            turns: Semaphore::new(MAX_CONCURRENT_REQUESTS),
            not_after: Mutex::default(),
        })
    }
}

/// Returns whether `address` is an HTTPS URL. Fails unless it is that, or an HTTP URL on loopback.
fn check_address(address: &str) -> Result<bool> {
    let url = address.parse::<Uri>().ok();
    let url = url.filter(|url| url.query().is_none() && !address.contains(['@', '#']));
    match url
        .as_ref()
        .and_then(|url| url.scheme_str().zip(url.host()))
    {
        Some(("https", _)) => Ok(true),
        Some(("http", host)) => {
            ensure!(
                format!("{host}:80").parse::<HostPort>()?.is_loopback(),
                Invalid,
                "must be https://, because anyone on the network could read the token and replace the root"
            );
            Ok(false)
        }
        _ => Err(error!(
            Invalid,
            "must be a URL such as https://vault.corp.example:8200"
        )),
    }
}

impl fmt::Debug for VaultCa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("VaultCa").field(&self.settings).finish()
    }
}
