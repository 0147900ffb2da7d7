//! Defines the global flags that say how to reach a server's HTTP API, and connects to that API.

use std::path::PathBuf;

use clap::Args;
use meshpact::{Error, ErrorKind, Remote, RemoteBuilder, Result};

use crate::{
    hints::{tls_hint, with_hint},
    typos,
};

const NO_SERVER_HINT: &str = "start `meshpact server`, or give its HTTP API \
                              (not its gRPC port; http:// or https://) with --http-addr";

#[derive(Args)]
#[command(next_help_heading = "The server")]
pub struct ClientFlags {
    /// The address of the server's HTTP API, or several separated by commas. For `server`, `agent`
    /// and `demo`, the address to listen on [default: $CONSUL_HTTP_ADDR for a client, or
    /// 127.0.0.1:8500]
    #[arg(long, global = true, value_name = "ADDRESS")]
    pub http_addr: Option<String>,
    /// A file with an ACL token [default: $CONSUL_HTTP_TOKEN_FILE, or the token in
    /// $CONSUL_HTTP_TOKEN]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Get the ACL token by logging in through this auth method, and keep renewing it [default:
    /// $MESHPACT_AUTH_METHOD]
    #[arg(
        long,
        global = true,
        value_name = "NAME",
        requires = "jwt_file",
        conflicts_with = "token_file"
    )]
    auth_method: Option<String>,
    /// The file with the JWT for --auth-method, which is read at each login [default:
    /// $MESHPACT_JWT_FILE]
    #[arg(long, global = true, value_name = "FILE", requires = "auth_method")]
    jwt_file: Option<PathBuf>,
    /// The admin partition to work in [default: $CONSUL_PARTITION, or default]
    #[arg(long, global = true, value_name = "NAME")]
    partition: Option<String>,
    /// PEM root certificates to verify the server's HTTPS certificate with [default:
    /// $CONSUL_CACERT]
    #[arg(long, global = true, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// A PEM client certificate to present to the server [default: $CONSUL_CLIENT_CERT]
    #[arg(long, global = true, value_name = "FILE", requires = "client_key")]
    client_cert: Option<PathBuf>,
    /// The private key for --client-cert [default: $CONSUL_CLIENT_KEY]
    #[arg(long, global = true, value_name = "FILE", requires = "client_cert")]
    client_key: Option<PathBuf>,
}

impl ClientFlags {
    /// Returns a builder with the settings from the environment, overridden by these flags.
    pub fn builder(&self) -> RemoteBuilder {
        self.apply(Remote::builder().env())
    }

    /// Overrides the settings in `builder` with these flags.
    pub fn apply(&self, mut builder: RemoteBuilder) -> RemoteBuilder {
        if let Some(address) = &self.http_addr {
            builder = builder.address(address);
        }
        if let Some(partition) = &self.partition {
            builder = builder.partition(partition);
        }
        if let Some(file) = &self.token_file {
            builder = builder.token_file(file);
        }
        if let (Some(method), Some(file)) = (&self.auth_method, &self.jwt_file) {
            builder = builder.login(method, file);
        }
        if let Some(file) = &self.ca_file {
            builder = builder.ca_file(file);
        }
        if let (Some(certificate), Some(key)) = (&self.client_cert, &self.client_key) {
            builder = builder.client_certificate(certificate, key);
        }
        builder
    }

    /// Connects to the server. If the server is unreachable, the error includes a hint.
    pub async fn connect(&self) -> Result<Remote> {
        let result = self.builder().connect().await;
        let remote = result.map_err(|error| match error.kind() {
            ErrorKind::Unavailable => with_hint(&error, tls_hint(&error).unwrap_or(NO_SERVER_HINT)),
            _ => error,
        })?;
        if let Some(partition) = &self.partition {
            typos::check_partition(&remote, partition).await;
        }
        Ok(remote)
    }

    /// Connects for a command that affects every partition. Rejects `--partition`, which would
    /// wrongly suggest that the command affects only that partition.
    pub async fn connect_to_whole_cluster(&self) -> Result<Remote> {
        match self.partition.as_deref() {
            None | Some("default") => self.connect().await,
            Some(_) => Err(Error::new(
                ErrorKind::Invalid,
                "--partition: this command acts on the whole cluster",
            )),
        }
    }

    /// Returns whether any flag is set that makes sense only for a client of the HTTP API.
    pub fn has_client_only_flags(&self) -> bool {
        self.token_file.is_some()
            || self.auth_method.is_some()
            || self.partition.is_some()
            || self.ca_file.is_some()
            || self.client_cert.is_some()
    }
}
