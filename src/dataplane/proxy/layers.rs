//! The host program's tower layers around a sidecar's or a gateway's forwarding.
//!
//! A layer is applied once, when the proxy is built, so that a layer with state, such as a
//! concurrency limit, covers all connections. They all share one innermost service, which therefore
//! cannot hold a next hop of its own. It finds each request's next hop in a [`Forwarder`], which
//! travels in the request's extensions.

use std::{
    convert::Infallible,
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use tower_layer::Layer;

use super::forwarder::Forwarder;
use crate::{
    dataplane::http::{
        body::Body,
        server::{ResponseFuture, respond_or_500},
        service::HttpService,
    },
    policy::error_format::ErrorFormat,
    runtime::{BoxError, BoxFuture, cause::Cause, log, ready},
};

/// The service that the layers of a [`Sidecar`](crate::Sidecar) or a [`Gateway`](crate::Gateway)
/// wrap. It forwards a request to its next hop, and turns a failure into a response.
///
/// A layer may change the request, or respond without calling this service. It must keep the
/// request's extensions, in which the proxy records the next hop. The [`Target`](crate::Target) among
/// them is for reading only: replacing it does not redirect the request. If a layer fails or panics,
/// the request gets a 500.
#[derive(Clone)]
pub struct ProxyService {
    /// The outermost layer's service, or `None` if there are no layers.
    outermost: Option<Arc<dyn Fn(Request<Body>) -> ResponseFuture + Send + Sync>>,
}

impl ProxyService {
    /// The service without any layers.
    pub(super) const BARE: Self = Self { outermost: None };

    /// Returns this service, wrapped in `layer`.
    pub(super) fn wrap<L>(self, layer: &L) -> Self
    where
        L: Layer<Self, Service: HttpService + Sync>,
    {
        let service = layer.layer(self);
        let call =
            move |request| -> ResponseFuture { Box::pin(respond_or_500(service.clone(), request)) };
        Self {
            outermost: Some(Arc::new(call)),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.outermost.is_none()
    }

    /// Passes `request` through the layers, and then to the [`Forwarder`] in its extensions.
    pub(super) fn run(&self, mut request: Request<Body>) -> ResponseFuture {
        if let Some(outermost) = &self.outermost {
            return outermost(request);
        }
        if let Some(forwarder) = request.extensions_mut().remove::<Forwarder>() {
            return Box::pin(forwarder.forward(request));
        }
        const CAUSE: &str = "a layer of the proxy dropped the request's extensions";
        log::limited!(error, "{CAUSE}");
        let error_format = ErrorFormat::for_request(request.headers());
        ready(error_format.error_response(Cause::Internal, CAUSE))
    }
}

impl<B> tower_service::Service<Request<B>> for ProxyService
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
        Box::pin(self.run(request.map(Body::wrap)).map(Ok))
    }
}

impl fmt::Debug for ProxyService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProxyService").finish_non_exhaustive()
    }
}
