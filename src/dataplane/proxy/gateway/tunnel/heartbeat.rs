//! The first stream of a tunnel, on which each gateway sends a byte every two seconds. A tunnel takes new
//! calls for as long as this stream is open, and either gateway ends the stream to retire the tunnel.
//!
//! The heartbeats keep a NAT's entry alive, and give each gateway something to read, because a tunnel
//! that stays silent is closed. Pings alone would not do. On a slow link, a gateway that is uploading may
//! receive nothing for many seconds, and its ping would wait behind the upload. A heartbeat comes the other
//! way, and needs no round trip.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{Interval, MissedTickBehavior, interval, timeout},
};

use crate::dataplane::http::http2::byte_stream::ByteStream;

pub(super) const INTERVAL: Duration = Duration::from_secs(2);
/// How long a tunnel may go without a heartbeat, however much else it receives.
const TIMEOUT: Duration = Duration::from_secs(60);
/// More heartbeats than this within one interval are a flood.
const MAX_BEATS_PER_INTERVAL: usize = 64;

/// One gateway's end of the stream. Dropping it retires the tunnel.
pub(super) struct Heartbeat {
    stream: ByteStream,
    ticks: Interval,
    /// The number of heartbeats that have arrived since the last tick.
    received: usize,
}

impl Heartbeat {
    pub(super) fn new(stream: ByteStream) -> Self {
        let mut ticks = interval(INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            stream,
            ticks,
            received: 0,
        }
    }

    /// Sends heartbeats, the very first at once, until one arrives. Returns `false` instead if the other
    /// gateway has ended the stream, has stopped sending heartbeats, or sends a flood of them.
    pub(super) async fn next(&mut self) -> bool {
        let exchange = async {
            let mut beats = [0; MAX_BEATS_PER_INTERVAL];
            loop {
                tokio::select! {
                    biased;
                    _ = self.ticks.tick() => {
                        self.received = 0;
                        self.stream.write_all(&[0]).await?;
                    }
                    read = self.stream.read(&mut beats) => return read,
                }
            }
        };
        let Ok(Ok(count @ 1..)) = timeout(TIMEOUT, exchange).await else {
            return false;
        };
        self.received += count;
        self.received <= MAX_BEATS_PER_INTERVAL
    }
}
