//! Sends a body on an HTTP/2 stream, as fast as the stream's window allows.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use h2::{Reason, SendStream};
use http_body::Body as _;
use tokio::sync::oneshot;

use super::{SEND_BUFFER_BYTES, broken_stream, flush::Receipt, is_backed_up, over_budget};
use crate::{
    dataplane::http::{body::Body, http1::MAX_BUFFER_BYTES},
    runtime::{
        budget::Account,
        error::{Error, Result, error},
        quota::Hold,
    },
};

/// What h2 needs to store one frame, apart from its data.
const FRAME_OVERHEAD_BYTES: usize = 320;

/// Data that has been handed to h2. It counts against its caller's budget until h2 has written it.
pub(super) struct Chunk {
    data: Bytes,
    _hold: Hold,
    /// Wakes the sender when it is dropped.
    written: Option<oneshot::Sender<()>>,
    _receipt: Option<Receipt>,
}

/// A future that sends a body, and resets the stream if that fails.
pub(super) struct SendBody {
    stream: SendStream<Chunk>,
    body: Body,
    /// The part of the body's latest frame for which the window has had no room yet.
    unsent: Bytes,
    /// Counts the memory that the body occupies while it waits for the window.
    waiting: Option<Hold>,
    /// While its caller is backed up, a stream gives h2 only one chunk at a time. Every stream would
    /// otherwise fill its send buffer when the connection is slower than the bodies.
    last_chunk_written: Option<oneshot::Receiver<()>>,
    account: Arc<Account>,
}

impl Chunk {
    pub(super) fn new(data: Bytes, account: &Account, receipt: Option<Receipt>) -> Self {
        Self {
            _hold: account
                .buffered_bytes
                .hold(data.len() + FRAME_OVERHEAD_BYTES),
            data,
            written: None,
            _receipt: receipt,
        }
    }
}

/// Waits until `stream` can take some of `wanted` bytes, and returns how many it can.
pub(super) fn poll_room(
    stream: &mut SendStream<Chunk>,
    wanted: usize,
    cx: &mut Context<'_>,
) -> Poll<Result<usize>> {
    stream.reserve_capacity(wanted.min(SEND_BUFFER_BYTES));
    loop {
        let room = stream.capacity();
        if room > 0 {
            return Poll::Ready(Ok(room.min(wanted)));
        }
        let outcome = ready!(stream.poll_capacity(cx));
        let outcome = outcome.ok_or_else(|| error!(Unavailable, "the stream has ended"))?;
        outcome.map_err(broken_stream)?;
    }
}

impl SendBody {
    pub(super) fn new(stream: SendStream<Chunk>, body: Body, account: Arc<Account>) -> Self {
        Self {
            stream,
            body,
            unsent: Bytes::new(),
            waiting: None,
            last_chunk_written: None,
            account,
        }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        loop {
            if self.stream.poll_reset(cx).is_ready() {
                return Poll::Ready(Ok(()));
            }
            if let Some(written) = &mut self.last_chunk_written {
                _ = ready!(Pin::new(written).poll(cx));
                self.last_chunk_written = None;
            }
            if self.unsent.is_empty() {
                self.waiting = None;
                let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(cx)) else {
                    return Poll::Ready(self.send_data(Bytes::new(), true));
                };
                match frame?.into_data() {
                    Ok(data) => self.unsent = data,
                    Err(frame) => {
                        let trailers = frame.into_trailers().unwrap_or_default();
                        return Poll::Ready(
                            self.stream.send_trailers(trailers).map_err(broken_stream),
                        );
                    }
                }
            }
            // Empty frames are skipped, because h2 closes a connection that receives many of them.
            if !self.unsent.is_empty() {
                let room = ready!(self.poll_room(cx))?;
                let data = self.unsent.split_to(room);
                let is_last = self.unsent.is_empty() && self.body.is_end_stream();
                self.send_data(data, is_last)?;
                if is_last {
                    return Poll::Ready(Ok(()));
                }
            }
        }
    }

    /// Waits until the stream can take some of the unsent data, and returns how many bytes it can.
    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<usize>> {
        let share = &self.account.buffered_bytes;
        if self.waiting.is_none() && share.is_exceeded() {
            return Poll::Ready(Err(over_budget()));
        }
        let room = poll_room(&mut self.stream, self.unsent.len(), cx);
        if room.is_pending() {
            // A proxied body has read one more frame ahead. Anything beyond the size of a proxy's
            // frames belongs to the host program, and is not counted.
            let estimate = 2 * self.unsent.len().min(MAX_BUFFER_BYTES);
            self.waiting.get_or_insert_with(|| share.hold(estimate));
        }
        room
    }

    fn send_data(&mut self, data: Bytes, is_last: bool) -> Result<()> {
        let mut chunk = Chunk::new(data, &self.account, None);
        if is_backed_up(&self.account) {
            let (written, last_chunk_written) = oneshot::channel();
            chunk.written = Some(written);
            self.last_chunk_written = Some(last_chunk_written);
        }
        self.stream.send_data(chunk, is_last).map_err(broken_stream)
    }
}

impl Future for SendBody {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if let Err(error) = ready!(self.poll_send(cx)) {
            tracing::debug!(%error, "a body could not be sent");
            self.stream.send_reset(reset_reason(&error));
        }
        Poll::Ready(())
    }
}

/// Returns the code for the reset of a stream whose body has failed. If the body came from another
/// stream, that stream's code is passed on, unless it would say that nothing has gone wrong, or that
/// the request is safe to send again.
fn reset_reason(error: &Error) -> Reason {
    let reason = error.find_source().and_then(h2::Error::reason);
    reason
        .filter(|reason| ![Reason::NO_ERROR, Reason::REFUSED_STREAM].contains(reason))
        .unwrap_or(Reason::INTERNAL_ERROR)
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.data.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.data
    }

    fn advance(&mut self, count: usize) {
        self.data.advance(count);
    }
}
