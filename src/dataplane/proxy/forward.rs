//! Proxies one HTTP request to its next hop, and the response back, for both sidecars and gateways.

use std::sync::Arc;

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Version,
    header::{CONNECTION, CONTENT_LENGTH, TE, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::relay::relay;
use crate::{
    dataplane::{
        http::{
            body::Body,
            fields::remove_hop_by_hop,
            not_delivered::{ForwardError, NotDelivered},
            service::Respond,
            xfcc::FORWARDED_CLIENT_CERT,
        },
        workload::{Workload, caller::Caller, local_app::LocalAppClient},
    },
    model::{Protocol, target::Target},
    policy::error_format::ErrorFormat,
    runtime::{
        BoxError,
        error::{ErrorKind, Result, error},
        watch::Watch,
    },
};

/// An HTTP service that forwards every request to one [`NextHop`].
#[derive(Clone)]
pub(super) struct Forwarder {
    pub(super) workload: Workload,
    pub(super) next_hop: Arc<NextHop>,
}

/// Where a [`Forwarder`] sends its requests.
pub(super) enum NextHop {
    /// From the mesh to a sidecar's local application. The value is `None` if the service has no
    /// local port.
    Application(Watch<Option<LocalApp>>),
    /// From a sidecar's local application to an upstream in the mesh.
    Upstream(Target, Protocol),
    /// From a service in a peer cluster, through the gateway, to an exported service. The header
    /// value is the `x-forwarded-client-cert` that identifies the caller.
    Export(Target, HeaderValue),
}

/// The application behind a sidecar.
pub(super) struct LocalApp {
    pub(super) client: LocalAppClient,
    /// Whether the application receives each caller's identity in `x-forwarded-client-cert`.
    pub(super) sends_xfcc: bool,
}

impl Respond for Forwarder {
    fn respond(
        self,
        mut request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Body>, BoxError>> {
        // WebSocket is the only upgrade that is forwarded. Any other protocol, h2c above all, could
        // carry requests that bypass the intentions.
        let is_websocket = request.version() == Version::HTTP_11
            && has_token(request.headers(), UPGRADE, "websocket");
        let client_upgrade = is_websocket.then(|| hyper::upgrade::on(&mut request));
        let error_format = ErrorFormat::for_request(request.headers());
        // The head is stored in this future and passed down by reference, because each `async fn`
        // that took it by value would add two copies to the size of the future.
        let (mut head, body) = request.into_parts();
        async move {
            let outcome = self.forward(&mut head, body, client_upgrade).await;
            Ok(outcome.unwrap_or_else(|failure| self.error_response(failure, error_format)))
        }
    }
}

impl Forwarder {
    pub(super) fn new(workload: Workload, next_hop: NextHop) -> Self {
        Self {
            workload,
            next_hop: Arc::new(next_hop),
        }
    }

    /// Builds the response for a request that could not be forwarded.
    fn error_response(&self, failure: ForwardError, error_format: ErrorFormat) -> Response<Body> {
        let ForwardError {
            error,
            not_delivered,
        } = failure;
        let service = self.workload.service();
        tracing::debug!(%service, %error, "a request could not be passed on");
        let (status, summary) = match error.kind() {
            ErrorKind::Invalid => (StatusCode::BAD_REQUEST, "malformed request"),
            ErrorKind::TooLarge => (
                StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                "the headers are too large",
            ),
            ErrorKind::TimedOut => (
                StatusCode::GATEWAY_TIMEOUT,
                "the service did not answer in time",
            ),
            _ => (
                StatusCode::SERVICE_UNAVAILABLE,
                "the service cannot be reached",
            ),
        };
        // The full error can reveal addresses and configuration, so only the sidecar's own
        // application gets it. Other callers get a summary.
        let is_for_local_app = matches!(*self.next_hop, NextHop::Upstream(..));
        let message = if is_for_local_app {
            error.to_string()
        } else {
            summary.into()
        };
        let mut response = error_format.error_response(status, message);
        if let Some(not_delivered) = not_delivered {
            response
                .extensions_mut()
                .insert::<NotDelivered>(not_delivered);
        }
        response
    }

    /// Forwards the request, and handles the hop-by-hop headers in both directions.
    /// `client_upgrade` is `Some` if the client asked for a WebSocket.
    async fn forward(
        &self,
        head: &mut Parts,
        body: Body,
        client_upgrade: Option<OnUpgrade>,
    ) -> Result<Response<Body>, ForwardError> {
        if head.method == Method::CONNECT {
            return Ok(ErrorFormat::Http
                .error_response(StatusCode::METHOD_NOT_ALLOWED, "CONNECT is not forwarded"));
        }
        let accepts_trailers = has_token(&head.headers, TE, "trailers");
        strip_hop_headers(&mut head.headers, client_upgrade.is_some());
        if accepts_trailers {
            head.headers
                .insert(TE, HeaderValue::from_static("trailers"));
        }
        let caller = std::mem::take(&mut head.extensions).remove::<Caller>();
        head.version = Version::HTTP_11;

        let mut response = self.send(head, body, caller).await?;
        let is_upgraded = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if is_upgraded {
            let client_upgrade =
                client_upgrade.filter(|_| has_token(response.headers(), UPGRADE, "websocket"));
            let client_upgrade = client_upgrade
                .ok_or_else(|| error!(Unavailable, "the service sent an unexpected upgrade"))?;
            self.spawn_websocket_relay(client_upgrade, hyper::upgrade::on(&mut response));
        }
        strip_hop_headers(response.headers_mut(), is_upgraded);
        *response.version_mut() = Version::HTTP_11;
        Ok(response)
    }

    /// Sets or removes `x-forwarded-client-cert` as the next hop requires, and sends the request
    /// there.
    async fn send(
        &self,
        head: &mut Parts,
        body: Body,
        caller: Option<Caller>,
    ) -> Result<Response<Body>, ForwardError> {
        let workload = &self.workload;
        let (target, on_behalf_of) = match &*self.next_hop {
            NextHop::Application(app) => {
                let app = app.get();
                let app = Option::as_ref(&app)
                    .ok_or_else(|| error!(Unavailable, "this service has no port"))?;
                if let Some(caller) = caller.as_ref().filter(|_| app.sends_xfcc) {
                    head.headers
                        .insert(FORWARDED_CLIENT_CERT, caller.sidecar_xfcc(workload.id())?);
                }
                return app.client.send(workload, head, body).await;
            }
            NextHop::Upstream(target, protocol) => {
                if matches!(protocol, Protocol::Http2 | Protocol::Grpc) {
                    head.version = Version::HTTP_2;
                }
                head.headers.remove(FORWARDED_CLIENT_CERT);
                (target, None)
            }
            NextHop::Export(target, xfcc) => {
                head.headers.insert(FORWARDED_CLIENT_CERT, xfcc.clone());
                (target, caller.as_ref().map(Caller::key))
            }
        };
        Ok(workload
            .http_client()
            .send(on_behalf_of, target, head, body)
            .await?)
    }

    /// Spawns a task that relays a WebSocket once both connections have been upgraded.
    fn spawn_websocket_relay(&self, client_upgrade: OnUpgrade, server_upgrade: OnUpgrade) {
        let workload = self.workload.clone();
        let drain_guard = self.workload.lifecycle().drain_guard();
        self.workload.lifecycle().spawn(async move {
            if let Ok((client, server)) = tokio::try_join!(client_upgrade, server_upgrade) {
                // `relay` needs streams that implement `Reset`, but hyper does not expose the
                // sockets, so they cannot be reset. tokio's `Join` wrapper implements `Reset` by
                // doing nothing. A WebSocket endpoint can still detect an abort by the missing
                // close frame.
                let [client, server] = [client, server].map(|side| {
                    let (reader, writer) = tokio::io::split(TokioIo::new(side));
                    tokio::io::join(reader, writer)
                });
                _ = relay(client, server, workload.limits()).await;
            }
            drop(drain_guard);
        });
    }
}

/// Removes the hop-by-hop headers, and restores the upgrade headers for a WebSocket. Also removes
/// `Content-Length` if `Transfer-Encoding` overrides it.
fn strip_hop_headers(headers: &mut HeaderMap, is_websocket: bool) {
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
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
