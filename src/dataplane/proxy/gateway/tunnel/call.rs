//! [`TunnelCall`]: one call in a tunnel, which a gateway can use in place of a socket.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{dataplane::http::http2::byte_stream::ByteStream, runtime::reset::Reset};

/// A stream that ends as a socket does when it is dropped: cleanly, unless a reset has been requested.
pub(super) struct TunnelCall {
    /// The stream. Only `drop` takes it.
    stream: Option<Box<ByteStream>>,
    resets_on_drop: bool,
}

impl TunnelCall {
    pub(super) fn new(stream: ByteStream) -> Self {
        Self {
            stream: Some(Box::new(stream)),
            resets_on_drop: false,
        }
    }

    fn stream(self: Pin<&mut Self>) -> io::Result<Pin<&mut ByteStream>> {
        let stream = self.get_mut().stream.as_deref_mut();
        stream
            .map(Pin::new)
            .ok_or(io::ErrorKind::NotConnected.into())
    }
}

impl AsyncRead for TunnelCall {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream()?.poll_read(cx, buf)
    }
}

impl AsyncWrite for TunnelCall {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream()?.poll_write(cx, buf)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.stream()?.poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// Does not wait, as a socket's flush does not. The tunnel sends what has been written in any case,
    /// even after a drop, and waiting for that would wake the caller once more for each message.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream()?.poll_shutdown(cx)
    }
}

impl Reset for TunnelCall {
    fn set_reset_on_drop(&mut self, reset: bool) {
        self.resets_on_drop = reset;
    }
}

impl Drop for TunnelCall {
    fn drop(&mut self) {
        match self.stream.take() {
            Some(stream) if self.resets_on_drop => stream.abort_after_flush(),
            Some(stream) => stream.close(None),
            None => {}
        }
    }
}
