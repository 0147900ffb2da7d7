//! Watches a relayed connection: counts its bytes, and notices when it is only waiting for its caller to hang up.

use std::{
    io,
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use crate::{dataplane::telemetry::recorder::ConnectionRecorder, runtime::reset::Reset};

const SILENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct StreamMeter {
    /// The service has closed, and all that it sent has been passed on.
    answered: AtomicBool,
    heard: AtomicBool,
}

/// The caller's socket.
pub(super) struct MeteredStream<'a>(
    pub(super) TcpStream,
    pub(super) &'a StreamMeter,
    pub(super) Option<ConnectionRecorder>,
);

impl StreamMeter {
    /// Resolves once the service has closed and the caller has fallen silent.
    pub(super) async fn finished(&self) {
        while self.heard.swap(false, Relaxed) || !self.answered.load(Relaxed) {
            tokio::time::sleep(SILENCE).await;
        }
    }
}

impl AsyncRead for MeteredStream<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        Pin::new(&mut self.0).poll_read(cx, buf).map_ok(|()| {
            self.1.heard.store(true, Relaxed);
            self.2
                .iter_mut()
                .for_each(|tally| tally.read(buf.filled().len() - before));
        })
    }
}

impl AsyncWrite for MeteredStream<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, buf).map_ok(|written| {
            self.2.iter_mut().for_each(|tally| tally.wrote(written));
            written
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.1.answered.store(true, Relaxed);
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

impl Reset for MeteredStream<'_> {
    fn set_reset_on_drop(&mut self, reset: bool) {
        self.0.set_reset_on_drop(reset);
    }
}
