//! Ends a stream with a reset, so that the other end cannot mistake a truncated transfer for a
//! complete one.

use std::time::Duration;

use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, BufReader, BufStream, BufWriter, DuplexStream, Join},
    net::TcpStream,
};

/// A stream that can end with a reset instead of a clean end of file. [`relay`](crate::relay) uses
/// this trait to propagate a reset from one side to the other.
///
/// A type that wraps a stream should forward the call to that stream. You cannot implement this
/// trait for a stream type from another crate, so split such a stream into halves and pass them to
/// [`tokio::io::join`]. The joined stream implements this trait, and ignores the call.
///
/// ```
/// # async fn send(mut stream: meshpact::OutboundStream, mut file: tokio::fs::File) -> std::io::Result<()> {
/// use meshpact::Reset;
///
/// // If the copy fails or is cancelled, the other end reads an error and not a short file.
/// stream.set_reset_on_drop(true);
/// tokio::io::copy(&mut file, &mut stream).await?;
/// stream.set_reset_on_drop(false);
/// # Ok(()) }
/// ```
pub trait Reset {
    /// Chooses whether dropping the stream resets it. A reset may discard bytes that have not been
    /// sent yet.
    fn set_reset_on_drop(&mut self, reset: bool);
}

/// Sets `SO_LINGER` to zero, so the kernel resets the connection even if the process is killed.
impl Reset for TcpStream {
    fn set_reset_on_drop(&mut self, reset: bool) {
        // This fails only on a connection that has ended already.
        _ = SockRef::from(&*self).set_linger(reset.then_some(Duration::ZERO));
    }
}

impl<T: Reset + ?Sized> Reset for &mut T {
    fn set_reset_on_drop(&mut self, reset: bool) {
        T::set_reset_on_drop(self, reset);
    }
}

impl<T: Reset + ?Sized> Reset for Box<T> {
    fn set_reset_on_drop(&mut self, reset: bool) {
        T::set_reset_on_drop(self, reset);
    }
}

impl<T: Reset + AsyncRead> Reset for BufReader<T> {
    fn set_reset_on_drop(&mut self, reset: bool) {
        self.get_mut().set_reset_on_drop(reset);
    }
}

impl<T: Reset + AsyncWrite> Reset for BufWriter<T> {
    fn set_reset_on_drop(&mut self, reset: bool) {
        self.get_mut().set_reset_on_drop(reset);
    }
}

impl<T: Reset + AsyncRead + AsyncWrite> Reset for BufStream<T> {
    fn set_reset_on_drop(&mut self, reset: bool) {
        self.get_mut().set_reset_on_drop(reset);
    }
}

/// Does nothing, because an in-memory pipe cannot signal a reset.
impl Reset for DuplexStream {
    fn set_reset_on_drop(&mut self, _: bool) {}
}

/// Does nothing, because a Unix socket cannot signal a reset.
#[cfg(unix)]
impl Reset for tokio::net::UnixStream {
    fn set_reset_on_drop(&mut self, _: bool) {}
}

/// Does nothing, because a joined reader and writer cannot signal a reset.
impl<R, W> Reset for Join<R, W> {
    fn set_reset_on_drop(&mut self, _: bool) {}
}
