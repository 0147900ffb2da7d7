//! The byte streams that TLS and HTTP run over.

use std::{
    io,
    io::IoSlice,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::parts::connector::Socket;

/// Any bidirectional byte stream, as a trait that can be boxed.
pub(crate) trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

/// A socket that writes a single buffer with `send` instead of `writev`. rustls and hyper always use
/// vectored writes, and `writev` is slower because it goes through the kernel's file layer first.
struct SocketTransport<S> {
    stream: S,
    /// Whether dropping the socket resets the connection, which it does until it is shut down.
    resets_until_shutdown: bool,
}

/// Wraps `socket` for use by rustls or hyper.
pub(crate) fn transport(socket: impl Socket + 'static) -> Box<dyn Transport> {
    Box::new(SocketTransport {
        stream: socket,
        resets_until_shutdown: false,
    })
}

/// Returns a transport that sends a TCP reset if it is dropped without having been shut down.
///
/// hyper shuts a connection down only after its last message is complete. Without the reset, an
/// HTTP/1.0 client would mistake an aborted response for a complete one, because it takes a normal
/// close as the end of the body.
pub(crate) fn reset_unless_shut_down(mut socket: impl Socket + 'static) -> Box<dyn Transport> {
    socket.set_reset_on_drop(true);
    Box::new(SocketTransport {
        stream: socket,
        resets_until_shutdown: true,
    })
}

impl<S: Socket> AsyncRead for SocketTransport<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl<S: Socket> AsyncWrite for SocketTransport<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match bufs {
            [only] => self.poll_write(cx, only),
            _ => Pin::new(&mut self.stream).poll_write_vectored(cx, bufs),
        }
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.resets_until_shutdown) {
            self.stream.set_reset_on_drop(false);
        }
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
