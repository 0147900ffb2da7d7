//! Writes the trailers of HTTP/1.1 messages.
//!
//! hyper drops a trailer unless the message's `Trailer` header announces it, and drops all of a
//! response's trailers unless the request had `TE: trailers`. HTTP requires neither, and a proxy
//! cannot know the trailers when it sends the head. So the trailers bypass hyper, in three steps:
//!
//! 1. The body puts its trailers into the connection's [`TrailerSlot`], and waits.
//! 2. hyper flushes the connection, which shows that all the body's data has been written.
//! 3. The body ends. hyper's next write is therefore the last chunk, which [`TrailerWriter`]
//!    replaces by a last chunk with the trailers.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, Bytes};
use http::{HeaderMap, HeaderName, header};
use http_body::{Body as _, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{
    dataplane::http::body::Body,
    runtime::error::{Error, Result},
};

/// The end of a chunked body that has no trailers.
const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

/// The fields that are never sent as trailers, because a receiver that merges trailers into the
/// headers would frame, route, authenticate or interpret the message differently. [`Body`] has
/// already removed the hop-by-hop fields.
static FORBIDDEN: [HeaderName; 10] = [
    header::AUTHORIZATION,
    header::CACHE_CONTROL,
    header::CONTENT_ENCODING,
    header::CONTENT_LENGTH,
    header::CONTENT_RANGE,
    header::CONTENT_TYPE,
    header::HOST,
    header::MAX_FORWARDS,
    header::SET_COOKIE,
    header::TRAILER,
];

/// Passes trailers from the body that a connection is sending to that connection's
/// [`TrailerWriter`]. The connection's task runs both.
#[derive(Default)]
pub(super) struct TrailerSlot {
    /// Whether `pending` has a value, so that other writes need not take the lock.
    is_filled: AtomicBool,
    pending: Mutex<Option<PendingTrailers>>,
}

struct PendingTrailers {
    /// The unwritten part of the last chunk with its trailers.
    encoded: Bytes,
    /// The waker of the body, for as long as the body waits for the flush.
    waiting_body: Option<Waker>,
}

/// A body that puts its trailers into a [`TrailerSlot`] instead of returning them.
struct DivertingBody {
    body: Body,
    slot: Arc<TrailerSlot>,
    has_diverted: bool,
}

/// A connection that adds the trailers in its [`TrailerSlot`] to the end of a chunked body.
pub(super) struct TrailerWriter<T> {
    io: T,
    slot: Arc<TrailerSlot>,
}

impl TrailerSlot {
    /// Makes `body`, which is about to be sent over HTTP/1.1, put its trailers into this slot. A
    /// body of known length is not chunked, and is left as it is.
    pub(super) fn divert(self: &Arc<Self>, body: &mut Body) {
        if body.size_hint().exact().is_none() {
            *body = Body::wrap(DivertingBody {
                body: std::mem::take(body),
                slot: self.clone(),
                has_diverted: false,
            });
        }
    }

    fn set(&self, trailers: Option<PendingTrailers>) {
        self.is_filled.store(trailers.is_some(), Relaxed);
        *self.pending.lock() = trailers;
    }

    /// Resolves once the connection has been flushed since the slot was filled.
    fn poll_flushed(&self, cx: &Context<'_>) -> Poll<()> {
        match &mut *self.pending.lock() {
            Some(PendingTrailers {
                waiting_body: Some(waker),
                ..
            }) => {
                waker.clone_from(cx.waker());
                Poll::Pending
            }
            _ => Poll::Ready(()),
        }
    }

    /// Returns whether the next write is the end of a body that has trailers.
    fn is_due(&self) -> bool {
        let is_flushed = |trailers: &PendingTrailers| trailers.waiting_body.is_none();
        self.is_filled.load(Relaxed) && self.pending.lock().as_ref().is_some_and(is_flushed)
    }
}

/// Returns the last chunk of a body, with `trailers`.
fn encode(trailers: &HeaderMap) -> Bytes {
    let mut encoded = b"0\r\n".to_vec();
    for (name, value) in trailers {
        if !FORBIDDEN.contains(name) {
            for part in [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"] {
                encoded.extend_from_slice(part);
            }
        }
    }
    encoded.extend_from_slice(b"\r\n");
    encoded.into()
}

impl http_body::Body for DivertingBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        if self.has_diverted {
            return self.slot.poll_flushed(cx).map(|()| None);
        }
        let next = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let frame = next.as_ref().and_then(|frame| frame.as_ref().ok());
        let Some(trailers) = frame.and_then(Frame::trailers_ref) else {
            return Poll::Ready(next);
        };
        self.slot.set(Some(PendingTrailers {
            encoded: encode(trailers),
            waiting_body: Some(cx.waker().clone()),
        }));
        self.has_diverted = true;
        // hyper does not always flush after it has polled a body, so make it run once more.
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn is_end_stream(&self) -> bool {
        !self.has_diverted && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<T: AsyncWrite + Unpin> TrailerWriter<T> {
    pub(super) fn new(io: T, slot: Arc<TrailerSlot>) -> Self {
        Self { io, slot }
    }

    /// Writes the last chunk with its trailers, and empties the slot.
    fn poll_write_trailers(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(PendingTrailers { encoded, .. }) = &mut *self.slot.pending.lock() {
            while !encoded.is_empty() {
                match ready!(Pin::new(&mut self.io).poll_write(cx, encoded))? {
                    0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    written => encoded.advance(written),
                }
            }
        }
        self.slot.set(None);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for TrailerWriter<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for TrailerWriter<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.slot.is_due() {
            if buf.starts_with(LAST_CHUNK) {
                return self.poll_write_trailers(cx).map_ok(|()| LAST_CHUNK.len());
            }
            // The message was not chunked, so it cannot have trailers.
            self.slot.set(None);
        }
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.slot.is_due()
            && let Some(first) = bufs.iter().find(|buf| !buf.is_empty())
        {
            return self.poll_write(cx, first);
        }
        Pin::new(&mut self.io).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    /// hyper flushes a connection only when its own write buffer is empty.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.slot.is_filled.load(Relaxed)
            && let Some(trailers) = &mut *self.slot.pending.lock()
            && let Some(body) = trailers.waiting_body.take()
        {
            body.wake();
        }
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
