//! [`Forward`], from which a host program builds a reverse proxy of its own.

use std::{
    convert::Infallible,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{
    Request, Response, Uri, Version,
    header::HOST,
    request::Parts,
    uri::{Authority, Scheme},
};

use super::hop::{Hop, refuse_connect};
use crate::{
    dataplane::http::{
        body::Body,
        failure::Failure,
        grpc::{ForwardedCall, GrpcDeadline, Side, errors_as_status},
        service::HttpService,
        uri::{announce_unknown_length, join_cookies},
        xfcc::remove_forwarded_identity,
    },
    policy::{error_format::ErrorFormat, intentions::normalize::refuse_unnormalized},
    runtime::{
        BoxError, BoxFuture,
        error::{Error, ErrorKind, Result, error},
        limits::Limits,
    },
};

/// A tower service that proxies each request to an upstream, as a sidecar does. The upstream is a
/// [`Channel`](crate::Channel) into the mesh, or any other HTTP client.
///
/// - Hop-by-hop headers and `x-forwarded-client-cert` are removed.
/// - WebSockets are relayed. Other upgrades are dropped, and `CONNECT` gets a 405.
/// - A gRPC call keeps its deadline. Set the protocol of a gRPC service in the mesh to `grpc`.
/// - A failure becomes a 400, 431, 500, 503 or 504, or the matching gRPC status. The response
///   reveals nothing about the mesh, and has the [`Error`] as an extension for you to log.
/// - A path that is not normalized gets a 400, because the upstream would serve a different path
///   from the one that you routed. Put [`Normalize`](crate::Normalize) around your router to
///   accept such paths.
///
/// The upstream sees the path that this service is given, so mount it with axum's `route_service`:
/// `nest_service` would strip the prefix. If your middleware adds headers, wrap `Normalize` around
/// that middleware. Otherwise a client could have those headers removed as hop-by-hop, by naming
/// them in `Connection`.
///
/// ```no_run
/// # async fn run(edge: meshpact::Workload, socket: tokio::net::TcpListener) -> std::io::Result<()> {
/// use meshpact::{Forward, Normalize};
///
/// let shop = Forward::new(edge.http_client().channel("shop"));
/// let router = axum::Router::new().route_service("/public/{*path}", shop);
/// axum::serve(socket, Normalize::new(router).into_make_service()).await
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Forward<S> {
    upstream: S,
    origin: Option<(Scheme, Authority)>,
}

/// Proxies one request to `upstream`, as a [`Forward`] does. This is for a handler that chooses the
/// upstream for each request.
pub async fn forward<B>(upstream: impl HttpService, request: Request<B>) -> Response<Body>
where
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    Forward::new(upstream)
        .forward(request.map(Body::wrap))
        .await
}

impl<S: HttpService> Forward<S> {
    /// Creates a proxy to `upstream`. Requests keep their host, so with an upstream that connects to
    /// whichever host a request names, also set an [`origin`](Self::origin).
    pub fn new(upstream: S) -> Self {
        Self {
            upstream,
            origin: None,
        }
    }

    /// Addresses every request to `origin`, such as `https://api.example.com`, in place of the host
    /// that the client named.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` unless `origin` consists of a scheme, a host and an optional port.
    pub fn origin(self, origin: &str) -> Result<Self> {
        let is_origin = |uri: &Uri| {
            let host = uri.host().unwrap_or_default();
            let has_no_port = uri.authority().is_some_and(|authority| authority == host);
            matches!(uri.scheme_str(), Some("http" | "https"))
                && !host.is_empty()
                && (has_no_port || uri.port_u16().is_some())
                && uri.path() == "/"
                && !origin.contains(['@', '?', '#'])
        };
        let parts = origin.parse().ok().filter(is_origin).map(Uri::into_parts);
        let origin = parts.and_then(|parts| parts.scheme.zip(parts.authority));
        // The message leaves the text out, because it may contain a password.
        let origin = origin.ok_or_else(|| {
            error!(
                Invalid,
                "must be http:// or https://, a host, and an optional port"
            )
            .at("origin")
        })?;
        Ok(Self {
            origin: Some(origin),
            ..self
        })
    }

    async fn forward(self, request: Request<Body>) -> Response<Body> {
        let error_format = ErrorFormat::for_request(request.headers());
        let (head, body) = request.into_parts();
        if let Some(refusal) = refuse_connect(&head) {
            return refusal;
        }
        self.try_forward(head, body).await.unwrap_or_else(|error| {
            tracing::debug!(%error, "a request could not be forwarded");
            Failure::from(error).summary_response(error_format)
        })
    }

    async fn try_forward(self, mut head: Parts, body: Body) -> Result<Response<Body>> {
        refuse_unnormalized(head.uri.path())?;
        let hop = Hop::begin(&mut head);
        remove_forwarded_identity(&mut head.headers);
        if ErrorFormat::for_request(&head.headers) == ErrorFormat::Grpc {
            head.version = Version::HTTP_2;
            head.extensions.insert(ForwardedCall);
        } else {
            join_cookies(&mut head.headers);
        }
        if let Some((scheme, authority)) = self.origin {
            let mut uri = head.uri.into_parts();
            uri.scheme = Some(scheme);
            uri.authority = Some(authority);
            head.uri = Uri::from_parts(uri).map_err(|cause| error!(Invalid, "{cause}"))?;
            head.headers.remove(HOST);
            if head.version == Version::HTTP_11 {
                announce_unknown_length(&mut head.headers, &body);
            }
        }
        let deadline = GrpcDeadline::start(&mut head);
        if let Some(deadline) = deadline {
            deadline.write_remaining(&mut head.headers);
        }
        let sending = self.upstream.respond(Request::from_parts(head, body));
        let sending = sending.map(|outcome| {
            outcome.map_err(|cause| Error::from_source(ErrorKind::Unavailable, cause))
        });
        let mut response = match deadline {
            Some(deadline) => deadline.limit(sending).await?,
            None => sending.await?,
        };
        if let Some(tunnel) = hop.finish(&mut response)? {
            tokio::spawn(async { tunnel.relay(&Limits::default()).await });
        }
        Ok(errors_as_status(response, Side::Server))
    }
}

impl<S: HttpService, B> tower_service::Service<Request<B>> for Forward<S>
where
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        Box::pin(self.clone().forward(request.map(Body::wrap)).map(Ok))
    }
}
