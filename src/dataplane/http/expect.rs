//! `Expect: 100-continue`, with which a client asks the server for permission to send its body.
//!
//! hyper's server says `100 Continue` as soon as a request's body is read. A proxy therefore leaves
//! the decision to the next hop by not reading the body until that hop has said `100 Continue`.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode, header::EXPECT};
use http_body::{Body as _, Frame, SizeHint};
use tokio::sync::Notify;

use super::body::Body;
use crate::runtime::{
    BoxFuture,
    error::{Error, Result},
};

/// How long a body waits for `100 Continue`. Some servers ignore `Expect` and wait for the body.
pub(super) const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

/// Releases the body that [`hold_body`] holds back.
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

/// If the HTTP/1.1 `request` expects `100 Continue`, holds its body back until that response
/// arrives, the returned signal is given, or [`CONTINUE_TIMEOUT`] has passed.
pub(super) fn hold_body(request: &mut Request<Body>) -> Option<ContinueSignal> {
    if !expects_continue(request.headers()) || request.body().is_end_stream() {
        return None;
    }
    let signal = Arc::new(Notify::new());
    let on_continue = signal.clone();
    hyper::ext::on_informational(request, move |response| {
        if response.status() == StatusCode::CONTINUE {
            on_continue.notify_one();
        }
    });
    let released = signal.clone();
    let permission = async move {
        _ = tokio::time::timeout(CONTINUE_TIMEOUT, released.notified()).await;
    };
    *request.body_mut() = Body::wrap(HeldBody {
        body: std::mem::take(request.body_mut()),
        permission: Some(Box::pin(permission)),
    });
    Some(ContinueSignal(signal))
}

impl ContinueSignal {
    /// Releases the body if the final `status` is a success, because the server may then be reading
    /// the body while it responds. After a refusal, reading the body at once could make the client
    /// see `100 Continue` before it sees the refusal.
    pub(super) fn on_response(self, status: StatusCode) {
        if status.is_success() {
            self.0.notify_one();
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
