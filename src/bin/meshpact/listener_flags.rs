//! The flags that `server` and `agent` share, which configure their HTTP and DNS listeners.

use std::{
    net::{TcpListener, UdpSocket},
    path::PathBuf,
    time::Duration,
};

use clap::Args;
use meshpact::{ServerBuilder, model::Period};

use crate::limits::LimitFlags;

/// How long a server or an agent gives open requests to finish when it stops.
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_DNS_ADDRESS: &str = "127.0.0.1:8600";

#[derive(Args)]
pub struct ListenerFlags {
    /// Where to serve DNS, over UDP and TCP [default: 127.0.0.1:8600, if that port is free]
    #[arg(long, value_name = "ADDRESS")]
    dns_addr: Option<String>,
    /// How long resolvers may cache a DNS answer, such as 10s
    #[arg(long, value_name = "DURATION", default_value = "0s")]
    dns_ttl: Period,
    /// The host name or IP address at which other machines reach this one [default: for a server,
    /// the address that it listens on; for an agent, the source address of its route to the
    /// servers]
    #[arg(long, value_name = "HOST")]
    pub advertise: Option<String>,
    /// Serve the API over HTTPS with this PEM certificate
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The private key for --tls-cert
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Require a client certificate that chains to one of these PEM root certificates
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,
    /// An additional host name to accept in the Host header of API requests; may be repeated
    #[arg(long, value_name = "HOST")]
    allow_host: Vec<String>,
    /// Serve the API on a non-loopback address even without TLS, or without ACLs or client
    /// certificates. This exposes the cluster to anyone on the network
    #[arg(long)]
    insecure_allow_remote: bool,
    #[command(flatten)]
    pub limits: LimitFlags,
}

impl ListenerFlags {
    /// Applies these flags to `builder`, except for `--limit`.
    pub fn apply(&self, mut builder: ServerBuilder) -> ServerBuilder {
        for host in &self.allow_host {
            builder = builder.allow_host(host);
        }
        if let Some(host) = &self.advertise {
            builder = builder.node_address(host);
        }
        if let (Some(certificate), Some(key)) = (&self.tls_cert, &self.tls_key) {
            builder = builder.tls(certificate, key);
        }
        if let Some(file) = &self.tls_client_ca {
            builder = builder.client_ca(file);
        }
        if let Some(address) = self.dns_addr.clone().or_else(default_dns_address) {
            builder = builder.dns_port(address);
        }
        builder = builder.dns_ttl(self.dns_ttl.into());
        if self.insecure_allow_remote {
            builder = builder.insecure_allow_remote();
        }
        builder
    }
}

/// Returns the default DNS address if it is free. A second server on the same machine should not
/// fail to start because of a port that the user never asked for.
fn default_dns_address() -> Option<String> {
    let probe =
        UdpSocket::bind(DEFAULT_DNS_ADDRESS).and_then(|_| TcpListener::bind(DEFAULT_DNS_ADDRESS));
    match probe {
        Ok(_) => Some(DEFAULT_DNS_ADDRESS.into()),
        Err(cause) => {
            tracing::warn!("serving no DNS: {DEFAULT_DNS_ADDRESS}: {cause}; give --dns-addr");
            None
        }
    }
}
