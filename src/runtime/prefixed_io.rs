//! A stream that gives once more what has been read from it.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub(crate) struct PrefixedIo<T, H = ()> {
    pub(crate) seen: Bytes,
    pub(crate) io: T,
    /// Whatever is to last as long as the stream.
    pub(crate) _held: H,
}

impl<T: AsyncRead + Unpin, H: Unpin> AsyncRead for PrefixedIo<T, H> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.seen.is_empty() {
            return Pin::new(&mut self.io).poll_read(cx, buf);
        }
        let length = self.seen.len().min(buf.remaining());
        buf.put_slice(&self.seen.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin, H: Unpin> AsyncWrite for PrefixedIo<T, H> {
    super::delegate_writes!(io);
}
