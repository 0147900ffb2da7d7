//! The HTTP server: every request is decided before the service sees it.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::Notify,
};
use tower_service::Service;

use super::{Body, body::Guard};
use crate::{
    base::{
        BoxError, clock,
        error::{Error, ErrorKind, Result},
        lifecycle::Phase,
    },
    intentions::Refusal,
    workload::{
        Caller, InboundStream, Workload,
        inbound::{Authenticated, Purpose},
        stream::{Closer, TUNNELS_PER_CONNECTION},
    },
};

/// For the head of a request, and so also between requests.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);

/// Any cloneable tower service from `Request<Body>` to a response, such as an axum router. It is
/// implemented for all of them, and only shortens the bounds.
pub trait HttpService: Clone + Send + 'static {
    #[doc(hidden)]
    fn respond(self, request: Request<Body>)
    -> impl Future<Output = Result<Response<Body>, BoxError>> + Send;
}

impl<S, B> HttpService for S
where
    S: Service<Request<Body>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    async fn respond(mut self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        std::future::poll_fn(|cx| self.poll_ready(cx).map_err(Into::into)).await?;
        Ok(self.call(request).await.map_err(Into::into)?.map(Body::wrap))
    }
}

impl Workload {
    /// Runs the server's side of mTLS over `io`, and serves HTTP on it until it closes, as
    /// [`Listener::serve_http`](crate::Listener::serve_http) does for each of its connections.
    pub async fn serve_http(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        service: impl HttpService,
    ) -> Result<()> {
        let connection = self.authenticate(Box::new(io)).await?;
        self.serve_authenticated(connection, service, self.0.lifecycle.reached(Phase::Draining)).await
    }

    /// After `closing`, requests in progress finish and no more are taken.
    pub(in crate::workload) async fn serve_authenticated(
        &self,
        connection: Authenticated,
        service: impl HttpService,
        closing: impl Future<Output = ()>,
    ) -> Result<()> {
        let stream = match self.permit(&connection.caller, Purpose::Requests) {
            Ok(permit) => self.open(connection, permit),
            Err(denial) => return Box::pin(self.refuse(connection, denial)).await,
        };
        let (workload, caller, closer) = (self.clone(), stream.caller.clone(), stream.io.closer());
        serve(stream, closing, move |request| {
            workload.handle(&caller, closer.clone(), service.clone(), request)
        })
        .await
    }

    /// Answers one request with a 403, which tells a client more than a closed connection does.
    async fn refuse(&self, connection: Authenticated, denial: Error) -> Result<()> {
        tracing::info!(service = %self.0.service, error = %denial, "connection denied");
        let permit = self.permit(&connection.caller, Purpose::Refusal)?;
        let (refusal, asked) = (Refusal::from(denial.clone()), Arc::new(Notify::new()));
        let answered = asked.clone();
        let answering = serve(self.open(connection, permit), answered.notified(), move |_| {
            asked.notify_one();
            let mut response = refusal.to_response();
            response.headers_mut().insert(http::header::CONNECTION, http::HeaderValue::from_static("close"));
            std::future::ready(response)
        });
        _ = clock::within(self.limits().handshake_timeout, "refusing", answering).await;
        Err(denial)
    }

    fn handle<S: HttpService>(
        &self,
        caller: &Caller,
        closer: Closer,
        service: S,
        request: Request<Incoming>,
    ) -> impl Future<Output = Response<Body>> + Send + use<S> {
        let mut request = request.map(Body::wrap);
        let permit = self.authorize_request(caller, &mut request);
        let permit = permit.inspect_err(
            |refusal| tracing::info!(service = %self.0.service, error = %refusal, "request refused"),
        );
        request.extensions_mut().insert(caller.clone());
        async move {
            let permit = match permit {
                Ok(permit) => permit,
                Err(refusal) => return refusal.to_response(),
            };
            closer.clone().close_on_revocation(&permit);
            let tunnels = request.method() == Method::CONNECT;
            let response = service.respond(request).await.unwrap_or_else(|error| {
                tracing::warn!(%error, "the service failed to answer");
                let mut response = Response::new(Body::empty());
                *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
                response
            });
            if response.status() == StatusCode::SWITCHING_PROTOCOLS
                || (tunnels && response.status().is_success())
            {
                closer.keep(permit.clone());
            }
            response.map(|body| body.guarded(Guard::Served { _permit: permit }))
        }
    }
}

/// What a connection has been asked, from which to tell when it should take no more requests.
#[derive(Default)]
struct Usage {
    asked: AtomicBool,
    tunnels: AtomicUsize,
    spent: Notify,
}

impl Usage {
    fn note(&self, method: &Method) {
        self.asked.store(true, Relaxed);
        if method == Method::CONNECT && self.tunnels.fetch_add(1, Relaxed) + 1 == TUNNELS_PER_CONNECTION {
            self.spent.notify_one();
        }
    }

    /// Resolves after a whole period without a new request.
    async fn idle(&self) {
        tokio::time::sleep(HEAD_TIMEOUT).await;
        while self.asked.swap(false, Relaxed) {
            tokio::time::sleep(HEAD_TIMEOUT).await;
        }
    }
}

/// Tells HTTP/2 from HTTP/1.1 by the first bytes, since Consul's proxies give ALPN no meaning.
async fn serve<F>(
    stream: InboundStream,
    closing: impl Future<Output = ()>,
    handle: impl Fn(Request<Incoming>) -> F + Send + 'static,
) -> Result<()>
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
    // Pings end the connection of a caller who does not even answer being told to go.
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(HEAD_TIMEOUT)
        .keep_alive_timeout(HEAD_TIMEOUT);
    let usage = Arc::new(Usage::default());
    let noted = usage.clone();
    let service = service_fn(move |request: Request<Incoming>| {
        noted.note(request.method());
        futures_util::FutureExt::map(handle(request), Ok::<_, Infallible>)
    });
    let closing = async {
        tokio::select! {
            () = closing => {}
            () = usage.idle() => {}
            () = usage.spent.notified() => {}
        }
    };
    let mut connection = pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    let served = tokio::select! {
        biased;
        served = &mut connection => served,
        () = closing => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    served.map_err(|error| Error::from_chain(ErrorKind::Unavailable, &*error))
}
