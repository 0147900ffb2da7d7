//! [`Normalize`], for a host program that routes requests and forwards them to an upstream. It
//! makes the program's router see the same path that the upstream will serve.

use std::{
    convert::Infallible,
    task::{Context, Poll},
};

use http::{Request, Response};

use crate::{policy::intentions::normalize::normalize, runtime::BoxFuture};

/// A tower service that [normalizes](crate::normalize) each request before its router sees it, and
/// responds with a 400 to a request that cannot be normalized.
///
/// This is deliberately not a layer. A router applies its layers after it has chosen a route, which
/// is too late.
#[derive(Clone, Debug)]
pub struct Normalize<S> {
    router: S,
}

/// A service that gives each new connection a clone of a [`Normalize`]. Created by
/// [`Normalize::into_make_service`].
#[derive(Clone, Debug)]
pub struct MakeNormalize<S>(Normalize<S>);

impl<S> Normalize<S> {
    /// Wraps `router`.
    pub fn new(router: S) -> Self {
        Self { router }
    }

    /// Returns the service in the form that `axum::serve` takes.
    pub fn into_make_service(self) -> MakeNormalize<S> {
        MakeNormalize(self)
    }
}

impl<S: Clone, Connection> tower_service::Service<Connection> for MakeNormalize<S> {
    type Response = Normalize<S>;
    type Error = Infallible;
    type Future = std::future::Ready<Result<Normalize<S>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Connection) -> Self::Future {
        std::future::ready(Ok(self.0.clone()))
    }
}

impl<S, B, R> tower_service::Service<Request<B>> for Normalize<S>
where
    S: tower_service::Service<Request<B>, Response = Response<R>>,
    R: From<&'static str>,
    S::Future: Send + 'static,
{
    type Response = Response<R>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response<R>, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.router.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        match normalize(&mut request) {
            Ok(()) => Box::pin(self.router.call(request)),
            Err(refusal) => Box::pin(async move { Ok(refusal.to_response()) }),
        }
    }
}
