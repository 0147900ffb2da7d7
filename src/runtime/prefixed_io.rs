//! A stream that replays bytes that were already read from it, for example to inspect a protocol's
//! first message.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Reads the buffered prefix first, and then continues with `io`. Writes go straight to `io`.
pub(crate) struct PrefixedIo<T, H = ()> {
    /// The bytes that were already read from `io`, and have not been replayed yet.
    pub(crate) prefix: Bytes,
    pub(crate) io: T,
    /// A guard, such as a connection permit, that is dropped together with the stream.
    pub(crate) _guard: H,
}

impl<T: AsyncRead + Unpin, H: Unpin> AsyncRead for PrefixedIo<T, H> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.prefix.is_empty() {
            return Pin::new(&mut self.io).poll_read(cx, buf);
        }
        let length = self.prefix.len().min(buf.remaining());
        buf.put_slice(&self.prefix.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin, H: Unpin> AsyncWrite for PrefixedIo<T, H> {
    super::delegate_writes!(io);
}
