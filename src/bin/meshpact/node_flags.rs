//! The flags that `server` and `agent` share, and how they combine with the node's files. A flag
//! overrides the files.

use std::{
    net::{TcpListener, UdpSocket},
    path::PathBuf,
    time::Duration,
};

use clap::Args;
use meshpact::{
    Result, ServerBuilder,
    model::{Locality, Period},
};

use crate::{
    client::ClientFlags,
    limits::{LimitFlags, Role},
    node_files::{
        NodeFiles,
        addresses::{DEFAULT_HTTP_PORT, Port},
    },
};

const DEFAULT_DNS_PORT: u16 = 8600;

#[derive(Args)]
pub struct NodeFlags {
    /// A file or directory in the format of Consul's agent configuration, with settings, services,
    /// checks and config entries; may be repeated. SIGHUP and `meshpact reload` read it again
    #[arg(long, value_name = "PATH")]
    config: Vec<PathBuf>,
    /// Where to serve DNS, over UDP and TCP [default: 127.0.0.1:8600, if that port is free]
    #[arg(long, value_name = "ADDRESS")]
    dns_addr: Option<String>,
    /// How long resolvers may cache a DNS answer, such as 10s [default: 0s]
    #[arg(long, value_name = "DURATION")]
    dns_ttl: Option<Period>,
    /// The host name or IP address at which other machines reach this one [default: for a server,
    /// the address that it listens on; for an agent, the source address of its route to the
    /// servers]
    #[arg(long, value_name = "HOST")]
    advertise: Option<String>,
    /// Serve the API over HTTPS with this PEM certificate
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The private key for --tls-cert
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Require a client certificate that chains to one of these PEM root certificates
    #[arg(long, value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,
    /// An additional host name to accept in the Host header of API requests; may be repeated
    #[arg(long, value_name = "HOST")]
    allow_host: Vec<String>,
    /// Serve the API on a non-loopback address even without TLS, or without ACLs or client
    /// certificates. This exposes the cluster to anyone on the network
    #[arg(long)]
    insecure_allow_remote: bool,
    /// Append the audit log to this file as lines of JSON, instead of writing it to standard error
    #[arg(long, value_name = "FILE")]
    audit_log: Option<PathBuf>,
    #[command(flatten)]
    pub limits: LimitFlags,
    /// The contents of `config`, once [`read_files`](Self::read_files) has been called.
    #[arg(skip)]
    pub files: NodeFiles,
}

/// Where and how a node serves its HTTP API.
pub struct ApiListener {
    pub address: String,
    /// The certificate and the key.
    tls: Option<(PathBuf, PathBuf)>,
    client_ca: Option<PathBuf>,
    /// The address on which an API with TLS is also served without it.
    plain_address: Option<String>,
}

impl NodeFlags {
    pub fn read_files(&mut self, role: Role) -> Result<()> {
        self.files = NodeFiles::read(&self.config, role)?;
        Ok(())
    }

    pub fn audit_log(&self) -> Option<PathBuf> {
        let from_files = || self.files.settings.text("audit_log").map(PathBuf::from);
        self.audit_log.clone().or_else(from_files)
    }

    pub fn advertised_host(&self) -> Result<Option<String>> {
        match &self.advertise {
            Some(host) => Ok(Some(host.clone())),
            None => self.files.settings.advertised_host(),
        }
    }

    /// Chooses the API's listener. As in Consul, a certificate in the files applies to the API only
    /// if they also give `ports.https`.
    pub fn api_listener(&self, client: &ClientFlags) -> Result<ApiListener> {
        let settings = &self.files.settings;
        let file = |key| {
            settings
                .text(&settings.tls_path("https", key))
                .map(PathBuf::from)
        };
        let mut tls = self.tls_cert.clone().zip(self.tls_key.clone());
        let http_port = settings.port("http")?;
        let mut address = None;
        let mut plain_address = None;
        if let Port::Number(port) = settings.port("https")? {
            tls = tls.or(file("cert_file").zip(file("key_file")));
            if tls.is_none() {
                tracing::warn!("ports.https has no effect without a cert_file and a key_file");
            } else {
                address = Some(settings.listen_address("https", port)?);
                if let Port::Number(port) = http_port {
                    plain_address = Some(settings.listen_address("http", port)?);
                }
            }
        }
        let address = match (
            client.http_addr.clone().or(address),
            http_port.or(DEFAULT_HTTP_PORT),
        ) {
            (Some(address), _) => address,
            (None, Some(port)) => settings.listen_address("http", port)?,
            (None, None) => {
                let cause = "switches the API off; set ports.https, a cert_file and a key_file";
                return Err(settings.refuse("ports.http", cause));
            }
        };

        let mut client_ca = self.tls_client_ca.clone();
        let verify_incoming = settings.tls_path("https", "verify_incoming");
        if tls.is_some() && client_ca.is_none() && settings.is_on(&verify_incoming) {
            let missing = || settings.refuse(&verify_incoming, "needs a ca_file");
            client_ca = Some(file("ca_file").ok_or_else(missing)?);
        }
        Ok(ApiListener {
            address,
            tls,
            client_ca,
            plain_address,
        })
    }

    /// Applies these flags and the files to `builder`, except for `--limit`.
    pub fn apply(
        &self,
        builder: ServerBuilder,
        api: &ApiListener,
        role: Role,
    ) -> Result<ServerBuilder> {
        let started_with = self.files.clone();
        let paths = self.config.clone();
        let builder = builder
            .load(self.files.node_config())
            .reload_from(move || started_with.reread(&paths, role));
        let builder = self.describe_node(builder)?;
        let mut builder = self.set_up_dns(builder)?;

        let allowed_hosts = self.allow_host.iter().map(String::as_str);
        for host in allowed_hosts.chain(self.files.settings.list("allowed_hosts")) {
            builder = builder.allow_host(host);
        }
        if let Some((certificate, key)) = &api.tls {
            builder = builder.tls(certificate, key);
        }
        if let Some(file) = &api.client_ca {
            builder = builder.client_ca(file);
        }
        if let Some(address) = &api.plain_address {
            builder = builder.plain_http_port(address);
        }
        if self.insecure_allow_remote {
            builder = builder.insecure_allow_remote();
        }
        Ok(builder)
    }

    fn describe_node(&self, mut builder: ServerBuilder) -> Result<ServerBuilder> {
        let settings = &self.files.settings;
        if let Some(host) = self.advertised_host()? {
            builder = builder.node_address(&host);
        }
        if let Some(id) = settings.text("node_id") {
            builder = builder.node_id(id);
        }
        for (key, value) in settings.map("node_meta") {
            builder = builder.node_meta(key, value);
        }
        if let Some(host) = settings.host("advertise_addr_wan")? {
            builder = builder.node_tagged_address("wan", &host);
        }
        for (tag, host) in settings.map("tagged_addresses") {
            builder = builder.node_tagged_address(tag, host);
        }
        let region = settings.text("locality.region");
        let zone = settings.text("locality.zone");
        if region.or(zone).is_some() {
            let locality = Locality::new(region.unwrap_or_default(), zone.unwrap_or_default());
            builder = builder.node_locality(locality);
        }
        Ok(builder)
    }

    fn set_up_dns(&self, mut builder: ServerBuilder) -> Result<ServerBuilder> {
        if let Some(address) = self.dns_address()? {
            builder = builder.dns_port(address);
        }
        if self.files.settings.is_on("dns_config.only_passing") {
            builder = builder.dns_only_passing();
        }
        Ok(builder.dns_ttl(self.dns_ttl()?))
    }

    fn dns_address(&self) -> Result<Option<String>> {
        let settings = &self.files.settings;
        if self.dns_addr.is_some() {
            return Ok(self.dns_addr.clone());
        }
        let port = settings.port("dns")?;
        let Some(number) = port.or(DEFAULT_DNS_PORT) else {
            return Ok(None);
        };
        let address = settings.listen_address("dns", number)?;
        if port != Port::Unset || settings.listen_host("dns")?.is_some() {
            return Ok(Some(address));
        }
        // A second server on the same machine should not fail to start because of a port that the
        // user never asked for.
        match UdpSocket::bind(&address).and_then(|_| TcpListener::bind(&address)) {
            Ok(_) => Ok(Some(address)),
            Err(cause) => {
                tracing::warn!("serving no DNS: {address}: {cause}; give --dns-addr");
                Ok(None)
            }
        }
    }

    /// Returns the TTL of all DNS answers. Consul has a TTL for each service, and one for nodes. The
    /// shortest of those that are set never keeps an answer for longer than the files allow.
    fn dns_ttl(&self) -> Result<Duration> {
        const SERVICE_TTL: &str = "dns_config.service_ttl";

        let settings = &self.files.settings;
        if let Some(ttl) = self.dns_ttl {
            return Ok(ttl.into());
        }
        // Without an entry for `*`, Consul gives the other services a TTL of 0.
        let covers_all = settings.map(SERVICE_TTL).any(|(name, _)| name == "*");
        let given = settings.map(SERVICE_TTL).map(|(_, ttl)| ttl);
        let given = given.chain(settings.text("dns_config.node_ttl"));
        let given = given.map(|ttl| ttl.parse::<Period>().map(Duration::from));
        let given: Vec<_> = given
            .collect::<Result<_>>()
            .map_err(|error| settings.refuse(SERVICE_TTL, error))?;
        let shortest = given.iter().min().filter(|_| covers_all);
        let shortest = shortest.copied().unwrap_or_default();
        if given.iter().any(|ttl| *ttl != shortest) {
            tracing::warn!(
                "all DNS answers have one TTL here, which is the shortest: {shortest:?}"
            );
        }
        Ok(shortest)
    }
}

impl ApiListener {
    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub fn requires_client_certs(&self) -> bool {
        self.client_ca.is_some()
    }
}
