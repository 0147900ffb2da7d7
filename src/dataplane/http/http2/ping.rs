//! Detects a connection whose other end has vanished, by sending a ping after a period of silence.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use h2::{Ping, PingPong};
use tokio::time::{Instant, Sleep};

use crate::runtime::error::{Error, error};

/// The pings of one connection.
pub(super) struct KeepAlive {
    ping_pong: Option<PingPong>,
    /// How long the connection may be silent before it is pinged.
    interval: Duration,
    /// How long the connection may stay silent after a ping.
    timeout: Duration,
    last_read: Instant,
    /// Whether nothing has been read since the last ping.
    is_awaiting_reply: bool,
    timer: Pin<Box<Sleep>>,
}

impl KeepAlive {
    pub(super) fn new(ping_pong: Option<PingPong>, interval: Duration, timeout: Duration) -> Self {
        Self {
            ping_pong,
            interval,
            timeout,
            last_read: Instant::now(),
            is_awaiting_reply: false,
            timer: Box::pin(tokio::time::sleep(interval)),
        }
    }

    /// Notes that the other end has sent something, which proves that it is there.
    pub(super) fn record_read(&mut self) {
        self.last_read = Instant::now();
        self.is_awaiting_reply = false;
    }

    /// Sends the pings, and resolves if one is not answered. No ping is sent unless `is_needed`.
    pub(super) fn poll_dead(
        &mut self,
        cx: &mut Context<'_>,
        is_needed: impl Fn() -> bool,
    ) -> Poll<Error> {
        loop {
            ready!(self.timer.as_mut().poll(cx));
            if self.is_awaiting_reply {
                let timeout = self.timeout;
                return Poll::Ready(error!(
                    Unavailable,
                    "a ping had no reply within {timeout:?}"
                ));
            }
            let now = Instant::now();
            let next_check = if now < self.last_read + self.interval {
                self.last_read + self.interval
            } else if let Some(ping_pong) = self.ping_pong.as_mut().filter(|_| is_needed()) {
                // h2 sends another ping only after the reply to the previous one has been collected.
                _ = ping_pong.poll_pong(cx);
                _ = ping_pong.send_ping(Ping::opaque());
                self.is_awaiting_reply = true;
                now + self.timeout
            } else {
                now + self.interval
            };
            self.timer.as_mut().reset(next_check);
        }
    }
}
