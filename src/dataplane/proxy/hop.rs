//! What every proxy does to a request and its response at one hop: it removes the hop-by-hop
//! headers, and connects the two sides of a WebSocket.

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, Version,
    header::{CONNECTION, CONTENT_LENGTH, TE, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::relay::relay;
use crate::{
    dataplane::http::{body::Body, fields::remove_hop_by_hop},
    policy::error_format::ErrorFormat,
    runtime::{
        cause::Cause,
        error::{Result, error},
        limits::Limits,
    },
};

/// One request on its way through a proxy.
pub(super) struct Hop {
    /// The client's side of the WebSocket, if the client asked for one.
    client_upgrade: Option<OnUpgrade>,
}

/// A WebSocket that both sides have agreed to open.
pub(super) struct Tunnel {
    client: OnUpgrade,
    server: OnUpgrade,
}

/// Returns the response to a `CONNECT` request, which is never forwarded, or `None` for any other
/// request.
pub(super) fn refuse_connect(head: &Parts) -> Option<Response<Body>> {
    (head.method == Method::CONNECT)
        .then(|| ErrorFormat::Http.summary_response(Cause::ConnectNotForwarded))
}

impl Hop {
    /// Prepares a request's head for the next hop.
    pub(super) fn begin(head: &mut Parts) -> Self {
        // WebSocket is the only upgrade that is forwarded. Any other protocol, h2c above all, could
        // carry requests that bypass the intentions.
        let is_websocket =
            head.version == Version::HTTP_11 && has_token(&head.headers, UPGRADE, "websocket");
        let client_upgrade = head.extensions.remove().filter(|_| is_websocket);
        let accepts_trailers = has_token(&head.headers, TE, "trailers");
        strip_hop_headers(&mut head.headers, client_upgrade.is_some());
        if accepts_trailers {
            head.headers
                .insert(TE, HeaderValue::from_static("trailers"));
        }
        head.version = Version::HTTP_11;
        Self { client_upgrade }
    }

    /// Prepares the next hop's response for the client. Returns the tunnel to relay if the response
    /// opens a WebSocket, and fails if the response cannot be passed on faithfully.
    pub(super) fn finish(self, response: &mut Response<Body>) -> Result<Option<Tunnel>> {
        let invalid =
            |what| error!(Unavailable, "the service sent {what}").caused_by(Cause::InvalidResponse);
        // The body is framed anew for the client, which would not learn of any other coding.
        let mut codings = response.headers().get_all(TRANSFER_ENCODING).iter();
        if codings.any(|coding| !coding.as_bytes().eq_ignore_ascii_case(b"chunked")) {
            return Err(invalid("a transfer coding other than chunked"));
        }
        let mut tunnel = None;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let client = self
                .client_upgrade
                .filter(|_| has_token(response.headers(), UPGRADE, "websocket"))
                .ok_or_else(|| invalid("an unexpected upgrade"))?;
            let server = hyper::upgrade::on(&mut *response);
            tunnel = Some(Tunnel { client, server });
        }
        strip_hop_headers(response.headers_mut(), tunnel.is_some());
        *response.version_mut() = Version::HTTP_11;
        Ok(tunnel)
    }
}

impl Tunnel {
    /// Relays the WebSocket, once both connections have been upgraded, until it ends.
    pub(super) async fn relay(self, limits: &Limits) {
        if let Ok((client, server)) = tokio::try_join!(self.client, self.server) {
            // `relay` needs streams that implement `Reset`, but hyper does not expose the sockets,
            // so they cannot be reset. tokio's `Join` wrapper implements `Reset` by doing nothing. A
            // WebSocket endpoint can still detect an abort by the missing close frame.
            let [client, server] = [client, server].map(|side| {
                let (reader, writer) = tokio::io::split(TokioIo::new(side));
                tokio::io::join(reader, writer)
            });
            _ = relay(client, server, limits).await;
        }
    }
}

/// Returns the value of `Content-Length` if it is repeated or has leading zeros, which HTTP/2 servers
/// may refuse.
fn untidy_length(headers: &HeaderMap) -> Option<u64> {
    let mut values = headers.get_all(CONTENT_LENGTH).iter();
    let first = values.next()?;
    let is_untidy = values.next().is_some() || matches!(first.as_bytes(), [b'0', _, ..]);
    is_untidy.then(|| first.to_str().ok()?.parse().ok())?
}

/// Removes the hop-by-hop headers, and restores the upgrade headers for a WebSocket. Also removes
/// `Content-Length` if `Transfer-Encoding` overrides it, and otherwise writes it in its plain form.
fn strip_hop_headers(headers: &mut HeaderMap, is_websocket: bool) {
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    } else if let Some(length) = untidy_length(headers) {
        headers.insert(CONTENT_LENGTH, length.into());
    }
    remove_hop_by_hop(headers);
    if is_websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
}

/// Returns whether the comma-separated header `name` contains `token`, ignoring case.
fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    let mut tokens = headers
        .get_all(name)
        .into_iter()
        .flat_map(|list| list.as_bytes().split(|byte| *byte == b','));
    tokens.any(|other| other.trim_ascii().eq_ignore_ascii_case(token.as_bytes()))
}
