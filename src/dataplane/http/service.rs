//! The trait for the handlers that a workload can serve.

use std::panic::AssertUnwindSafe;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use tower_service::Service;

use super::body::Body;
use crate::runtime::{
    BoxError,
    error::{Result, error},
};

/// Any cloneable tower service from `Request<Body>` to a response, such as an axum router or a
/// tonic server.
///
/// This trait is only shorthand for those bounds. It is implemented automatically for every
/// suitable `tower_service::Service`.
#[diagnostic::on_unimplemented(
    note = "it must be a `Clone + Send` tower service from `http::Request<meshpact::Body>` to an `http::Response`"
)]
pub trait HttpService: Respond {}

/// The sealed supertrait of [`HttpService`], which waits for a service to be ready and then calls
/// it.
#[expect(unnameable_types, reason = "it seals `HttpService`")]
pub trait Respond: Clone + Send + 'static {
    #[doc(hidden)]
    fn respond(
        self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Body>, BoxError>> + Send;
}

impl<S: Respond> HttpService for S {}

impl<S, B> Respond for S
where
    S: Service<Request<Body>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    async fn respond(mut self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let responding = async move {
            std::future::poll_fn(|cx| self.poll_ready(cx).map_err(Into::into)).await?;
            let response = self.call(request).await.map_err(Into::into)?;
            Ok(response.map(Body::wrap))
        };
        // A panic must become a response. If it broke the connection instead, the client would take
        // that for a stale connection, and would run the handler again.
        let outcome = AssertUnwindSafe(responding).catch_unwind().await;
        outcome.unwrap_or_else(|_| Err(error!(Internal, "the handler panicked").into()))
    }
}
