//! Tells a client that has only shut down its sending half from a client that has closed the whole
//! connection.
//!
//! The first client still wants its response, and the second has cancelled its request. A server
//! reads the same end of file from both, and can tell them apart only by writing: a closed socket
//! answers with a reset, which makes the next write fail. Every response starts with the same seven
//! bytes, so the server sends those ahead of the response, one at a time, as probes.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::AsyncWrite,
    time::{Instant, Sleep},
};

use crate::runtime::clock::EFFECTIVELY_FOREVER;

const RESPONSE_START: &[u8; 7] = b"HTTP/1.";
/// The delay before each probe, in milliseconds. The first delay lets a quick response go out in one
/// piece. The later delays grow, to cover any round-trip time with the bytes that there are.
const PROBE_DELAYS_MS: [u64; RESPONSE_START.len()] = [50, 10, 90, 350, 1000, 3500, 10_000];
/// How long a response may pause if the client's end of file came after that response had begun.
/// No probe is possible then, and such a client has almost always left.
const LATE_CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// The state of a connection whose client has stopped sending, and may be waiting for a response.
pub(super) struct HalfClose {
    timer: Pin<Box<Sleep>>,
    /// The number of probes sent, or `None` once the response has begun.
    probes_sent: Option<usize>,
    /// How long the server may write nothing before it gives up on the connection.
    silence_timeout: Duration,
}

impl HalfClose {
    /// Starts probing a client that has not been sent any of its response. If the client survives
    /// the probes, the connection lasts until it has been silent for `silence_timeout`.
    pub(super) fn before_response(silence_timeout: Duration) -> Self {
        Self {
            timer: Box::pin(tokio::time::sleep(Duration::from_millis(
                PROBE_DELAYS_MS[0],
            ))),
            probes_sent: Some(0),
            silence_timeout: silence_timeout.min(EFFECTIVELY_FOREVER),
        }
    }

    pub(super) fn during_response() -> Self {
        Self {
            timer: Box::pin(tokio::time::sleep(LATE_CLOSE_TIMEOUT)),
            probes_sent: None,
            silence_timeout: LATE_CLOSE_TIMEOUT,
        }
    }

    /// Notes that the server is writing a response. The first call returns the bytes of the response
    /// that have been sent as probes.
    pub(super) fn on_write(&mut self) -> &'static [u8] {
        self.restart_timer(self.silence_timeout);
        &RESPONSE_START[..self.probes_sent.take().unwrap_or(0)]
    }

    /// Sends the probes, and resolves once the client has to be considered gone.
    pub(super) fn poll_gone(
        &mut self,
        io: &mut (impl AsyncWrite + Unpin),
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        loop {
            ready!(self.timer.as_mut().poll(cx));
            let Some(sent) = self.probes_sent.filter(|sent| *sent < RESPONSE_START.len()) else {
                return Poll::Ready(());
            };
            let probe = &RESPONSE_START[sent..=sent];
            if !matches!(ready!(Pin::new(&mut *io).poll_write(cx, probe)), Ok(1)) {
                return Poll::Ready(());
            }
            // The probe is not flushed here, because hyper flushes after each attempt to read.
            self.probes_sent = Some(sent + 1);
            let delay = PROBE_DELAYS_MS.get(sent + 1).copied();
            self.restart_timer(delay.map_or(self.silence_timeout, Duration::from_millis));
        }
    }

    fn restart_timer(&mut self, delay: Duration) {
        self.timer.as_mut().reset(Instant::now() + delay);
    }
}
