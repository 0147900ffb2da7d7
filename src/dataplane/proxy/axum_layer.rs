//! Adapts axum's middleware, which accepts only axum's own body type, to the mesh's proxies.

use std::task::{Context, Poll};

use http::Request;
use tower_layer::Layer;
use tower_service::Service;

use crate::dataplane::http::body::Body;

/// Lets a layer that needs axum's body type, such as `axum::middleware::from_fn`, be a layer of a
/// [`Sidecar`](crate::Sidecar) or a [`Gateway`](crate::Gateway):
/// `inbound_layer(AxumLayer::new(from_fn(check_quota)))`.
#[derive(Clone, Debug)]
pub struct AxumLayer<L>(L);

/// The service that an [`AxumLayer`] creates.
#[derive(Clone, Debug)]
pub struct AxumService<S>(S);

impl<L> AxumLayer<L> {
    /// Wraps `layer`.
    pub fn new(layer: L) -> Self {
        Self(layer)
    }
}

impl<L: Layer<S>, S> Layer<S> for AxumLayer<L> {
    type Service = AxumService<L::Service>;

    fn layer(&self, inner: S) -> Self::Service {
        AxumService(self.0.layer(inner))
    }
}

impl<S: Service<axum::extract::Request>> Service<Request<Body>> for AxumService<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Body>) -> S::Future {
        self.0.call(request.map(axum::body::Body::new))
    }
}
