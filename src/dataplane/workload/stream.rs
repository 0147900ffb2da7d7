//! The mTLS streams of a workload. Each stream is open under a permit, which is the decision that
//! allowed it. The stream closes when the permit is revoked, even if no task is polling it.

use std::{
    fmt, io,
    io::IoSlice,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker, ready},
};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{
    caller::Caller,
    channel::{Channel, is_abort, is_truncation},
    limits::slots::ConnectionSlot,
};
use crate::{
    dataplane::{
        http::{MAX_TUNNELS_PER_CONNECTION, alpn::Alpn, guards::WorkGuard},
        routing::{backend::LoadGuard, breaker::BreakerSlot},
        telemetry::recorder::ConnectionRecorder,
    },
    model::SpiffeId,
    runtime::{
        capacity::ConnectionPermit,
        error::{Error, ErrorKind, error},
        log,
        reset::Reset,
        round_robin::IoPacer,
        watch::Permit,
    },
    tls::chain_cache::VerifiedChain,
};

/// An accepted connection from a caller that the intentions allow.
///
/// If access is withdrawn, the connection is closed at once, and reads and writes fail with an
/// error of kind `PermissionDenied` that names the rule. If the caller aborts, reads fail with
/// `ConnectionReset`.
///
/// Dropping the stream closes it cleanly, unless you have asked for a [`Reset`].
pub struct InboundStream {
    pub(crate) io: RevocableStream,
    pub(super) caller: Caller,
    pub(super) _slot: ConnectionPermit,
    /// The slot under `MaxInboundConnections`, or `None` if the stream only carries a refusal.
    pub(super) _service_slot: Option<ConnectionSlot>,
}

/// A connection to a server that has proved to be the requested service.
///
/// If the server aborts or denies the connection, reads fail with `ConnectionReset`. Dropping the
/// stream closes it cleanly, unless you have asked for a [`Reset`].
pub struct OutboundStream {
    pub(crate) io: RevocableStream,
    pub(super) server: Arc<VerifiedChain>,
    pub(super) alpn: Alpn,
    /// Counts the connection against its upstream's `MaxConnections`.
    pub(super) breaker_slot: Option<BreakerSlot>,
    pub(crate) _load: Option<LoadGuard>,
    /// Counts a TCP call that has a connection of its own against `dedicated_connections`.
    pub(super) _dedicated: Option<Arc<()>>,
}

/// The channel inside both public stream types. Revoking its permit closes it, possibly from
/// another thread.
pub(crate) struct RevocableStream {
    /// The state that is shared with each [`CloseHandle`]. The lock belongs to this connection
    /// alone, and in practice only a revocation contends for it.
    state: Arc<Mutex<StreamState>>,
    permit: Permit,
    /// Whether dropping the stream aborts the connection instead of closing it cleanly.
    resets_on_drop: bool,
    has_written: bool,
    pub(super) work_guard: Option<WorkGuard>,
    pub(super) recorder: Option<ConnectionRecorder>,
    /// Keeps the caller of an inbound stream to its share of the CPU time.
    pub(super) pacer: Option<IoPacer>,
}

struct StreamState {
    /// The channel, or the reason why it was closed.
    channel: Result<Box<dyn Channel>, Error>,
    read_waker: Option<Waker>,
    write_waker: Option<Waker>,
    /// Further permits that last as long as the connection, mostly the permits of requests that
    /// have become tunnels through an upgrade or a `CONNECT`. An HTTP/2 connection can carry many
    /// tunnels.
    kept_permits: Vec<Permit>,
}

/// Closes a connection from outside the task that owns it.
#[derive(Clone)]
pub(super) struct CloseHandle(Weak<Mutex<StreamState>>);

impl InboundStream {
    /// Returns the authenticated caller.
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// Returns the permit under which the connection is open, so that a proxy can learn of a
    /// revocation without reading from the stream.
    pub fn permit(&self) -> &Permit {
        &self.io.permit
    }

    /// Records in the metrics and the access log that the connection could not be served.
    pub(crate) fn fail(&mut self, error: &Error) {
        if let Some(recorder) = &mut self.io.recorder {
            recorder.fail(error);
        }
    }

    /// Replaces a low-level read error with one that names the caller, if the caller aborted.
    fn explain_read_error(&self, error: io::Error) -> io::Error {
        if is_truncation(&error) || is_abort(&error) {
            reset_error(format!("{} aborted the connection", self.caller))
        } else {
            error
        }
    }
}

impl OutboundStream {
    pub(super) fn new(
        channel: Box<dyn Channel>,
        permit: Permit,
        server: Arc<VerifiedChain>,
        alpn: Alpn,
    ) -> Self {
        Self {
            io: RevocableStream::new(channel, permit),
            server,
            alpn,
            breaker_slot: None,
            _load: None,
            _dedicated: None,
        }
    }

    /// Returns the SPIFFE ID in the server's certificate.
    pub fn server_id(&self) -> &SpiffeId {
        &self.server.id
    }

    /// Replaces a low-level read error with one that names the server and the likely cause, and
    /// records the failure if the server has sent no data yet.
    fn explain_read_error(&mut self, error: io::Error) -> io::Error {
        let id = self.server_id();
        let server = id
            .service()
            .map_or_else(|| id.to_string(), |name| name.to_string());
        // A server denies a connection by closing it without sending anything, and TLS then reports
        // only that `close_notify` is missing.
        let may_be_denied = is_truncation(&error);
        let error = if may_be_denied {
            reset_error(format!(
                "{server} closed the connection abruptly; its intentions may deny the call"
            ))
        } else if is_abort(&error) {
            reset_error(format!("{server} aborted the connection"))
        } else {
            error
        };
        if let Some(recorder) = &mut self.io.recorder {
            let kind = if may_be_denied {
                ErrorKind::Denied
            } else {
                ErrorKind::Unavailable
            };
            recorder.record_read_error(kind, &error);
        }
        error
    }
}

fn reset_error(text: String) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, text)
}

impl StreamState {
    /// Drops the channel, and wakes any pending read and write so that they fail with `reason`.
    fn close(&mut self, reason: &Error) {
        if self.channel.is_ok() {
            log::limited!(info, %reason, "closing a connection");
            self.channel = Err(reason.clone());
            [self.read_waker.take(), self.write_waker.take()]
                .into_iter()
                .flatten()
                .for_each(Waker::wake);
        }
    }
}

impl RevocableStream {
    pub(super) fn new(channel: Box<dyn Channel>, permit: Permit) -> Self {
        let state = Arc::new(Mutex::new(StreamState {
            channel: Ok(channel),
            read_waker: None,
            write_waker: None,
            kept_permits: Vec::new(),
        }));
        let this = Self {
            state,
            permit: permit.clone(),
            resets_on_drop: false,
            has_written: false,
            work_guard: None,
            recorder: None,
            pacer: None,
        };
        this.close_handle().close_on_revocation(&permit);
        this
    }

    pub(super) fn close_handle(&self) -> CloseHandle {
        CloseHandle(Arc::downgrade(&self.state))
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_turn(cx));
        let filled_before = buf.filled().len();
        ready!(self.poll(
            cx,
            |state| &mut state.read_waker,
            |channel, cx| channel.poll_read(cx, buf)
        ))?;
        let read = buf.filled().len() - filled_before;
        self.record_work(read);
        match (&mut self.recorder, read) {
            (Some(recorder), 0) if buf.remaining() > 0 => recorder.record_end_of_reading(),
            (Some(recorder), read) => recorder.record_read(read),
            (None, _) => {}
        }
        Poll::Ready(Ok(()))
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_turn(cx));
        let written = ready!(self.poll(
            cx,
            |state| &mut state.write_waker,
            |channel, cx| channel.poll_write_vectored(cx, bufs)
        ))?;
        self.has_written |= written > 0;
        self.record_work(written);
        if let Some(recorder) = &mut self.recorder {
            recorder.record_written(written);
        }
        Poll::Ready(Ok(written))
    }

    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.pacer
            .as_mut()
            .map_or(Poll::Ready(()), |pacer| pacer.poll_ready(cx))
    }

    fn record_work(&mut self, bytes: usize) {
        if let Some(pacer) = &mut self.pacer {
            pacer.record(bytes);
        }
    }

    /// Runs `operation` on the channel. If it is pending, stores the task's waker in the field
    /// that `waker` selects, so that a revocation can wake the task.
    fn poll<T>(
        &self,
        cx: &mut Context<'_>,
        waker: impl FnOnce(&mut StreamState) -> &mut Option<Waker>,
        operation: impl FnOnce(Pin<&mut dyn Channel>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let mut state = self.state.lock();
        let poll = operation(
            Pin::new(&mut **state.channel.as_mut().map_err(|reason| reason.clone())?),
            cx,
        );
        if poll.is_pending() {
            waker(&mut state)
                .get_or_insert_with(|| cx.waker().clone())
                .clone_from(cx.waker());
        }
        poll
    }
}

/// Closes the channel cleanly, as dropping a socket does. If a reset was requested, or the thread is
/// panicking, aborts the channel instead.
impl Drop for RevocableStream {
    fn drop(&mut self) {
        let channel = std::mem::replace(&mut self.state.lock().channel, Err(Error::shutdown()));
        let Ok(mut channel) = channel else {
            return;
        };
        if self.resets_on_drop || std::thread::panicking() {
            channel.abort(self.has_written);
        } else {
            channel.close(self.work_guard.take());
        }
    }
}

impl CloseHandle {
    /// Closes the connection when `permit` is revoked. No `close_notify` is sent, so that the other
    /// side cannot mistake the data that it has received for a complete transfer.
    pub(super) fn close_on_revocation(self, permit: &Permit) {
        permit.on_revocation(move |reason| {
            if let Some(state) = self.0.upgrade() {
                state.lock().close(reason);
            }
        });
    }

    /// Keeps `permit` in force for the rest of the connection's life. Closes the connection if it
    /// has accumulated too many permits.
    pub(crate) fn keep_permit(&self, permit: Permit) {
        let Some(state) = self.0.upgrade() else {
            return;
        };
        let mut state = state.lock();
        // The HTTP server asks the caller to stop at `MAX_TUNNELS_PER_CONNECTION` tunnels. Twice
        // that number leaves room for the requests that were already on their way.
        if state.kept_permits.len() < 2 * MAX_TUNNELS_PER_CONNECTION {
            state.kept_permits.push(permit);
        } else {
            state.close(&error!(
                TooLarge,
                "the caller keeps opening tunnels after being told to stop"
            ));
        }
    }
}

/// Implements the I/O traits, `Reset` and `Debug` for a wrapper around [`RevocableStream`].
macro_rules! impl_stream {
    ($name:ident, $other_end:ident) => {
        impl AsyncRead for $name {
            fn poll_read(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                buf: &mut ReadBuf<'_>,
            ) -> Poll<io::Result<()>> {
                self.io
                    .poll_read(cx, buf)
                    .map_err(|error| self.explain_read_error(error))
            }
        }

        impl AsyncWrite for $name {
            fn poll_write(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                buf: &[u8],
            ) -> Poll<io::Result<usize>> {
                self.io.poll_write(cx, &[IoSlice::new(buf)])
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bufs: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                self.io.poll_write(cx, bufs)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                self.io.poll(
                    cx,
                    |state| &mut state.write_waker,
                    |channel, cx| channel.poll_flush(cx),
                )
            }

            fn poll_shutdown(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                if let Some(recorder) = &mut self.io.recorder {
                    recorder.record_end_of_writing();
                }
                self.io.poll(
                    cx,
                    |state| &mut state.write_waker,
                    |channel, cx| channel.poll_shutdown(cx),
                )
            }
        }

        impl Reset for $name {
            fn set_reset_on_drop(&mut self, reset: bool) {
                self.io.resets_on_drop = reset;
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name))
                    .field(self.$other_end())
                    .finish()
            }
        }
    };
}

impl_stream!(InboundStream, caller);
impl_stream!(OutboundStream, server_id);
