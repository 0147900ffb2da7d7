//! The HTTP client.

use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use tracing::Instrument;

use super::{Workload, http_request::OutboundRequest};
use crate::{
    dataplane::{
        http::{body::Body, uri::check_path},
        telemetry::recorder::RequestRecorder,
    },
    model::{ServiceKey, config::http_match::RequestHead, target::Target, traffic::edge::Observer},
    runtime::{
        BoxFuture,
        error::{Error, Quoted, Result, ensure, error},
    },
};

/// Calls services over HTTP as one workload. From [`Workload::http_client`].
///
/// Each request follows its service's router, splitter and resolver to a healthy endpoint, on a pooled
/// connection. It goes as HTTP/2 if the service's protocol is `http2` or `grpc`, if its own version says so,
/// or if the protocol is `http` and the other end is meshpact too. Otherwise it goes as HTTP/1.1.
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
#[derive(Clone, Debug)]
pub struct HttpClient(Workload);

/// An [`HttpClient`] for one target, as a tower service. From [`HttpClient::channel`].
///
/// A tonic client takes it in place of its own: `GreeterClient::new(client.channel("greeter"))`.
#[derive(Clone, Debug)]
pub struct Channel {
    client: HttpClient,
    target: Target,
}

impl Workload {
    /// A client that calls as this workload. All its clients share one pool.
    pub fn http_client(&self) -> HttpClient {
        HttpClient(self.clone())
    }
}

impl HttpClient {
    /// `GET`s `path`, which starts with `/`, from `target`.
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

    /// Sends `request` to `target`. The target alone says where it goes: a host in the URI is only
    /// passed on. A call that the intentions deny is answered with a 403.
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

    /// A tower service that sends every request to `target`.
    pub fn channel(&self, target: impl Into<Target>) -> Channel {
        Channel {
            client: self.clone(),
            target: target.into(),
        }
    }

    /// A gateway says whose call it is `passing_on`.
    pub(crate) async fn send(
        &self,
        on_behalf_of: Option<&ServiceKey>,
        target: &Target,
        head: &mut Parts,
        body: Body,
    ) -> Result<Response<Body>> {
        check_path(head)?;
        let workload = &self.0;
        let work = workload.work_guard();
        let upstream = workload.0.outbound.upstreams.get(target)?;
        let (observer, source) = match on_behalf_of {
            Some(caller) => (Observer::Gateway, caller),
            None => (Observer::Source, workload.service()),
        };
        let meter =
            |destination: &ServiceKey| workload.0.meters.meter(observer, source, destination);
        let mut recorder = RequestRecorder::new(meter(&upstream.service), &head.method, &head.uri);
        let span = recorder.span(&head.method, &head.uri);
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
            let outbound = OutboundRequest {
                workload,
                route_target: &route_target,
                default_host: &target.name,
                is_plaintext: false,
            };
            let mut served_by = None;
            let outcome = outbound.send(head, body, work, &mut served_by).await;
            if let Some(served_by) =
                served_by.filter(|served_by| **served_by != route_target.service)
            {
                *recorder.meter_mut() = meter(served_by);
            }
            outcome.map_err(|failure| failure.error)
        };
        let outcome = sending.instrument(span).await;
        match &outcome {
            Ok(response) => recorder.record_response(response),
            Err(error) => recorder.fail(error),
        }
        outcome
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
        let (mut head, body) = request.map(Body::wrap).into_parts();
        Box::pin(async move { client.send(None, &target, &mut head, body).await })
    }
}
