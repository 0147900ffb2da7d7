//! The intentions as a tower layer, for a host program that runs its own HTTP server.

use std::{
    convert::Infallible,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};

use super::{Workload, caller::Caller};
use crate::{
    dataplane::http::{body::Body, service::HttpService},
    policy::{
        error_format::ErrorFormat,
        intentions::normalize::{Refusal, refuse_structural_rewrite},
    },
    runtime::{
        BoxError, BoxFuture,
        error::{Result, error},
        log, ready,
    },
};

/// A tower layer that checks each request against a workload's intentions, as
/// [`serve_http`](crate::Listener::serve_http) does. Created by [`Workload::authorize_layer`].
///
/// Use it with your own HTTP server, on streams from
/// [`accept_for_requests`](Workload::accept_for_requests). A request that the layer allows has its
/// real [`Caller`] as an extension, is counted in the metrics, and ends if its access is withdrawn.
///
/// The layer learns who opened the connection from [`for_caller`](Self::for_caller), or else from a
/// [`Caller`] in the request's extensions, where tonic's server puts it. It denies a request that
/// has neither.
///
/// The intentions match the path that the layer sees, so do not put it inside a router that strips
/// a prefix. A path with a dot segment or a backslash gets a 400, because a router in front of the
/// layer would have chosen a handler for a different path from the one that is authorized.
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

    /// Returns who opened the connection of `request`. Fails if that is unknown, or if the request's
    /// path cannot be authorized safely after routing.
    fn connection_caller(&self, request: &Request<Body>) -> Result<Caller> {
        let caller = self.caller.as_ref().or(request.extensions().get());
        let caller = caller.ok_or_else(|| {
            error!(
                Denied,
                "the request has no caller; use `AuthorizeLayer::for_caller`"
            )
        })?;
        refuse_structural_rewrite(request.uri().path())?;
        Ok(caller.clone())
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
        let request = request.map(Body::wrap);
        match self.layer.connection_caller(&request) {
            Ok(caller) => {
                let workload = &self.layer.workload;
                let responding = workload.handle_request(&caller, self.inner.clone(), request);
                Box::pin(responding.map(Ok))
            }
            Err(error) => {
                let service = self.layer.workload.service();
                log::limited!(info, %service, %error, "request refused");
                let error_format = ErrorFormat::for_request(request.headers());
                let refusal = Refusal::from(error).with_error_format(error_format);
                ready(Ok(refusal.to_response()))
            }
        }
    }
}
