//! Ending a stream in an error, so that its other end cannot take half a transfer for the whole.

use std::time::Duration;

use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, BufReader, BufStream, BufWriter, DuplexStream, Join},
    net::TcpStream,
};

/// A stream that can end in a reset instead of a clean end of file. [`relay`](crate::relay) passes resets on with it.
///
/// A wrapper around a stream passes the call on to that stream. For a type of another crate, which you cannot
/// implement this for, [`tokio::io::join`] of its two halves gives a stream that ignores the call.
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
    /// Chooses whether dropping the stream resets it. A reset may discard bytes that have not been sent yet.
    fn set_reset_on_drop(&mut self, reset: bool);
}

/// The kernel resets the connection also if the process is killed.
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

/// It has no way to signal a reset.
impl Reset for DuplexStream {
    fn set_reset_on_drop(&mut self, _: bool) {}
}

/// It has no way to signal a reset.
#[cfg(unix)]
impl Reset for tokio::net::UnixStream {
    fn set_reset_on_drop(&mut self, _: bool) {}
}

/// It has no way to signal a reset.
impl<R, W> Reset for Join<R, W> {
    fn set_reset_on_drop(&mut self, _: bool) {}
}
