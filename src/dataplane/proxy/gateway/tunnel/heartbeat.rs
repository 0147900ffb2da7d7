//! The first stream of a tunnel, on which each gateway sends a byte every two seconds. A tunnel takes new
//! calls for as long as this stream is open, and either gateway ends the stream to retire the tunnel.
//!
//! The heartbeats keep a NAT's entry alive, and give each gateway something to read, because a tunnel
//! that stays silent is closed. Pings alone would not do: on a slow link, a ping or its reply can wait
//! for many seconds behind the data of a large transfer.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{MissedTickBehavior, interval},
};

use crate::dataplane::http::http2::byte_stream::ByteStream;

pub(super) const INTERVAL: Duration = Duration::from_secs(2);
/// More heartbeats than this within one interval are a flood, which retires the tunnel.
const MAX_BEATS_PER_INTERVAL: usize = 64;

/// Sends a heartbeat at once and then regularly, and calls `on_beat` for those that arrive. Returns when
/// the stream has ended, or when `is_usable` returns `false`.
pub(super) async fn exchange(
    mut stream: ByteStream,
    is_usable: impl Fn() -> bool,
    on_beat: impl Fn(),
) {
    let mut ticks = interval(INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut beats = [0; MAX_BEATS_PER_INTERVAL];
    let mut received = 0;
    while received <= MAX_BEATS_PER_INTERVAL {
        tokio::select! {
            _ = ticks.tick() => {
                received = 0;
                if !is_usable() || stream.write_all(&[0]).await.is_err() {
                    return;
                }
            }
            read = stream.read(&mut beats) => match read {
                Ok(0) | Err(_) => return,
                Ok(count) => {
                    received += count;
                    on_beat();
                }
            },
        }
    }
}
