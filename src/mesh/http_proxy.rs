//! [`HttpProxy`]: a forward proxy through which the mesh connects to its peers.

use std::{fmt, str::FromStr};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use http::{
    Request, StatusCode,
    header::{HOST, PROXY_AUTHORIZATION},
};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;

use crate::{
    model::HostPort,
    parts::connector::Socket,
    runtime::{
        error::{Error, ErrorKind, Result, ensure, error},
        secret::Secret,
    },
};

/// The largest response that a proxy may send to a `CONNECT` request.
const MAX_RESPONSE_BYTES: usize = 16 << 10;

/// A forward proxy that opens connections with HTTP's `CONNECT` method, for a network that allows no
/// other way out. Pass it to [`ClusterBuilder::peer_proxy`](crate::ClusterBuilder::peer_proxy).
///
/// The proxy resolves the peers' host names, so it is up to the proxy to refuse a name that leads to its
/// own loopback or link-local addresses. It sees only encrypted bytes, because TLS runs through it.
/// A user name and a password are percent-decoded, and are sent to it with basic authentication.
///
/// ```
/// let proxy: meshpact::HttpProxy = "http://shop:s3cret@proxy.example.com:3128".parse()?;
/// assert_eq!(proxy.to_string(), "proxy.example.com:3128");
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct HttpProxy {
    pub(super) address: HostPort,
    /// The value of the `Proxy-Authorization` header.
    authorization: Option<Secret>,
}

impl HttpProxy {
    /// Asks the proxy at the other end of `socket` to connect that socket to `target`.
    pub(super) async fn connect(
        &self,
        socket: Box<dyn Socket>,
        target: &HostPort,
    ) -> Result<Box<dyn Socket>> {
        let broken = |cause: hyper::Error| Error::from_chain(ErrorKind::Unavailable, &cause);
        let mut request = Request::connect(target.to_string()).header(HOST, target.to_string());
        if let Some(authorization) = &self.authorization {
            request = request.header(PROXY_AUTHORIZATION, authorization.expose());
        }
        let request = request.body(Empty::<Bytes>::new());
        let request = request.map_err(|cause| error!(Invalid, "{cause}"))?;
        let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
            .max_buf_size(MAX_RESPONSE_BYTES)
            .title_case_headers(true)
            .handshake(TokioIo::new(socket))
            .await
            .map_err(broken)?;
        let exchange = async {
            let response = sender.send_request(request).await.map_err(broken)?;
            let status = response.status();
            let advice = match status {
                // Some proxies answer wrong credentials with 401.
                StatusCode::PROXY_AUTHENTICATION_REQUIRED | StatusCode::UNAUTHORIZED => {
                    "; check the user name and password in its URL"
                }
                StatusCode::FORBIDDEN => "; check that it allows CONNECT to this host and port",
                _ => "",
            };
            ensure!(
                status.is_success(),
                Unavailable,
                "it has responded with {status}{advice}"
            );
            hyper::upgrade::on(response).await.map_err(broken)
        };
        let running = async { connection.with_upgrades().await.map_err(broken) };
        let (upgraded, ()) = tokio::try_join!(biased; exchange, running)?;
        // The client speaks first in TLS, so nothing can have come from the target yet.
        match upgraded.downcast::<TokioIo<Box<dyn Socket>>>() {
            Ok(parts) if parts.read_buf.is_empty() => Ok(parts.io.into_inner()),
            _ => Err(error!(Unavailable, "it has sent data after its response")),
        }
    }
}

/// Parses `[http://][user:password@]host:port`. With the scheme, the port defaults to 80.
impl FromStr for HttpProxy {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        // No error may quote the URL, which can hold a password.
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("", url.trim()));
        ensure!(
            scheme.is_empty() || scheme.eq_ignore_ascii_case("http"),
            Unsupported,
            "a proxy's URL must start with http://, because other kinds of proxy are not supported"
        );
        let (credentials, address) = rest.rsplit_once('@').unwrap_or(("", rest));
        let address = address.strip_suffix('/').unwrap_or(address);
        let address = address.parse().or_else(|error| match scheme {
            "" => Err(error),
            _ => format!("{address}:80").parse(),
        });
        let address = address.map_err(|_: Error| {
            error!(
                Invalid,
                "a proxy's URL must have the form http://[user:password@]host:port"
            )
        })?;
        let authorization = (!credentials.is_empty()).then(|| {
            let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
            let pair: Vec<u8> = percent_decode_str(&format!("{user}:{password}")).collect();
            Secret::new(format!("Basic {}", STANDARD.encode(pair)))
        });
        Ok(Self {
            address,
            authorization,
        })
    }
}

/// Shows the proxy's address, without the credentials.
impl fmt::Display for HttpProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
