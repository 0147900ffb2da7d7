//! The connection of an HTTP/1.1 server. It follows each exchange of a request and a response, so
//! that it can do three things which hyper does not:
//!
//! - keep the spelling of header names;
//! - serve a client that has shut down its sending half;
//! - name the cause in the response to a request that hyper cannot parse.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::{
    MAX_READ_BYTES,
    framing::FramingGuard,
    half_close::HalfClose,
    rewrite::{self, Rewrite},
};
use crate::{
    dataplane::http::spelling::Spelling,
    policy::error_format::CAUSE_HEADER,
    runtime::{
        activity::Busy,
        cause::{Cause, CauseCounts},
        log,
    },
};

/// The state that the connection shares with the service that handles its requests.
#[derive(Default)]
pub(super) struct Exchange {
    stage: Stage,
    /// The spelling of each request that has been read, but not handled yet.
    request_spellings: VecDeque<Option<Spelling>>,
    /// The spelling of the response whose head is about to be written.
    response_spelling: Option<Spelling>,
    busy: Option<Busy>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    AwaitingRequest,
    AwaitingResponse,
    SendingResponse,
    /// hyper has the whole response, but may not have written all of it.
    Flushing,
}

pub(super) struct ServerIo<T> {
    io: FramingGuard<T>,
    exchange: Arc<Mutex<Exchange>>,
    rewrite: Option<Rewrite>,
    /// Whether everything that hyper has tried to write has been flushed.
    is_flushed: bool,
    half_close: Option<HalfClose>,
    half_close_timeout: Duration,
    causes: Arc<CauseCounts>,
}

impl Exchange {
    /// Notes that the service has been called, and returns the spelling of the request.
    pub(super) fn begin_request(&mut self, busy: Busy) -> Option<Spelling> {
        self.stage = Stage::AwaitingResponse;
        self.busy = Some(busy);
        self.request_spellings.pop_front().flatten()
    }

    pub(super) fn begin_response(&mut self, spelling: Option<Spelling>) {
        self.stage = Stage::SendingResponse;
        self.response_spelling = spelling;
    }

    pub(super) fn end_response(&mut self) {
        if self.stage == Stage::SendingResponse {
            self.stage = Stage::Flushing;
        }
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> ServerIo<T> {
    pub(super) fn new(
        io: FramingGuard<T>,
        exchange: Arc<Mutex<Exchange>>,
        half_close_timeout: Duration,
        causes: Arc<CauseCounts>,
    ) -> Self {
        Self {
            io,
            exchange,
            rewrite: None,
            is_flushed: true,
            half_close: None,
            half_close_timeout,
            causes,
        }
    }

    /// Resolves when hyper should see the client's end of file, which makes it cancel the request in
    /// progress.
    fn poll_end_of_file(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let stage = self.exchange.lock().stage;
        if stage == Stage::AwaitingRequest || self.io.is_in_body() || self.io.is_tunnel() {
            return Poll::Ready(());
        }
        let half_close = self.half_close.get_or_insert_with(|| {
            if stage == Stage::AwaitingResponse && self.is_flushed {
                HalfClose::before_response(self.half_close_timeout)
            } else {
                HalfClose::during_response()
            }
        });
        // A write that is waiting for the client will fail if that client has left.
        if !self.is_flushed {
            return Poll::Pending;
        }
        half_close.poll_gone(&mut self.io, cx)
    }

    /// Returns what to write in place of the start of `offered`, if anything.
    fn rewrite_of(&mut self, offered: &[IoSlice<'_>]) -> io::Result<Option<Rewrite>> {
        let mut exchange = self.exchange.lock();
        if exchange.stage == Stage::AwaitingRequest && !self.io.is_tunnel() {
            return Ok(offered.first().and_then(|head| self.name_parse_error(head)));
        }
        let spelling = exchange.response_spelling.take();
        let probes = self
            .half_close
            .as_mut()
            .map_or(&[][..], HalfClose::on_write);
        if spelling.is_none() && probes.is_empty() {
            return Ok(None);
        }
        Rewrite::copy(offered, spelling.as_ref())
            .skip(probes)
            .map(Some)
    }

    /// Replaces `head`, the empty response that hyper makes up for a request that it cannot parse.
    fn name_parse_error(&self, head: &[u8]) -> Option<Rewrite> {
        let cause = match head.get("HTTP/1.1 ".len().."HTTP/1.1 400".len())? {
            b"400" => Cause::MalformedRequest,
            b"414" => Cause::UriTooLong,
            b"431" => Cause::RequestHeadersTooLarge,
            _ => return None,
        };
        self.causes.record(cause);
        let name = cause.name();
        let status = cause.status();
        let text = cause.summary();
        log::limited!(info, cause = name, "a request cannot be parsed");
        let response = format!(
            "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-type: text/plain\r\n\
             content-length: {}\r\n{CAUSE_HEADER}: {name}\r\n\r\n{text}",
            text.len()
        );
        Some(Rewrite::replace(head.len(), response.into()))
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncRead for ServerIo<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let room = buf.remaining();
        if this.half_close.is_none() {
            ready!(Pin::new(&mut (&mut this.io).take(MAX_READ_BYTES)).poll_read(cx, buf))?;
        }
        if room > 0 && buf.remaining() == room {
            return this.poll_end_of_file(cx).map(Ok);
        }
        let spellings = &mut this.exchange.lock().request_spellings;
        spellings.extend(this.io.drain_spellings());
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncWrite for ServerIo<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        this.is_flushed = false;
        if this.rewrite.is_none() {
            this.rewrite = this.rewrite_of(bufs)?;
        }
        rewrite::poll_write(&mut this.rewrite, &mut this.io, cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper flushes a connection only after it has written everything that it has buffered.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(Pin::new(&mut this.io).poll_flush(cx))?;
        let mut has_progressed = !std::mem::replace(&mut this.is_flushed, true);
        let mut exchange = this.exchange.lock();
        if exchange.stage == Stage::Flushing {
            exchange.stage = Stage::AwaitingRequest;
            exchange.busy = None;
            has_progressed = true;
        }
        // `poll_end_of_file` may be waiting for either of those changes.
        if let Some(half_close) = this.half_close.as_mut().filter(|_| has_progressed) {
            half_close.on_write();
            cx.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
