//! Passing an HTTP request on, and its answer back.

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
            forwarded::FORWARDED_CLIENT_CERT,
            service::Respond,
            unreached::{ForwardError, NotDelivered},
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

#[derive(Clone)]
pub(super) struct Forwarder {
    pub(super) workload: Workload,
    pub(super) next: Arc<NextHop>,
}

pub(super) enum NextHop {
    /// From the mesh to a sidecar's application.
    Application(Watch<Option<LocalApp>>),
    /// From that application into the mesh.
    Upstream(Target, Protocol),
    /// From a peer's service, which the header names, to one of ours.
    Export(Target, HeaderValue),
}

/// What is behind a sidecar.
pub(super) struct LocalApp {
    pub(super) application: LocalAppClient,
    pub(super) learns_callers: bool,
}

impl Respond for Forwarder {
    fn respond(
        self,
        mut request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Body>, BoxError>> {
        // Any other protocol, h2c above all, would carry requests past the intentions.
        let is_websocket = request.version() == Version::HTTP_11
            && has_token(request.headers(), UPGRADE, "websocket");
        let near = is_websocket.then(|| hyper::upgrade::on(&mut request));
        // The head stays here and is lent, since each `async fn` that took it would hold two more copies.
        let (dialect, (mut head, body)) =
            (ErrorFormat::of(request.headers()), request.into_parts());
        async move {
            let outcome = self.forward(&mut head, body, near).await;
            Ok(outcome.unwrap_or_else(|unanswered| self.apologise(unanswered, dialect)))
        }
    }
}

impl Forwarder {
    pub(super) fn new(workload: Workload, next: NextHop) -> Self {
        Self {
            workload,
            next: Arc::new(next),
        }
    }

    fn apologise(
        &self,
        ForwardError { error, unreached }: ForwardError,
        dialect: ErrorFormat,
    ) -> Response<Body> {
        tracing::debug!(service = %self.workload.service(), %error, "a request could not be passed on");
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
        // Only our own application is told about our addresses and configuration.
        let is_ours = matches!(*self.next, NextHop::Upstream(..));
        let mut response = dialect.reply(
            status,
            if is_ours {
                error.to_string()
            } else {
                summary.into()
            },
        );
        if let Some(unreached) = unreached {
            response.extensions_mut().insert::<NotDelivered>(unreached);
        }
        response
    }

    /// `near` is given if a WebSocket is asked for.
    async fn forward(
        &self,
        head: &mut Parts,
        body: Body,
        near: Option<OnUpgrade>,
    ) -> Result<Response<Body>, ForwardError> {
        if head.method == Method::CONNECT {
            return Ok(
                ErrorFormat::Http.reply(StatusCode::METHOD_NOT_ALLOWED, "CONNECT is not passed on")
            );
        }
        let takes_trailers = has_token(&head.headers, TE, "trailers");
        end_hop(&mut head.headers, near.is_some());
        if takes_trailers {
            head.headers
                .insert(TE, HeaderValue::from_static("trailers"));
        }
        let caller = std::mem::take(&mut head.extensions).remove::<Caller>();
        head.version = Version::HTTP_11;

        let mut response = self.send(head, body, caller).await?;
        let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if switches {
            let near = near.filter(|_| has_token(response.headers(), UPGRADE, "websocket"));
            let near = near
                .ok_or_else(|| error!(Unavailable, "the service switched to a protocol unasked"))?;
            self.join(near, hyper::upgrade::on(&mut response));
        }
        end_hop(response.headers_mut(), switches);
        *response.version_mut() = Version::HTTP_11;
        Ok(response)
    }

    async fn send(
        &self,
        head: &mut Parts,
        body: Body,
        caller: Option<Caller>,
    ) -> Result<Response<Body>, ForwardError> {
        let workload = &self.workload;
        let (target, passing_on) = match &*self.next {
            NextHop::Application(behind) => {
                let behind = behind.get();
                let behind = Option::as_ref(&behind)
                    .ok_or_else(|| error!(Unavailable, "this service has no port"))?;
                if let Some(caller) = caller.as_ref().filter(|_| behind.learns_callers) {
                    head.headers
                        .insert(FORWARDED_CLIENT_CERT, caller.introduced_by(workload.id())?);
                }
                return behind.application.send(workload, head, body).await;
            }
            NextHop::Upstream(target, protocol) => {
                if matches!(protocol, Protocol::Http2 | Protocol::Grpc) {
                    head.version = Version::HTTP_2;
                }
                head.headers.remove(FORWARDED_CLIENT_CERT);
                (target, None)
            }
            NextHop::Export(target, naming) => {
                head.headers.insert(FORWARDED_CLIENT_CERT, naming.clone());
                (target, caller.as_ref().map(Caller::key))
            }
        };
        Ok(workload
            .http_client()
            .send(passing_on, target, head, body)
            .await?)
    }

    fn join(&self, near: OnUpgrade, far: OnUpgrade) {
        let (workload, busy) = (self.workload.clone(), self.workload.lifecycle().busy());
        self.workload.lifecycle().spawn(async move {
            if let Ok((near, far)) = tokio::try_join!(near, far) {
                // hyper does not give out the sockets to reset. A WebSocket shows an abort by its missing close frame.
                let [near, far] = [near, far].map(|side| {
                    let (reader, writer) = tokio::io::split(TokioIo::new(side));
                    tokio::io::join(reader, writer)
                });
                _ = relay(near, far, workload.limits()).await;
            }
            drop(busy);
        });
    }
}

/// Removes what was meant for this hop alone, and says again that a WebSocket is wanted.
fn end_hop(headers: &mut HeaderMap, is_websocket: bool) {
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    remove_hop_by_hop(headers);
    if is_websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
}

fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    let mut tokens = headers
        .get_all(name)
        .into_iter()
        .flat_map(|list| list.as_bytes().split(|byte| *byte == b','));
    tokens.any(|other| other.trim_ascii().eq_ignore_ascii_case(token.as_bytes()))
}
