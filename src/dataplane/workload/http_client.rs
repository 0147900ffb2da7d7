//! The HTTP client of a workload. It routes and records each request, and `http_request` sends it.

use std::{
    net::IpAddr,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Request, Response, request::Parts};

use super::{Workload, http_request::OutboundRequest};
use crate::{
    dataplane::{
        http::{
            body::Body,
            failure::Failure,
            grpc::{ForwardedCall, GrpcDeadline, Side, errors_as_status},
            uri::{check_path, target_of},
        },
        telemetry::recorder::RequestRecorder,
    },
    model::{ServiceKey, config::http_match::RequestHead, target::Target, traffic::edge::Observer},
    policy::error_format::ErrorFormat,
    runtime::{
        BoxFuture,
        error::{Error, Quoted, Result, ensure, error},
    },
};

/// An HTTP client that calls services with one workload's identity. Created by
/// [`Workload::http_client`].
///
/// Each request follows its service's router, splitter and resolver to a healthy endpoint, and uses
/// a pooled connection. A request is sent as HTTP/1.1, except in these cases, which use HTTP/2:
///
/// - The service's protocol is `http2` or `grpc`.
/// - The request's version is HTTP/2.
/// - The service's protocol is `http`, and the HTTP server at the endpoint is meshpact's own.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let mesh = meshpact::Cluster::builder("east").start().await?;
/// # mesh.intentions().allow("web", "api").await?;
/// # let echo = axum::Router::new().fallback(async |body: String| body);
/// # tokio::spawn(mesh.workload("api").await?.listen("127.0.0.1:0").await?.serve_http(echo));
/// let request = http::Request::post("/echo").body(meshpact::Body::from("hello"))?;
/// let reply = mesh.workload("web").await?.http_client().request("api", request).await?;
/// assert_eq!(reply.into_body().bytes(1024).await?, "hello");
/// # Ok(()) }
/// ```
///
/// The client is also a tower service, which sends each request to the service that the
/// [host name](Target::from_host) in its URI names, as [`execute`](Self::execute) does.
#[derive(Clone, Debug)]
pub struct HttpClient {
    workload: Workload,
    /// The address of the client for which a proxy sends requests, for a `SourceIP` hash policy.
    source_ip: Option<IpAddr>,
}

/// An [`HttpClient`] bound to one target, as a tower service. Created by [`HttpClient::channel`].
///
/// A tonic client accepts it in place of tonic's own channel:
/// `GreeterClient::new(client.channel("greeter"))`. A gRPC call that the mesh cannot complete ends
/// with a gRPC status, such as `UNAVAILABLE` or `DEADLINE_EXCEEDED`. Any other request fails with
/// the errors of [`HttpClient::request`].
#[derive(Clone, Debug)]
pub struct Channel {
    client: HttpClient,
    target: Target,
}

impl Workload {
    /// Returns a client that calls services as this workload. All clients of a workload share its
    /// connection pools.
    pub fn http_client(&self) -> HttpClient {
        HttpClient {
            workload: self.clone(),
            source_ip: None,
        }
    }
}

impl HttpClient {
    /// Sends a `GET` request for `path`, which must start with `/`, to `target`.
    ///
    /// # Errors
    ///
    /// Fails as [`request`](Self::request) does.
    pub async fn get(&self, target: impl Into<Target>, path: &str) -> Result<Response<Body>> {
        ensure!(
            path.starts_with('/'),
            Invalid,
            "the path {} must start with /",
            Quoted(path)
        );
        let request = Request::get(path).body(Body::empty());
        self.request(
            target,
            request.map_err(|_| error!(Invalid, "{} is not a path", Quoted(path)))?,
        )
        .await
    }

    /// Sends `request` to `target`. Only `target` decides where the request goes: a host in the URI
    /// is just passed on to the server. A request that the intentions deny gets a 403 response.
    ///
    /// # Errors
    ///
    /// - `Invalid` if the target or the request is malformed.
    /// - `TooLarge` if the request's headers are over 64 KiB.
    /// - `NotFound` if the service has no instance at all. That is also the case while its only
    ///   instance restarts, so a retry can succeed.
    /// - `Unavailable` if the service has no healthy endpoint, the connection fails, or one of the
    ///   upstream's [limits](crate::model::policy::UpstreamLimits) is reached.
    /// - `Untrusted` if the endpoint's certificate is not that of the service that was asked for.
    /// - `TimedOut` if a route's timeout or the call's `grpc-timeout` expires.
    pub async fn request<B>(
        &self,
        target: impl Into<Target>,
        request: Request<B>,
    ) -> Result<Response<Body>>
    where
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let (mut head, body) = request.into_parts();
        self.send(None, &target.into(), &mut head, Body::wrap(body))
            .await
    }

    /// Sends `request` to the service that the [host name](Target::from_host) in its URI names, such
    /// as `http://api.east.peer/users`. If the URI has no host, the `Host` header is used. The scheme
    /// and the port have no effect, because every call uses mTLS and a port from the catalog.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the request names no valid service, and otherwise as
    /// [`request`](Self::request) does.
    pub async fn execute<B>(&self, request: Request<B>) -> Result<Response<Body>>
    where
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let (mut head, body) = request.map(Body::wrap).into_parts();
        let target = target_of(&head)?;
        self.send(None, &target, &mut head, body).await
    }

    /// Returns a tower service that sends every request to `target`.
    pub fn channel(&self, target: impl Into<Target>) -> Channel {
        Channel {
            client: self.clone(),
            target: target.into(),
        }
    }

    /// Makes the requests count as coming from `source_ip`, for a `SourceIP` hash policy.
    pub(crate) fn with_source_ip(self, source_ip: Option<IpAddr>) -> Self {
        Self { source_ip, ..self }
    }

    /// Routes, sends and records one request. A gateway sets `on_behalf_of` to the original caller,
    /// so that the request is counted as that caller's, and uses that caller's connections.
    pub(crate) async fn send(
        &self,
        on_behalf_of: Option<&ServiceKey>,
        target: &Target,
        head: &mut Parts,
        body: Body,
    ) -> Result<Response<Body>> {
        check_path(head)?;
        let workload = &self.workload;
        let work_guard = workload.work_guard();
        let upstreams = &workload.0.outbound.upstreams;
        let upstream = upstreams.get(target)?;
        let (observer, source) = match on_behalf_of {
            Some(caller) => (Observer::Gateway, caller),
            None => (Observer::Source, workload.service()),
        };
        let meter =
            |destination: &ServiceKey| workload.0.meters.meter(observer, source, destination);
        let mut recorder = RequestRecorder::new(meter(&upstream.service), &head.method, &head.uri);
        let trace = recorder.start_trace(&head.method, &head.uri, &mut head.headers);
        let deadline = GrpcDeadline::start(head);
        let sending = async {
            let request_head = RequestHead {
                method: &head.method,
                uri: &head.uri,
                headers: &head.headers,
            };
            let route_target = upstream.pick_target(Some(request_head)).await?;
            if route_target.service != upstream.service {
                *recorder.meter_mut() = meter(&route_target.service);
            }
            let call_hash = upstreams.hash_call(&route_target, Some(request_head), self.source_ip);
            let events = recorder.meter_mut().counts.events.clone();
            let outbound = OutboundRequest {
                caller: on_behalf_of,
                events: Some(&events),
                workload,
                route_target: &route_target,
                default_host: &target.name,
                is_plaintext: false,
                hash_key: call_hash.key,
            };
            let mut served_by = None;
            let mut outcome = outbound.send(head, body, work_guard, &mut served_by).await;
            if let Some(served_by) =
                served_by.filter(|served_by| **served_by != route_target.service)
            {
                *recorder.meter_mut() = meter(served_by);
            }
            if let Ok(response) = &mut outcome {
                call_hash.set_cookies(response.headers_mut());
            }
            outcome.map_err(|failure| failure.error)
        };
        let outcome = match deadline {
            Some(deadline) => Box::pin(trace.scope(deadline.limit(sending))).await,
            None => trace.scope(sending).await,
        };
        match &outcome {
            Ok(response) => recorder.record_response(response),
            Err(error) => recorder.fail(error),
        }
        outcome
    }

    /// Implements the tower services. Sends the request to `target`, or without one to the service
    /// that the request's host names.
    fn call_as_service(
        self,
        target: Option<Target>,
        request: Request<Body>,
    ) -> BoxFuture<'static, Result<Response<Body>>> {
        let (mut head, body) = request.into_parts();
        // A gRPC client reports any error from its transport as `UNKNOWN`, so turn errors into gRPC
        // statuses. A `ForwardedCall` keeps its errors, because the host program that forwards the
        // call decides how much of an error its own client may see.
        let wants_status = ErrorFormat::for_request(&head.headers) == ErrorFormat::Grpc
            && head.extensions.get::<ForwardedCall>().is_none();
        Box::pin(async move {
            let outcome = match target.map_or_else(|| target_of(&head), Ok) {
                Ok(target) => self.send(None, &target, &mut head, body).await,
                Err(error) => Err(error),
            };
            if !wants_status {
                return outcome;
            }
            Ok(match outcome {
                Ok(response) => errors_as_status(response, Side::Client),
                Err(error) => Failure::from(error).detailed_response(ErrorFormat::Grpc),
            })
        })
    }
}

impl<B> tower_service::Service<Request<B>> for HttpClient
where
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<Box<dyn std::error::Error + Send + Sync>>,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Response<Body>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        self.clone().call_as_service(None, request.map(Body::wrap))
    }
}

impl<B> tower_service::Service<Request<B>> for Channel
where
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<Box<dyn std::error::Error + Send + Sync>>,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Response<Body>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let Self { client, target } = self.clone();
        client.call_as_service(Some(target), request.map(Body::wrap))
    }
}
