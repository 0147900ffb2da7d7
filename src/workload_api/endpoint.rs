//! The address of a Workload API, and the gRPC stream on which the API pushes its updates.

use std::{fmt, io, net::SocketAddr, path::PathBuf, str::FromStr};

use http::{HeaderMap, HeaderValue, Uri};
use hyper::client::conn::http2;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tonic::{Code, Status, Streaming};

use super::pb::{
    X509svidRequest, X509svidResponse, spiffe_workload_api_client::SpiffeWorkloadApiClient,
};
use crate::{
    parts::connector::Socket,
    runtime::{
        error::{Error, ErrorKind, Quoted, Result, ensure, error},
        grpc::GrpcChannel,
        lifecycle::{Lifecycle, StopOnDrop},
    },
};

pub(super) enum Endpoint {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

/// An open stream of updates. Dropping this value closes its connection.
pub(super) struct Updates {
    stream: Streaming<X509svidResponse>,
    _tasks: StopOnDrop,
}

impl Endpoint {
    pub(super) async fn subscribe(&self, lifecycle: &Lifecycle) -> Result<Updates> {
        let socket = self
            .dial()
            .await
            .map_err(|cause| error!(Unavailable, "{cause}"))?;
        let (tasks, stop_on_drop) = Lifecycle::new(Some(lifecycle));
        let handshake = http2::handshake(tasks.clone(), TokioIo::new(socket)).await;
        let (sender, connection) = handshake.map_err(|cause| error!(Unavailable, "{cause}"))?;
        tasks.spawn(async move { _ = connection.await });
        // The API refuses a request without this header, which a forged request could not set.
        let mut headers = HeaderMap::new();
        headers.insert("workload.spiffe.io", HeaderValue::from_static("true"));
        let channel = GrpcChannel::new(sender, headers, |body, _| body);
        let mut client =
            SpiffeWorkloadApiClient::with_origin(channel, Uri::from_static("http://localhost"));
        let response = client.fetch_x509svid(X509svidRequest {}).await;
        Ok(Updates {
            stream: response.map_err(from_status)?.into_inner(),
            _tasks: stop_on_drop,
        })
    }

    async fn dial(&self) -> io::Result<Box<dyn Socket>> {
        match self {
            Self::Tcp(address) => Ok(Box::new(TcpStream::connect(address).await?)),
            #[cfg(unix)]
            Self::Unix(path) => Ok(Box::new(tokio::net::UnixStream::connect(path).await?)),
            #[cfg(not(unix))]
            Self::Unix(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

impl Updates {
    /// Waits for the next update. The stream has ended if this fails.
    pub(super) async fn next(&mut self) -> Result<X509svidResponse> {
        let update = self.stream.message().await.map_err(from_status)?;
        update.ok_or_else(|| error!(Unavailable, "the stream has ended"))
    }
}

fn from_status(status: Status) -> Error {
    let kind = match status.code() {
        Code::PermissionDenied => ErrorKind::Denied,
        Code::InvalidArgument | Code::Unimplemented => ErrorKind::Invalid,
        _ => ErrorKind::Unavailable,
    };
    let message = Quoted(status.message());
    Error::new(
        kind,
        format_args!("it answered {:?}: {message}", status.code()),
    )
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || {
            error!(
                Invalid,
                "{} is not the address of a Workload API, such as unix:///run/spire/agent.sock",
                Quoted(text)
            )
        };
        if let Some(address) = text.strip_prefix("tcp://") {
            let address: SocketAddr = address.parse().map_err(|_| malformed())?;
            ensure!(
                address.ip().is_loopback(),
                Invalid,
                "the Workload API must be on loopback, because it sends private keys unencrypted"
            );
            return Ok(Self::Tcp(address));
        }
        let path = match text.strip_prefix("unix:") {
            Some(rest) => {
                Some(rest.strip_prefix("//").unwrap_or(rest)).filter(|it| it.starts_with('/'))
            }
            None => Some(text).filter(|it| !it.is_empty() && !it.contains(':')),
        };
        path.map(|path| Self::Unix(path.into()))
            .ok_or_else(malformed)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => path.display().fmt(f),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}
