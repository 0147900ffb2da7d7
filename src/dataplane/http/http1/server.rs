//! Serves one HTTP/1.1 connection.

use std::{
    convert::Infallible,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderValue, Method, Request, Response, header::CONNECTION};
use http_body::{Frame, SizeHint};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;

use super::{
    MAX_BUFFER_BYTES,
    framing::FramingGuard,
    server_io::{Exchange, ServerIo},
    trailers::{TrailerSlot, TrailerWriter},
};
use crate::{
    dataplane::http::{
        MAX_HEADER_FIELDS,
        body::Body,
        grpc::serve_call,
        server::{CLOSING_GRACE_PERIOD, RecentUse, Server, finish_response, opens_tunnel},
        transport::Transport,
    },
    runtime::{
        cause::CauseCounts,
        error::{Error, ErrorKind, Result},
    },
};

/// The state that all the requests of a connection share.
struct ConnectionState {
    exchange: Arc<Mutex<Exchange>>,
    trailer_slot: Arc<TrailerSlot>,
    is_tunnel: Arc<AtomicBool>,
    /// Whether the server is closing, in which case each response ends the connection.
    is_closing: AtomicBool,
    recent_use: RecentUse,
    causes: Arc<CauseCounts>,
}

/// A response's body, which tells the connection when hyper has finished with it.
struct ResponseBody {
    body: Body,
    connection: Arc<ConnectionState>,
}

/// Serves `stream` until it ends. Once `closing` resolves, the request in progress finishes, and
/// new requests are accepted for at most [`CLOSING_GRACE_PERIOD`].
pub(crate) async fn serve(
    stream: impl Transport + 'static,
    closing: impl Future<Output = ()>,
    server: Server<'_>,
) -> Result<()> {
    let idle_timeout = server.idle_timeout();
    let Server {
        handle,
        limits,
        causes,
        activity,
        ..
    } = server;
    let state = Arc::new(ConnectionState {
        exchange: Arc::default(),
        trailer_slot: Arc::default(),
        is_tunnel: Arc::default(),
        is_closing: false.into(),
        recent_use: RecentUse::default(),
        causes: causes.clone(),
    });
    // `FramingGuard` prevents request smuggling: it makes hyper reject a request whose length is
    // ambiguous.
    let stream = FramingGuard::new(stream, state.is_tunnel.clone());
    let stream = ServerIo::new(
        stream,
        state.exchange.clone(),
        limits.half_close_timeout,
        causes,
    );
    let stream = TrailerWriter::new(stream, state.trailer_slot.clone());
    let service_state = state.clone();
    let service = service_fn(move |mut request: Request<Incoming>| {
        let state = service_state.clone();
        state.recent_use.record_request();
        let spelling = state.exchange.lock().begin_request(activity.begin());
        if let Some(spelling) = spelling {
            request.extensions_mut().insert(spelling);
        }
        let is_connect = request.method() == Method::CONNECT;
        serve_call(request.map(Body::wrap), &handle)
            .map(move |response| Ok::<_, Infallible>(state.prepare(response, is_connect)))
    });
    let closing = async {
        tokio::select! {
            () = closing => {
                state.is_closing.store(true, Relaxed);
                Box::pin(tokio::time::sleep(CLOSING_GRACE_PERIOD)).await;
            }
            () = state.recent_use.wait_until_idle(idle_timeout) => {}
        }
    };
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .max_headers(MAX_HEADER_FIELDS)
        .max_buf_size(MAX_BUFFER_BYTES)
        .writev(true)
        .header_read_timeout(idle_timeout)
        .serve_connection(TokioIo::new(stream), service);
    let mut connection = pin!(connection.with_upgrades());
    let result = tokio::select! {
        biased;
        () = closing => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
        result = &mut connection => result,
    };
    result.map_err(|error| Error::from_source(ErrorKind::Unavailable, error))
}

impl ConnectionState {
    /// Prepares the service's `response` for hyper to send.
    fn prepare(
        self: Arc<Self>,
        mut response: Response<Body>,
        is_connect: bool,
    ) -> Response<ResponseBody> {
        finish_response(&mut response, &self.causes);
        if opens_tunnel(is_connect, &response) {
            self.is_tunnel.store(true, Relaxed);
        } else if self.is_closing.load(Relaxed) {
            response
                .headers_mut()
                .insert(CONNECTION, HeaderValue::from_static("close"));
        }
        self.trailer_slot.divert(response.body_mut());
        let spelling = response.extensions_mut().remove();
        self.exchange.lock().begin_response(spelling);
        response.map(|body| ResponseBody {
            body,
            connection: self,
        })
    }
}

impl http_body::Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        self.connection.exchange.lock().end_response();
    }
}
