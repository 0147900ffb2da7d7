//! What every other folder stands on. Nothing here knows what a mesh is.

pub(crate) mod accept;
pub(crate) mod backoff;
pub(crate) mod blocking;
pub(crate) mod capacity;
pub(crate) mod clock;
pub(crate) mod error;
pub(crate) mod expiry;
pub(crate) mod lifecycle;
pub(crate) mod limits;
pub(crate) mod log;
pub(crate) mod prefixed_io;
pub(crate) mod reset;
pub(crate) mod secret;
pub(crate) mod watch;

use std::pin::Pin;

/// The future that the traits return, boxed so that they stay dyn-compatible.
///
/// Write `Box::pin(async move { … })` to make one.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Any error at all.
pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A future whose answer is already known.
pub(crate) fn ready<'a, T: Send + 'a>(value: T) -> BoxFuture<'a, T> {
    Box::pin(std::future::ready(value))
}

/// The methods of an `AsyncWrite` that leaves everything to one field.
macro_rules! delegate_writes {
    ($field:ident) => {
        fn poll_write(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            buf: &[u8],
        ) -> Poll<io::Result<usize>> {
            Pin::new(&mut self.$field).poll_write(cx, buf)
        }

        fn poll_write_vectored(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            bufs: &[io::IoSlice<'_>],
        ) -> Poll<io::Result<usize>> {
            Pin::new(&mut self.$field).poll_write_vectored(cx, bufs)
        }

        fn is_write_vectored(&self) -> bool {
            self.$field.is_write_vectored()
        }

        fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            Pin::new(&mut self.$field).poll_flush(cx)
        }

        fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            Pin::new(&mut self.$field).poll_shutdown(cx)
        }
    };
}

pub(crate) use delegate_writes;
