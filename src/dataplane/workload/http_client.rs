//! The HTTP client.

use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use tracing::Instrument;

use super::{Workload, http_request::OutboundRequest};
use crate::{
    dataplane::{
        http::{address::check_path, body::Body},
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
        passing_on: Option<&ServiceKey>,
        target: &Target,
        head: &mut Parts,
        body: Body,
    ) -> Result<Response<Body>> {
        check_path(head)?;
        let (workload, hold) = (&self.0, self.0.hold());
        let upstream = workload.0.outbound.upstreams.get(target)?;
        let (observer, source) = passing_on.map_or((Observer::Source, workload.service()), |it| {
            (Observer::Gateway, it)
        });
        let meter = |destination: &ServiceKey| workload.0.meters.of(observer, source, destination);
        let mut tally = RequestRecorder::new(meter(&upstream.service), &head.method, &head.uri);
        let span = tally.span(&head.method, &head.uri);
        let calling = async {
            let routed = RequestHead {
                method: &head.method,
                uri: &head.uri,
                headers: &head.headers,
            };
            let branch = upstream.branch(Some(routed)).await?;
            if branch.service != upstream.service {
                *tally.meter_mut() = meter(&branch.service);
            }
            let (call, mut taker) = (
                OutboundRequest {
                    workload,
                    branch: &branch,
                    default_host: &target.name,
                    plain: false,
                },
                None,
            );
            let outcome = call.make(head, body, hold, &mut taker).await;
            if let Some(taker) = taker.filter(|taker| **taker != branch.service) {
                *tally.meter_mut() = meter(taker);
            }
            outcome.map_err(|unanswered| unanswered.error)
        };
        let outcome = calling.instrument(span).await;
        match &outcome {
            Ok(response) => tally.answered(response),
            Err(error) => tally.fail(error),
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
        let (Self { client, target }, (mut head, body)) =
            (self.clone(), request.map(Body::wrap).into_parts());
        Box::pin(async move { client.send(None, &target, &mut head, body).await })
    }
}
