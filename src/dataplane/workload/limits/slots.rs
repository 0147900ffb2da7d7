//! The guards that count a connection or request against a limit until they are dropped.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use parking_lot::Mutex;

use super::limiter::{Admission, Limiter};
use crate::{
    dataplane::http::body::Body,
    runtime::error::{Error, Result},
};

/// Counts one connection against `MaxInboundConnections`.
pub(crate) struct ConnectionSlot(pub(super) Arc<AtomicU32>);

/// Counts one request against the concurrency limits that applied when it was admitted.
pub(crate) struct RequestSlot {
    pub(super) limiter: Arc<Mutex<Limiter>>,
    pub(super) admission: Admission,
}

/// A response body that holds its request's slot.
struct SlotBody {
    body: Body,
    slot: Option<RequestSlot>,
}

impl RequestSlot {
    /// Returns `body`, changed so that it holds this slot until it ends, fails or is dropped.
    pub(crate) fn hold_during(self, body: Body) -> Body {
        if body.is_end_stream() {
            return body;
        }
        Body::wrap(SlotBody {
            body,
            slot: Some(self),
        })
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Drop for RequestSlot {
    fn drop(&mut self) {
        let admission = std::mem::take(&mut self.admission);
        self.limiter.lock().release(admission);
    }
}

impl http_body::Body for SlotBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        // Free the slot before the last frame is sent. A caller that has read the whole response
        // could otherwise find its own finished request in the way of its next one.
        let is_data = matches!(&frame, Some(Ok(frame)) if frame.is_data());
        if !is_data || self.body.is_end_stream() {
            self.slot = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
