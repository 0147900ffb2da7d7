//! The intentions as a tower layer, for a host program that runs its own HTTP server.

use std::{
    convert::Infallible,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response, Uri};

use super::{Workload, caller::Caller};
use crate::{
    dataplane::http::{
        body::Body,
        grpc::serve_call,
        service::{HttpService, Respond},
    },
    policy::{error_format::ErrorFormat, intentions::normalize::Refusal},
    runtime::{
        BoxError, BoxFuture,
        cause::Cause,
        error::{Result, error},
        log, ready,
    },
};

/// A tower layer that checks each request against a workload's intentions, as
/// [`serve_http`](crate::Listener::serve_http) does. Created by [`Workload::authorize_layer`].
///
/// Use it with your own HTTP server, on streams from
/// [`accept_for_requests`](Workload::accept_for_requests). A request that the layer allows is
/// counted in the metrics, and ends if its access is withdrawn. Its [`Caller`] extension names the
/// service that sent it, even if a gateway forwarded the request.
///
/// The layer learns who opened the connection from [`for_caller`](Self::for_caller), or else from a
/// [`Caller`] in the request's extensions, where tonic's server puts it. It denies a request that
/// has neither.
///
/// The intentions match the path that the layer sees, so do not put it inside a router that strips
/// a prefix. A path that is not normalized gets a 400, because a router in front of the layer would
/// have chosen a handler for a different path from the one that is authorized. Put
/// [`Normalize`](crate::Normalize) around the router to accept such paths.
///
/// If you terminate TLS yourself instead of using `accept_for_requests`, an upgrade such as a
/// WebSocket gets a 501, because the layer could not close that connection when its access is
/// withdrawn.
///
/// ```no_run
/// # async fn run(api: meshpact::Workload, socket: tokio::net::TcpStream, router: axum::Router)
/// # -> Result<(), Box<dyn std::error::Error>> {
/// use hyper_util::{rt::TokioIo, service::TowerToHyperService};
///
/// let stream = api.accept_for_requests(socket).await?;
/// let service = router.layer(api.authorize_layer().for_caller(stream.caller()));
/// hyper::server::conn::http1::Builder::new()
///     .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service))
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct AuthorizeLayer {
    workload: Workload,
    caller: Option<Caller>,
}

/// The service that an [`AuthorizeLayer`] creates.
#[derive(Clone, Debug)]
pub struct Authorize<S> {
    layer: AuthorizeLayer,
    inner: S,
}

impl Workload {
    /// Returns a tower layer that checks each request against this workload's intentions.
    pub fn authorize_layer(&self) -> AuthorizeLayer {
        AuthorizeLayer {
            workload: self.clone(),
            caller: None,
        }
    }
}

impl AuthorizeLayer {
    /// Binds the layer to the connection that `caller` has opened.
    #[must_use]
    pub fn for_caller(self, caller: &Caller) -> Self {
        Self {
            caller: Some(caller.clone()),
            ..self
        }
    }
}

/// Calls a service only if the check of the intentions has left the request's path as it was.
#[derive(Clone)]
struct UnlessRewritten<S> {
    inner: S,
    routed_uri: Uri,
}

impl<S: HttpService> Respond for UnlessRewritten<S> {
    async fn respond(self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        if request.uri().path() == self.routed_uri.path() {
            return self.inner.respond(request).await;
        }
        let text = "the path is not normalised";
        Ok(ErrorFormat::for_request(request.headers())
            .error_response(Cause::MalformedRequest, text))
    }
}

impl<S> tower_layer::Layer<S> for AuthorizeLayer {
    type Service = Authorize<S>;

    fn layer(&self, inner: S) -> Authorize<S> {
        Authorize {
            layer: self.clone(),
            inner,
        }
    }
}

impl<S, B> tower_service::Service<Request<B>> for Authorize<S>
where
    S: HttpService,
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    /// Is always ready. The inner service is polled only for a request that has been allowed.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let AuthorizeLayer { workload, caller } = &self.layer;
        let Some(caller) = caller.as_ref().or(request.extensions().get()).cloned() else {
            let error = error!(
                Denied,
                "the request has no caller; use `AuthorizeLayer::for_caller`"
            );
            log::limited!(info, service = %workload.service(), %error, "request refused");
            let error_format = ErrorFormat::for_request(request.headers());
            let refusal = Refusal::from(error).with_error_format(error_format);
            return ready(Ok(refusal.to_response()));
        };
        let service = UnlessRewritten {
            inner: self.inner.clone(),
            routed_uri: request.uri().clone(),
        };
        let handle = |request| workload.handle_request(&caller, service, request);
        Box::pin(serve_call(request.map(Body::wrap), handle).map(Ok))
    }
}
