//! The settings of a [`Remote`]: where its servers are, and how it authenticates to them.

use std::{env, fmt, path::PathBuf, sync::Arc};

use http::Uri;
use rustls::{ClientConfig, RootCertStore};

use super::{
    Remote, RemoteBackend, RemoteInner,
    client::{Client, TokenSource},
    feed::Feed,
    follow::FollowedTopics,
    query_budget::QueryBudget,
    request::ApiRequest,
};
use crate::{
    mesh::{Mesh, http_proxy::HttpProxy},
    model::{Datacenter, Partition},
    parts::{connector::Connector, dns::Dns},
    runtime::{
        error::{Quoted, Result, ResultExt, ensure, error},
        lifecycle::Lifecycle,
        limits::Limits,
        secret::Secret,
    },
    tls::{client_files::ClientTls, provider},
};

/// Settings for a [`Remote`]. Returned by [`Remote::builder`]. Setting the same option again
/// replaces its earlier value.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RemoteBuilder {
    addresses: Option<String>,
    /// Whether `CONSUL_HTTP_SSL` selects HTTPS for the addresses that have no scheme.
    https_by_default: bool,
    token: TokenSource,
    ca_file: Option<PathBuf>,
    client_certificate: Option<(PathBuf, PathBuf)>,
    server_name: Option<String>,
    partition: Option<String>,
    retries: Option<u32>,
    is_catalog_read_only: bool,
    network: CustomNetwork,
    limits: Limits,
}

/// The host program's replacements for the system's resolver and TCP stack.
#[derive(Clone, Default)]
struct CustomNetwork {
    dns: Option<Arc<dyn Dns>>,
    connector: Option<Arc<dyn Connector>>,
    peer_proxy: Option<HttpProxy>,
}

impl RemoteBuilder {
    /// Applies whichever of these environment variables are set: `CONSUL_HTTP_ADDR`,
    /// `CONSUL_HTTP_SSL`, `CONSUL_HTTP_TOKEN`, `CONSUL_HTTP_TOKEN_FILE` (which takes precedence
    /// over the token), `CONSUL_CACERT`, `CONSUL_CLIENT_CERT` together with `CONSUL_CLIENT_KEY`,
    /// `CONSUL_TLS_SERVER_NAME` and `CONSUL_PARTITION`. `MESHPACT_AUTH_METHOD` and
    /// `MESHPACT_JWT_FILE` set up a [login](Self::login), which takes precedence over both tokens.
    /// `MESHPACT_READ_ONLY_CATALOG=true` selects [a read-only catalog](Self::read_only_catalog).
    pub fn env(self) -> Self {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let token =
            variable("CONSUL_HTTP_TOKEN").map(|token| TokenSource::Token(Secret::new(token)));
        let token = variable("CONSUL_HTTP_TOKEN_FILE")
            .map(|path| TokenSource::File(path.into()))
            .or(token);
        let token = match [
            variable("MESHPACT_AUTH_METHOD"),
            variable("MESHPACT_JWT_FILE"),
        ] {
            [None, None] => token,
            // `connect` reports a missing half.
            [method, jwt_file] => Some(TokenSource::Login {
                method: method.unwrap_or_default(),
                jwt_file: jwt_file.unwrap_or_default().into(),
            }),
        };
        let is_on =
            |name| variable(name).is_some_and(|it| it == "1" || it.eq_ignore_ascii_case("true"));
        let certificate_and_key = variable("CONSUL_CLIENT_CERT").zip(variable("CONSUL_CLIENT_KEY"));
        Self {
            addresses: variable("CONSUL_HTTP_ADDR").or(self.addresses),
            https_by_default: is_on("CONSUL_HTTP_SSL"),
            is_catalog_read_only: self.is_catalog_read_only || is_on("MESHPACT_READ_ONLY_CATALOG"),
            token: token.unwrap_or(self.token),
            ca_file: variable("CONSUL_CACERT")
                .map(PathBuf::from)
                .or(self.ca_file),
            client_certificate: certificate_and_key
                .map(|(certificate, key)| (certificate.into(), key.into()))
                .or(self.client_certificate),
            server_name: variable("CONSUL_TLS_SERVER_NAME").or(self.server_name),
            partition: variable("CONSUL_PARTITION").or(self.partition),
            ..self
        }
    }

    /// Sets the server's address, as `host:port`, `http://…` or `https://…`. You can list several
    /// servers of one cluster, separated by commas. When one server fails, the next is tried.
    pub fn address(self, addresses: impl fmt::Display) -> Self {
        Self {
            addresses: Some(addresses.to_string()),
            ..self
        }
    }

    /// Sets the ACL token.
    pub fn token(self, token: &str) -> Self {
        Self {
            token: TokenSource::Token(Secret::new(token.into())),
            ..self
        }
    }

    /// Reads the ACL token from a file. The file is read again whenever the server refuses the
    /// token, so a workload whose token was deleted recovers once the file contains a valid token.
    pub fn token_file(self, path: impl Into<PathBuf>) -> Self {
        Self {
            token: TokenSource::File(path.into()),
            ..self
        }
    }

    /// Gets the ACL token by logging in through the auth method `method`, with the JWT in `jwt_file`.
    ///
    /// The client logs in again when half of the token's lifetime has passed, or if the token is
    /// deleted. It reads the file each time, so the JWT can be replaced.
    pub fn login(self, method: &str, jwt_file: impl Into<PathBuf>) -> Self {
        Self {
            token: TokenSource::Login {
                method: method.into(),
                jwt_file: jwt_file.into(),
            },
            ..self
        }
    }

    /// Trusts the roots in this PEM file for HTTPS, instead of the system's roots. An address
    /// without a scheme then uses HTTPS.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self {
            ca_file: Some(path.into()),
            ..self
        }
    }

    /// Sets the PEM certificate and key to present to a server that requires mTLS. Every address
    /// must then use HTTPS.
    pub fn client_certificate(
        self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        Self {
            client_certificate: Some((certificate.into(), key.into())),
            ..self
        }
    }

    /// Expects the server's certificate to be for `name`, instead of the host in its address. An
    /// address without a scheme then uses HTTPS.
    pub fn tls_server_name(self, name: &str) -> Self {
        Self {
            server_name: Some(name.into()),
            ..self
        }
    }

    /// Sets the admin partition to use instead of `default`.
    pub fn partition(self, name: &str) -> Self {
        Self {
            partition: Some(name.into()),
            ..self
        }
    }

    /// Makes the mesh's catalog read-only, so that listeners and sidecars do not register themselves. Use
    /// this where something else lists them, as the controller does on Kubernetes.
    pub fn read_only_catalog(self) -> Self {
        Self {
            is_catalog_read_only: true,
            ..self
        }
    }

    /// Sets how many times a read, or the initial connection, is retried while no server can
    /// respond. The delay between attempts grows to one second.
    ///
    /// The default is 3, or more if that is needed to try every server. A request that the server
    /// rejects is not retried, and a watch that is already open retries without limit.
    pub fn retries(self, retries: u32) -> Self {
        Self {
            retries: Some(retries),
            ..self
        }
    }

    /// Resolves the host names of instances and gateways with `dns`. The server's own name is
    /// always resolved by the system.
    pub fn dns(mut self, dns: impl Dns) -> Self {
        self.network.dns = Some(Arc::new(dns));
        self
    }

    /// Opens the connections to instances and gateways with `connector`. The connections to the
    /// server itself are always opened by the system.
    pub fn connector(mut self, connector: impl Connector) -> Self {
        self.network.connector = Some(Arc::new(connector));
        self
    }

    /// Makes the connections to the gateways and peering ports of peers through `proxy`. The server
    /// dials its own peering streams, so it needs the same setting.
    pub fn peer_proxy(mut self, proxy: HttpProxy) -> Self {
        self.network.peer_proxy = Some(proxy);
        self
    }

    /// Sets the limits for this mesh's workloads and gateways.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Connects to a server.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if a setting or a file is bad, or if the address is not the HTTP API of
    /// meshpact or Consul. Fails with `Denied` if the server refuses the client, and with
    /// `Unavailable` or `TimedOut` if no server responds.
    pub async fn connect(self) -> Result<Remote> {
        self.connect_with_datacenter(None).await
    }

    /// Like [`connect`](Self::connect). If `known_datacenter` is given, assumes that the servers
    /// are meshpact servers in that datacenter, and sends them no request.
    pub(crate) async fn connect_with_datacenter(
        self,
        known_datacenter: Option<Datacenter>,
    ) -> Result<Remote> {
        let servers = self.server_urls()?;
        let partition = self
            .partition
            .as_deref()
            .map_or_else(|| Ok(Partition::default()), str::parse)
            .at("partition")?;
        if let Some(plain_http) = servers
            .iter()
            .find(|server| server.scheme_str() == Some("http"))
        {
            ensure!(
                self.client_certificate.is_none(),
                Invalid,
                "a client certificate needs HTTPS, not {plain_http}"
            );
        }
        let (tls, tls_files) = self.tls_config(
            servers
                .iter()
                .any(|server| server.scheme_str() == Some("https")),
        )?;
        let mut client = Client::new(
            servers,
            tls,
            self.server_name.as_deref(),
            self.token,
            &partition,
            self.retries,
            &self.limits,
        )?;
        let (datacenter, is_meshpact) = match known_datacenter {
            Some(datacenter) => (datacenter, true),
            None => probe_server(&client).await?,
        };

        let budget = if is_meshpact {
            QueryBudget::unlimited()
        } else {
            client.save_connections();
            QueryBudget::for_consul(speaks_http2(&client).await?)
        };

        let (lifecycle, stop_on_drop) = Lifecycle::new(None);
        let client = Arc::new(client);
        if let Some(login) = &client.login {
            lifecycle.spawn(login.clone().keep_renewing(client.clone()));
        }
        let inner = RemoteInner {
            topics: FollowedTopics::new(Feed::start(client.clone(), &lifecycle), is_meshpact),
            entry_maps: Default::default(),
            policies: Default::default(),
            client,
            is_meshpact,
            is_catalog_read_only: self.is_catalog_read_only,
            default_allows: false.into(),
            datacenter: datacenter.clone(),
            budget,
            queries: Default::default(),
            heartbeats: Default::default(),
            lifecycle: lifecycle.clone(),
        };
        let backend = RemoteBackend(Arc::new(inner));
        let mut mesh = Mesh::builder(datacenter.as_str())
            .partition(partition.as_str())
            .catalog(backend.clone())
            .config(backend.clone())
            .identity(backend.clone())
            .intentions_backed_by_config(backend.clone())
            .peerings(backend.clone())
            .limits(self.limits)
            .lifecycle(&lifecycle)
            .keep_alive(stop_on_drop);
        if is_meshpact {
            mesh = mesh
                .peering_stream_routes(backend.clone())
                .traffic_collector(backend.clone());
        }
        if let Some(dns) = self.network.dns {
            mesh = mesh.dns(dns);
        }
        if let Some(proxy) = self.network.peer_proxy {
            mesh = mesh.peer_proxy(proxy);
        }
        if let Some(connector) = self.network.connector {
            mesh = mesh.connector(connector);
        }
        Ok(Remote {
            mesh: mesh.build()?,
            backend,
            tls_files,
        })
    }

    fn server_urls(&self) -> Result<Vec<Uri>> {
        let has_tls_settings = self.ca_file.is_some()
            || self.client_certificate.is_some()
            || self.server_name.is_some();
        let scheme = if self.https_by_default || has_tls_settings {
            "https"
        } else {
            "http"
        };
        let parse = |address: &str| {
            let url = if address.contains("://") {
                address.into()
            } else {
                format!("{scheme}://{address}")
            };
            let url = url
                .parse::<Uri>()
                .ok()
                .filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
            let url = url
                .filter(|url| url.path() == "/" && url.query().is_none() && !address.contains('@'));
            url.ok_or_else(|| {
                // Anything before an `@` could be a password, so leave it out of the message.
                let redacted = Quoted(address.rsplit('@').next().unwrap_or_default());
                error!(
                    Invalid,
                    "the server's address {redacted} is not host:port, http://host:port or https://host:port"
                )
            })
        };
        self.addresses
            .as_deref()
            .unwrap_or("127.0.0.1:8500")
            .split(',')
            .map(str::trim)
            .map(parse)
            .collect()
    }

    /// Returns the rustls configuration, and the loaded TLS files so that their expiry can be
    /// reported.
    fn tls_config(&self, uses_https: bool) -> Result<(ClientConfig, ClientTls)> {
        let ca_file = self.ca_file.as_deref().filter(|_| uses_https);
        let mut system_roots = RootCertStore::empty();
        if uses_https && ca_file.is_none() {
            system_roots = provider::system_roots();
            ensure!(
                !system_roots.is_empty(),
                Invalid,
                "the system has no root certificates for HTTPS; set a CA file, for example with CONSUL_CACERT"
            );
        }
        let files = ClientTls::open(ca_file, self.client_certificate.as_ref())?;
        Ok((files.config(system_roots)?, files))
    }
}

impl fmt::Debug for CustomNetwork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomNetwork").finish_non_exhaustive()
    }
}

/// Returns the server's datacenter, and whether the server is meshpact rather than Consul.
async fn probe_server(client: &Client) -> Result<(Datacenter, bool)> {
    // The local datacenter is listed first, and this endpoint needs no ACL permission.
    let response = client
        .read(&ApiRequest::get("/v1/catalog/datacenters"))
        .await?;
    let wrong_service = || {
        error!(
            Invalid,
            "the service at the server's address is not the HTTP API of meshpact or Consul"
        )
    };
    let datacenters: Vec<Datacenter> = response
        .optional()?
        .and_then(|response| response.read().ok())
        .ok_or_else(wrong_service)?;
    let datacenter = datacenters
        .into_iter()
        .next()
        .ok_or_else(|| error!(Unavailable, "the server lists no datacenter yet"))?;
    let is_meshpact = client
        .read(&ApiRequest::get("/v1/meshpact/version"))
        .await?
        .optional()?
        .is_some();

    Ok((datacenter, is_meshpact))
}

/// Returns whether requests share one connection. Consul speaks HTTP/2 only over TLS.
async fn speaks_http2(client: &Client) -> Result<bool> {
    let mut schemes = client.servers().iter().map(Uri::scheme_str);
    if schemes.any(|scheme| scheme != Some("https")) {
        return Ok(false);
    }
    let request = ApiRequest::get("/v1/catalog/datacenters");
    Ok(client.read(&request).await?.version == http::Version::HTTP_2)
}
