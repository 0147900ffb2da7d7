//! Serves one HTTP/1.1 or HTTP/2 connection.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::maybe_done};
use http::{HeaderMap, Request, Response, StatusCode};
use tokio::io::AsyncReadExt;

use super::{
    alpn::Alpn, body::Body, http1, http2, not_delivered::NotDelivered, service::HttpService,
    transport::Transport,
};
use crate::{
    policy::error_format::ErrorFormat,
    runtime::{
        BoxFuture,
        activity::Activity,
        budget::Account,
        cause::{Cause, CauseCounts},
        clock,
        error::{Error, ErrorKind, Result},
        limits::Limits,
        log,
        prefixed_io::PrefixedIo,
    },
};

/// The bytes with which every HTTP/2 connection starts.
const HTTP2_PREFACE: &[u8; 24] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// The future of a response. It is boxed because hyper and tokio each move it several times, and
/// moving a large future is expensive.
pub(crate) type ResponseFuture = BoxFuture<'static, Response<Body>>;

/// How long a closing server still accepts new requests on a connection, unless it uses HTTP/2.
///
/// Only HTTP/2 can tell a client which requests were not processed. On an HTTP/1.1 connection, or a
/// connection whose version is not known yet, a request may already be on its way, and the client
/// could not safely send it again.
pub(super) const CLOSING_GRACE_PERIOD: Duration = Duration::from_millis(500);

/// Returns the account that pays for the buffers of a request with the given headers. Without
/// headers, it returns the account of the connection as a whole.
pub(crate) type AccountLookup = Box<dyn FnMut(Option<&HeaderMap>) -> Arc<Account> + Send>;

/// Everything that is needed to serve one connection.
///
/// This type is not generic, so that a program contains one copy of the HTTP servers however many
/// service types it has.
pub(crate) struct Server<'a> {
    pub(crate) handle: Box<dyn Fn(Request<Body>) -> ResponseFuture + Send>,
    pub(crate) account_of: AccountLookup,
    pub(crate) alpn: Alpn,
    pub(crate) limits: &'a Limits,
    /// Counts the responses that the mesh makes up.
    pub(crate) causes: Arc<CauseCounts>,
    /// Shows whether the connection has a request in progress.
    pub(crate) activity: Activity,
}

/// Whether a connection has had a request since the last idle check.
#[derive(Default)]
pub(super) struct RecentUse(AtomicBool);

impl Server<'_> {
    /// Serves HTTP on `stream` until the connection ends. Once `closing` resolves, requests in
    /// progress finish, and new ones are accepted for at most `CLOSING_GRACE_PERIOD`.
    ///
    /// The HTTP version is detected from the first bytes, because Consul's proxies do not use ALPN
    /// to indicate it.
    pub(crate) async fn serve(
        self,
        mut stream: Box<dyn Transport>,
        closing: BoxFuture<'_, ()>,
    ) -> Result<()> {
        let mut closing = pin!(maybe_done(closing));
        let idle_timeout = self.idle_timeout();
        let prefix = Box::pin(async {
            let closed = async {
                closing.as_mut().await;
                tokio::time::sleep(CLOSING_GRACE_PERIOD).await;
            };
            tokio::select! {
                biased;
                prefix = read_until_version_is_known(&mut stream) => prefix.map(Some),
                () = closed => Ok(None),
                () = tokio::time::sleep(idle_timeout) => Ok(None),
            }
        });
        let Some(prefix) = prefix.await? else {
            return Ok(());
        };
        let is_http2 = prefix.starts_with(HTTP2_PREFACE);
        let stream = PrefixedIo {
            prefix,
            io: stream,
            _guard: (),
        };
        if is_http2 {
            Box::pin(http2::server::serve(stream, closing, self)).await
        } else {
            Box::pin(http1::server::serve(stream, closing, self)).await
        }
    }

    pub(super) fn idle_timeout(&self) -> Duration {
        self.limits.idle_timeout.min(clock::EFFECTIVELY_FOREVER)
    }
}

/// Reads until the bytes are the whole HTTP/2 preface, or differ from it, or end.
async fn read_until_version_is_known(stream: &mut Box<dyn Transport>) -> Result<Bytes> {
    let mut prefix = [0; HTTP2_PREFACE.len()];
    let mut length = 0;
    while length < prefix.len() && HTTP2_PREFACE.starts_with(&prefix[..length]) {
        match stream.read(&mut prefix[length..]).await {
            Ok(0) => break,
            Ok(read) => length += read,
            Err(error) => return Err(Error::from_source(ErrorKind::Unavailable, error)),
        }
    }
    Ok(Bytes::copy_from_slice(&prefix[..length]))
}

impl RecentUse {
    pub(super) fn record_request(&self) {
        self.0.store(true, Relaxed);
    }

    /// Resolves once a whole `period` has passed without a new request.
    pub(super) async fn wait_until_idle(&self, period: Duration) {
        tokio::time::sleep(period).await;
        while self.0.swap(false, Relaxed) {
            tokio::time::sleep(period).await;
        }
    }
}

/// Does what both HTTP versions do to a response that is about to be sent.
pub(super) fn finish_response(response: &mut Response<Body>, causes: &CauseCounts) {
    // If the request never reached the application, tell the caller so in a header.
    NotDelivered::sync_header(response);
    if let Some(cause) = response.extensions().get::<Cause>() {
        causes.record(*cause);
    }
}

/// Calls `service`. If it fails or panics, logs that and returns an empty 500, or `INTERNAL` to a
/// gRPC call.
pub(crate) fn respond_or_500<S: HttpService>(
    service: S,
    request: Request<Body>,
) -> impl Future<Output = Response<Body>> + Send + use<S> {
    let error_format = ErrorFormat::for_request(request.headers());
    service.respond(request).map(move |outcome| {
        outcome.unwrap_or_else(|error| {
            log::limited!(warn, %error, "the service returned an error instead of a response");
            error_format.summary_response(Cause::HandlerFailed)
        })
    })
}

/// Returns whether `response` turns its request into a tunnel, by an upgrade or a successful
/// `CONNECT`.
pub(crate) fn opens_tunnel(was_connect: bool, response: &Response<Body>) -> bool {
    response.status() == StatusCode::SWITCHING_PROTOCOLS
        || (was_connect && response.status().is_success())
}
