//! [`ByteStream`]: a TCP call that is carried by the stream of a `CONNECT` request.
//!
//! | In TCP | On the stream |
//! |---|---|
//! | The connection is accepted | A 200 response |
//! | The connection is refused | A reset with `REFUSED_STREAM` |
//! | One side shuts down its writing half | `END_STREAM` |
//! | One side aborts | A reset with `CONNECT_ERROR` |

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, BufMut, Bytes};
use h2::{Reason, SendStream};
use http_body::Body as _;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf},
    time::timeout,
};

use super::{
    client::StreamSlot,
    flush::{Unflushed, WriteBuffer},
    is_backed_up, over_budget,
    send_body::{Chunk, poll_room},
};
use crate::{
    dataplane::http::{body::Body, guards::WorkGuard},
    runtime::{
        budget::Account,
        error::{Error, Result},
    },
};

/// The most data of one stream that waits to be written while its caller is backed up.
const BACKED_UP_CHUNK_BYTES: usize = 8 << 10;
/// How long a dropped stream may take to send what has been written to it.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a dropped stream then waits for the other side to end its half too, and how long an abort
/// waits for the data before it.
const LINGER_TIMEOUT: Duration = Duration::from_secs(1);

/// One call's bytes. Simply dropping the stream cancels it, and may discard what has been written.
pub(crate) struct ByteStream {
    sender: SendStream<Chunk>,
    is_shut_down: bool,
    unflushed: Arc<Unflushed>,
    /// The other side's data, or the reason why it has reset the stream at once.
    received: Result<Body>,
    /// The rest of the frame that is being read.
    unread: Bytes,
    account: Arc<Account>,
    /// On the client's side, these count the stream against its connection and against its pool.
    pub(super) slot: Option<StreamSlot>,
    pub(crate) pool_guard: Option<Arc<dyn Send + Sync>>,
}

impl ByteStream {
    pub(super) fn new(
        sender: SendStream<Chunk>,
        received: Result<Body>,
        write_buffer: Weak<WriteBuffer>,
        account: Arc<Account>,
    ) -> Self {
        Self {
            sender,
            is_shut_down: false,
            unflushed: Unflushed::new(write_buffer),
            received,
            unread: Bytes::new(),
            account,
            slot: None,
            pool_guard: None,
        }
    }

    /// Ends the stream cleanly. As with a closed socket, what has been written is still delivered, and
    /// further data from the other side is answered with a reset.
    ///
    /// `work` is held until then. It keeps the connection open, because closing that while the other
    /// side is still sending window updates would discard what the kernel has not sent yet.
    pub(crate) fn close(mut self: Box<Self>, work: Option<WorkGuard>) {
        let is_open = self.shut_down().is_ok();
        let has_received_all = self.received.as_ref().is_ok_and(Body::is_end_stream);
        if !is_open || (has_received_all && self.unflushed.is_empty()) {
            return;
        }
        if let Some(runtime) = self.unflushed.runtime() {
            runtime.spawn(async move {
                _ = timeout(FLUSH_TIMEOUT, self.flush()).await;
                _ = timeout(LINGER_TIMEOUT, self.read(&mut [0])).await;
                drop((self, work));
            });
        }
    }

    /// Ends the stream so that the other side's reads fail with `ConnectionAborted`.
    pub(crate) fn abort(&mut self) {
        self.sender.send_reset(Reason::CONNECT_ERROR);
    }

    /// Works as [`abort`](Self::abort) does, but first sends what has been written.
    pub(crate) fn abort_after_flush(mut self: Box<Self>) {
        match self.unflushed.runtime() {
            Some(runtime) if !self.unflushed.is_empty() => {
                runtime.spawn(async move {
                    _ = timeout(LINGER_TIMEOUT, self.flush()).await;
                    self.abort();
                });
            }
            _ => self.abort(),
        }
    }

    fn shut_down(&mut self) -> io::Result<()> {
        if !self.is_shut_down {
            self.send(Bytes::new(), true)?;
            self.is_shut_down = true;
        }
        Ok(())
    }

    fn send(&mut self, data: Bytes, is_last: bool) -> io::Result<()> {
        let chunk = Chunk::new(data, &self.account, Some(self.unflushed.add_chunk()));
        self.sender
            .send_data(chunk, is_last)
            .map_err(|_| broken_pipe())
    }
}

/// Returns the error of a write to a stream that has ended. Only a read tells how it has ended.
fn broken_pipe() -> io::Error {
    io::ErrorKind::BrokenPipe.into()
}

fn read_error(error: &Error) -> io::Error {
    match error.find_source().map(h2::Error::reason) {
        Some(Some(Reason::CONNECT_ERROR)) => io::ErrorKind::ConnectionAborted.into(),
        Some(_) => io::ErrorKind::ConnectionReset.into(),
        None => error.clone().into(),
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self {
            received, unread, ..
        } = self.get_mut();
        let body = received.as_mut().map_err(|error| read_error(error))?;
        while unread.is_empty() {
            let Some(frame) = ready!(Pin::new(&mut *body).poll_frame(cx)) else {
                return Poll::Ready(Ok(()));
            };
            let frame = frame.map_err(|error| read_error(&error))?;
            *unread = frame.into_data().unwrap_or_default();
        }
        // Splitting off the last bytes lets go of the buffer into which h2 has read the frame.
        buf.put_slice(&unread.split_to(unread.len().min(buf.remaining())));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut wanted: usize = bufs.iter().map(|buf| buf.len()).sum();
        // h2 closes a connection that receives many empty frames.
        if wanted == 0 {
            return Poll::Ready(Ok(0));
        }
        if is_backed_up(&self.account) {
            ready!(self.unflushed.poll_empty(cx));
            wanted = wanted.min(BACKED_UP_CHUNK_BYTES);
        }
        let room = ready!(poll_room(&mut self.sender, wanted, cx)).map_err(|_| broken_pipe())?;
        if self.account.buffered_bytes.is_exceeded() {
            self.abort();
            return Poll::Ready(Err(over_budget().into()));
        }
        let mut data = Vec::with_capacity(room);
        for buf in bufs {
            data.put(Buf::take(&**buf, room - data.len()));
        }
        Poll::Ready(self.send(data.into(), false).map(|()| room))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.unflushed.poll_empty(cx).map(Ok)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shut_down()?;
        self.poll_flush(cx)
    }
}
