//! Wraps the client's socket of a passed-through connection, to count and pace its bytes, and to
//! detect when the connection is only waiting for the client to close.

use std::{
    io,
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{
    dataplane::telemetry::recorder::ConnectionRecorder,
    parts::connector::Socket,
    runtime::{reset::Reset, round_robin::IoPacer},
};

/// How long the client must send nothing to count as silent.
const SILENCE_INTERVAL: Duration = Duration::from_millis(500);

/// The activity on a [`MeteredStream`], which can be observed while the relay owns the stream.
#[derive(Default)]
pub(super) struct StreamActivity {
    /// Whether the server has closed, and all of its data has been forwarded to the client.
    server_closed: AtomicBool,
    /// Whether the client has sent anything since the last check.
    client_active: AtomicBool,
}

/// The client's socket, which reports to a [`StreamActivity`] and a recorder.
pub(super) struct MeteredStream<'a> {
    pub(super) socket: Box<dyn Socket>,
    pub(super) activity: &'a StreamActivity,
    pub(super) recorder: Option<ConnectionRecorder>,
    pub(super) pacer: IoPacer,
}

impl StreamActivity {
    /// Resolves once the server has closed and the client has gone silent.
    pub(super) async fn wait_until_finished(&self) {
        while self.client_active.swap(false, Relaxed) || !self.server_closed.load(Relaxed) {
            tokio::time::sleep(SILENCE_INTERVAL).await;
        }
    }
}

impl AsyncRead for MeteredStream<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.pacer.poll_ready(cx));
        let filled_before = buf.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buf))?;
        let read = buf.filled().len() - filled_before;
        self.activity.client_active.store(true, Relaxed);
        self.pacer.record(read);
        if let Some(recorder) = &mut self.recorder {
            recorder.record_read(read);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for MeteredStream<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.pacer.poll_ready(cx));
        let written = ready!(Pin::new(&mut self.socket).poll_write(cx, buf))?;
        self.pacer.record(written);
        if let Some(recorder) = &mut self.recorder {
            recorder.record_written(written);
        }
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // The relay shuts down writing to the client once the upstream server has closed its side.
        self.activity.server_closed.store(true, Relaxed);
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

impl Reset for MeteredStream<'_> {
    fn set_reset_on_drop(&mut self, reset: bool) {
        self.socket.set_reset_on_drop(reset);
    }
}
