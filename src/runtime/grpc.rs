//! An adapter that lets tonic's generated clients use an HTTP/2 connection that we have dialed
//! ourselves.
//!
//! The crate's gRPC clients all need control over dialing and TLS, so none uses tonic's transport.

use std::{
    error::Error,
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use http::{HeaderMap, Request, Response};
use hyper::{body::Incoming, client::conn::http2::SendRequest};
use tonic::{Status, body::Body};

use super::{BoxError, BoxFuture};

/// One HTTP/2 connection, as a tower service for a tonic client. `B` is the type of the response
/// bodies.
pub(crate) struct GrpcChannel<B = Incoming> {
    sender: SendRequest<Body>,
    /// The headers that are added to every request.
    headers: HeaderMap,
    wrap_body: fn(Incoming, &HeaderMap) -> B,
}

impl<B> GrpcChannel<B> {
    /// Creates a channel that adds `headers` to each request, and passes each response's body and
    /// headers to `wrap_body`.
    pub(crate) fn new(
        sender: SendRequest<Body>,
        headers: HeaderMap,
        wrap_body: fn(Incoming, &HeaderMap) -> B,
    ) -> Self {
        Self {
            sender,
            headers,
            wrap_body,
        }
    }
}

impl<B: 'static> tower_service::Service<Request<Body>> for GrpcChannel<B> {
    type Response = Response<B>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<B>, BoxError>>;

    /// An HTTP/2 sender is always ready. If its connection has closed, `call` reports that.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        request.headers_mut().extend(self.headers.clone());
        let response = self.sender.try_send_request(request);
        let wrap_body = self.wrap_body;
        Box::pin(async move {
            match response.await {
                Ok(response) => {
                    let (head, body) = response.into_parts();
                    let body = wrap_body(body, &head.headers);
                    Ok(Response::from_parts(head, body))
                }
                // hyper gives the request back if it never reached the connection.
                Err(error) if error.message().is_some() => Err(NotSent.into_status().into()),
                Err(error) => Err(error.into_error().into()),
            }
        })
    }
}

/// The error for a request that never left this process, and is therefore safe to retry. The error
/// is attached to the request's `Status` as the error source.
#[derive(Debug)]
pub(crate) struct NotSent;

impl NotSent {
    fn into_status(self) -> Status {
        let mut status = Status::unavailable(self.to_string());
        status.set_source(Arc::new(self));
        status
    }
}

impl fmt::Display for NotSent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the connection has closed")
    }
}

impl Error for NotSent {}
