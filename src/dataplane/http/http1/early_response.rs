//! Keeps a response from being lost when a server sends it before it has read the whole request,
//! and then closes the connection. A 413 to an upload is the usual example.
//!
//! [`ReadAfterWriteError`] does this for the client's side of an HTTP/1.1 connection, and
//! [`LingeringClose`] for the server's side.

use std::{
    io::{self, ErrorKind, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, Sleep},
};

/// How long a closing server waits for more of a request body that it will discard.
const LINGER_IDLE_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a closing server discards a request body in total.
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);

/// A client's connection that discards what is written after the server has closed it, until
/// everything that the server sent has been read. hyper gives up on a connection at its first write
/// error, even if the response is waiting to be read.
pub(super) struct ReadAfterWriteError<T> {
    io: T,
    /// The kind of the write error that is being held back.
    write_error: Option<ErrorKind>,
    has_read_to_end: bool,
}

/// Discards the rest of a request on a connection whose write side has been shut down. Closing a
/// socket that has unread data resets the connection, which can destroy the response.
pub(super) struct LingeringClose {
    /// How many more bytes may be discarded.
    allowance: usize,
    deadline: Instant,
    timer: Pin<Box<Sleep>>,
}

impl<T: Unpin> ReadAfterWriteError<T> {
    pub(super) fn new(io: T) -> Self {
        Self {
            io,
            write_error: None,
            has_read_to_end: false,
        }
    }

    /// Runs `write`, unless the server has closed the connection. In that case returns the value of
    /// `discard`, as if the write had succeeded.
    fn write_or_discard<R>(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut T>, &mut Context<'_>) -> Poll<io::Result<R>>,
        discard: impl FnOnce() -> R,
    ) -> Poll<io::Result<R>> {
        let kind = match self.write_error {
            Some(kind) => kind,
            None => match ready!(write(Pin::new(&mut self.io), cx)) {
                Err(error) if is_closed_by_peer(&error) => *self.write_error.insert(error.kind()),
                result => return Poll::Ready(result),
            },
        };
        if self.has_read_to_end {
            return Poll::Ready(Err(kind.into()));
        }
        // Yield now and then, or hyper would never get to read while the body is always ready.
        ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
        Poll::Ready(Ok(discard()))
    }
}

fn is_closed_by_peer(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
    )
}

impl<T: AsyncRead + Unpin> AsyncRead for ReadAfterWriteError<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buf.remaining();
        let result = ready!(Pin::new(&mut self.io).poll_read(cx, buf));
        if room > 0 && buf.remaining() == room {
            self.has_read_to_end = true;
            // A socket reports a reset only once. If a write has taken that report, the read sees a
            // clean end, which would make a truncated response of unknown length look complete.
            if self.write_error == Some(ErrorKind::ConnectionReset) {
                return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
            }
        }
        Poll::Ready(result)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ReadAfterWriteError<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.write_or_discard(cx, |io, cx| io.poll_write(cx, buf), || buf.len())
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.write_or_discard(
            cx,
            |io, cx| io.poll_write_vectored(cx, bufs),
            || bufs.iter().map(|buf| buf.len()).sum(),
        )
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write_or_discard(cx, |io, cx| io.poll_flush(cx), || ())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

impl LingeringClose {
    /// Starts discarding at most `allowance` bytes.
    pub(super) fn start(allowance: usize) -> Self {
        Self {
            allowance,
            deadline: Instant::now() + LINGER_TIMEOUT,
            timer: Box::pin(tokio::time::sleep(LINGER_IDLE_TIMEOUT)),
        }
    }

    /// Reads from `io` until the client closes the connection, or a limit is reached.
    pub(super) fn poll_discard(
        &mut self,
        io: &mut (impl AsyncRead + Unpin),
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let mut scratch = [0; 16 << 10];
        loop {
            let mut buf = ReadBuf::new(&mut scratch);
            let Poll::Ready(result) = Pin::new(&mut *io).poll_read(cx, &mut buf) else {
                return self.timer.as_mut().poll(cx);
            };
            let now = Instant::now();
            self.allowance = self.allowance.saturating_sub(buf.filled().len());
            let is_used_up = self.allowance == 0 || now >= self.deadline;
            if result.is_err() || buf.filled().is_empty() || is_used_up {
                return Poll::Ready(());
            }
            let expiry = self.deadline.min(now + LINGER_IDLE_TIMEOUT);
            self.timer.as_mut().reset(expiry);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn discarded_writes_yield_to_the_reader() {
        let (client, _) = tokio::io::duplex(1);
        let mut connection = ReadAfterWriteError::new(client);
        let mut writes = (0..10_000).map(|_| connection.write(b"data").now_or_never());
        assert_eq!(writes.next().unwrap().unwrap().unwrap(), 4);
        assert!(writes.any(|write| write.is_none()));
    }
}
