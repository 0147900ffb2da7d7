//! `Expect: 100-continue`, with which a client asks the server for permission to send its body.
//!
//! The mesh's HTTP servers say `100 Continue` as soon as a request's body is read. A proxy therefore
//! leaves the decision to the next hop by not reading the body until that hop has said `100 Continue`.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode, header::EXPECT};
use http_body::{Body as _, Frame, SizeHint};
use tokio::sync::{Notify, oneshot};

use super::body::Body;
use crate::runtime::{
    BoxFuture,
    error::{Error, Result},
};

/// How long a body waits for `100 Continue`. Some servers ignore `Expect` and wait for the body.
pub(super) const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

/// Releases the body that [`hold_body`] holds back.
#[derive(Clone)]
pub(super) struct ContinueSignal(Arc<Notify>);

/// A request body that is not read until `permission` has resolved.
struct HeldBody {
    body: Body,
    permission: Option<BoxFuture<'static, ()>>,
}

/// Returns whether a request with these `headers` waits for `100 Continue`.
pub(crate) fn expects_continue(headers: &HeaderMap) -> bool {
    headers
        .get(EXPECT)
        .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"))
}

/// If `request` expects `100 Continue`, holds its body back until the returned signal is given, or
/// [`CONTINUE_TIMEOUT`] has passed.
pub(super) fn hold_body(request: &mut Request<Body>) -> Option<ContinueSignal> {
    if !waits_to_send_body(request) {
        return None;
    }
    let signal = Arc::new(Notify::new());
    let released = signal.clone();
    run_before_reading(request.body_mut(), async move {
        _ = tokio::time::timeout(CONTINUE_TIMEOUT, released.notified()).await;
    });
    Some(ContinueSignal(signal))
}

/// If `request` expects `100 Continue`, returns a channel that reports the first read of its body.
pub(super) fn watch_first_read(request: &mut Request<Body>) -> Option<oneshot::Receiver<()>> {
    if !waits_to_send_body(request) {
        return None;
    }
    let (sender, first_read) = oneshot::channel();
    run_before_reading(request.body_mut(), async { _ = sender.send(()) });
    Some(first_read)
}

fn waits_to_send_body(request: &Request<Body>) -> bool {
    !request.body().is_end_stream() && expects_continue(request.headers())
}

fn run_before_reading(body: &mut Body, step: impl Future<Output = ()> + Send + 'static) {
    *body = Body::wrap(HeldBody {
        body: std::mem::take(body),
        permission: Some(Box::pin(step)),
    });
}

impl ContinueSignal {
    pub(super) fn release(&self) {
        self.0.notify_one();
    }

    /// Releases the body if the final `status` is a success, because the server may then be reading
    /// the body while it responds. After a refusal, reading the body at once could make the client
    /// see `100 Continue` before it sees the refusal.
    pub(super) fn on_response(self, status: StatusCode) {
        if status.is_success() {
            self.release();
        }
    }
}

impl http_body::Body for HeldBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        if let Some(permission) = &mut self.permission {
            ready!(permission.as_mut().poll(cx));
            self.permission = None;
        }
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
