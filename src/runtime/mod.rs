//! Infrastructure that the rest of the crate builds on. Nothing here depends on the mesh's own
//! types.
//!
//! - [`watch`] holds values that change, and recomputes the values that are derived from them.
//!   A large value is a [`persistent_map`], so that only its changes need to be looked at, and
//!   [`weak_cache`] shares a derived value among its users.
//! - [`lifecycle`] owns background tasks and shuts them down. [`signal`] waits for the signal
//!   to shut down. [`blocking`] runs CPU-heavy work.
//! - [`accept`], [`capacity`], [`prefixed_io`] and [`reset`] deal with listeners and connections,
//!   within the [`limits`] that the host program (the program that embeds this library) sets.
//! - [`quota`] shares a limited resource fairly between callers. [`budget`] has the quotas for
//!   HTTP/2, [`round_robin`] shares CPU time, and [`activity`] tells idle connections from busy ones.
//! - [`cause`] lists the reasons for which the mesh makes up an HTTP response.
//! - [`clock`], [`backoff`] and [`expiry`] deal with time.
//! - [`error`], [`log`] and [`secret`] provide the error type, rate-limited logging, and a string
//!   that is kept out of logs.

pub(crate) mod accept;
pub(crate) mod activity;
pub(crate) mod backoff;
pub(crate) mod blocking;
pub(crate) mod budget;
pub(crate) mod capacity;
pub(crate) mod cause;
pub(crate) mod clock;
pub(crate) mod error;
pub(crate) mod expiry;
pub(crate) mod grpc;
pub(crate) mod lifecycle;
pub(crate) mod limits;
pub(crate) mod log;
pub(crate) mod persistent_map;
pub(crate) mod prefixed_io;
pub(crate) mod quota;
pub(crate) mod reset;
pub(crate) mod round_robin;
pub(crate) mod secret;
pub(crate) mod set_map;
pub(crate) mod signal;
pub(crate) mod task_limit;
pub(crate) mod watch;
pub(crate) mod weak_cache;

use std::pin::Pin;

/// The future that the methods of the traits in [`parts`](crate::parts) return. It is boxed so that
/// those traits stay dyn-compatible.
///
/// Create one with `Box::pin(async move { … })`.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// A boxed error of any type.
pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Returns a boxed future that resolves immediately to `value`.
pub(crate) fn ready<'a, T: Send + 'a>(value: T) -> BoxFuture<'a, T> {
    Box::pin(std::future::ready(value))
}

/// Expands to the methods of `AsyncWrite`, each of which forwards to the field `$field`.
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
