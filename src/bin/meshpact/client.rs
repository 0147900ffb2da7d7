//! Reaching the server, and what to suggest when that fails.

use std::path::PathBuf;

use clap::Args;
use meshpact::{Error, ErrorKind, Remote, RemoteBuilder, Result};

#[derive(Args)]
#[command(next_help_heading = "The server")]
pub struct Client {
    /// Its HTTP API; several may be given with commas. For `server`, `agent` and `demo`, where to listen [default:
    /// $CONSUL_HTTP_ADDR for a client, or 127.0.0.1:8500]
    #[arg(long, global = true, value_name = "ADDRESS")]
    pub http_addr: Option<String>,
    /// A file with an ACL token [default: $CONSUL_HTTP_TOKEN_FILE, or the token in $CONSUL_HTTP_TOKEN]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The admin partition to work in [default: $CONSUL_PARTITION, or default]
    #[arg(long, global = true, value_name = "NAME")]
    partition: Option<String>,
    /// PEM roots that vouch for its HTTPS certificate [default: $CONSUL_CACERT]
    #[arg(long, global = true, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// A PEM certificate to show it [default: $CONSUL_CLIENT_CERT]
    #[arg(long, global = true, value_name = "FILE", requires = "client_key")]
    client_cert: Option<PathBuf>,
    /// That certificate's key [default: $CONSUL_CLIENT_KEY]
    #[arg(long, global = true, value_name = "FILE", requires = "client_cert")]
    client_key: Option<PathBuf>,
}

impl Client {
    pub fn builder(&self) -> RemoteBuilder {
        let mut builder = Remote::builder().env();
        builder = self.http_addr.iter().fold(builder, RemoteBuilder::address);
        builder = self
            .partition
            .iter()
            .fold(builder, |builder, name| builder.partition(name));
        builder = self
            .token_file
            .iter()
            .fold(builder, RemoteBuilder::token_file);
        builder = self.ca_file.iter().fold(builder, RemoteBuilder::ca_file);
        let pair = self.client_cert.iter().zip(&self.client_key);
        pair.fold(builder, |builder, (certificate, key)| {
            builder.client_certificate(certificate, key)
        })
    }

    pub async fn connect(&self) -> Result<Remote> {
        self.builder().connect().await.map_err(|error| match error.kind() {
            ErrorKind::Unavailable => advise(
                &error,
                tls_advice(&error).unwrap_or(
                    "start `meshpact server`, or give its HTTP API (not its gRPC port; http:// or https://) with --http-addr",
                ),
            ),
            _ => error,
        })
    }

    /// For a command that acts on all partitions, where `--partition` would promise less.
    pub async fn connect_to_whole_cluster(&self) -> Result<Remote> {
        match self.partition.as_deref() {
            None | Some("default") => self.connect().await,
            Some(_) => Err(Error::new(
                ErrorKind::Invalid,
                "--partition: this command acts on the whole cluster",
            )),
        }
    }

    pub fn listen_address(&self) -> &str {
        self.http_addr.as_deref().unwrap_or("127.0.0.1:8500")
    }

    /// Whether a flag is given that only a client has a use for.
    pub fn has_credentials(&self) -> bool {
        self.token_file.is_some()
            || self.partition.is_some()
            || self.ca_file.is_some()
            || self.client_cert.is_some()
    }
}

/// `error`, with what to do next on a line of its own.
pub fn advise(error: &Error, advice: &str) -> Error {
    Error::new(error.kind(), format_args!("{error}\nhint: {advice}"))
}

/// The words of TLS and HTTP libraries for the usual mistakes say little to those who make them.
pub fn tls_advice(error: &Error) -> Option<&'static str> {
    let causes = [
        (
            "UnknownIssuer",
            "give the roots that signed its certificate: --ca-file, or for etcd --etcd-ca-file",
        ),
        (
            "InvalidContentType",
            "it does not speak TLS; write http://, since a CA file makes HTTPS the default",
        ),
        (
            "invalid HTTP version",
            "it speaks TLS, or is a gRPC port; give the HTTP API as https://, with --ca-file",
        ),
        (
            "the connection broke",
            "if etcd speaks TLS, write https:// and give --etcd-ca-file",
        ),
    ];
    causes
        .into_iter()
        .find(|(words, _)| error.to_string().contains(words))
        .map(|(_, advice)| advice)
}
