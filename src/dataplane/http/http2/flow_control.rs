//! Keeps the data that one connection buffers within its callers' budgets.
//!
//! A stream needs a large window to be fast on a long link, but a stalled stream fills its window
//! with buffered data. The budget therefore counts what is really buffered, and not what the windows
//! would allow. Windows stay large until a caller holds too much, and then shrink. HTTP/2 can take
//! back a window that it has granted, by lowering `SETTINGS_INITIAL_WINDOW_SIZE` for all the streams
//! of a connection.
//!
//! The connection reads in *turns* of a limited size. After each turn, its task accepts the new
//! streams, takes unread data out of h2, and yields. That also keeps h2 from reaching its own limits
//! on cancelled streams and on small frames, at which it would close the connection for everyone.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::Instant,
};

use super::{
    flush::WriteBuffer,
    linger::Linger,
    recv_body::{Receivers, UnreadSummary},
};
use crate::runtime::budget::Account;

/// The window of each stream of a caller that has used up its budget.
pub(super) const MIN_WINDOW: u32 = 64 << 10;
pub(super) const MAX_WINDOW: u32 = 1 << 20;
/// The window with which a carrier starts, and from which it grows. A caller may open many carriers at
/// once, and with large windows they would all fill before the budget could shrink them.
pub(super) const CARRIER_WINDOW: u32 = 128 << 10;
/// Once windows have had to shrink, the streams with unread data divide this much between them.
const SHRUNK_WINDOWS_TOTAL: usize = 4 << 20;
/// The least time between a change of the windows and their next increase. Some servers close a
/// connection that sends settings too often.
const GROWTH_INTERVAL: Duration = Duration::from_millis(200);

/// How many bytes a connection reads in one turn.
const TURN_BYTES: usize = 64 << 10;
/// More streams than one turn can both open and cancel, which takes at least 22 bytes for each.
pub(super) const MAX_RESETS_PER_TURN: usize = TURN_BYTES / 8;
/// The allowance for h2's own count of unread small frames. It covers many turns of the smallest
/// frames, since a response's frames can be taken out of h2 only once its head has been picked up.
pub(super) const SMALL_FRAME_BUDGET: usize = 64 << 20;

/// A connection that stops reading at the end of a turn.
pub(super) struct TurnLimitedIo<T> {
    io: T,
    progress: Arc<IoProgress>,
    write_buffer: Arc<WriteBuffer>,
    /// This is set once the writing half has been shut down.
    linger: Option<Linger>,
}

/// What a [`TurnLimitedIo`] reports to its [`FlowControl`].
#[derive(Default)]
struct IoProgress {
    bytes_in_turn: AtomicUsize,
    /// Whether the last write or flush has had to wait.
    is_write_blocked: AtomicBool,
}

/// The buffers of one connection.
pub(super) struct FlowControl {
    progress: Arc<IoProgress>,
    pub(super) write_buffer: Arc<WriteBuffer>,
    /// The value of `bytes_in_turn` when `after_poll` last returned.
    bytes_seen: usize,
    pub(super) receivers: Arc<Receivers>,
    /// The window of each stream.
    pub(super) window: u32,
    window_changed_at: Instant,
}

impl FlowControl {
    /// Starts with `window`, if `account` can afford that. h2 must read from the returned connection.
    pub(super) fn new<T>(io: T, account: &Account, window: u32) -> (Self, TurnLimitedIo<T>) {
        let progress = Arc::<IoProgress>::default();
        let is_exceeded = account.large_window_bytes.is_exceeded();
        let flow_control = Self {
            progress: progress.clone(),
            write_buffer: WriteBuffer::new(),
            bytes_seen: 0,
            receivers: Arc::default(),
            window: if is_exceeded { MIN_WINDOW } else { window },
            window_changed_at: Instant::now(),
        };
        let io = TurnLimitedIo {
            io,
            progress,
            write_buffer: flow_control.write_buffer.clone(),
            linger: None,
        };
        (flow_control, io)
    }

    /// Starts the next turn if the current one is over. Call this whenever h2 has nothing left to do.
    /// Returns whether the connection has read anything since the last call.
    ///
    /// `set_window` fails while the previous change has not been acknowledged.
    pub(super) fn after_poll(
        &mut self,
        cx: &Context<'_>,
        set_window: impl FnOnce(u32) -> Result<(), h2::Error>,
    ) -> bool {
        // h2 lets go of its last chunk only after it has flushed that chunk.
        if !self.progress.is_write_blocked.load(Relaxed) {
            self.write_buffer.mark_flushed();
        }
        let bytes = self.progress.bytes_in_turn.load(Relaxed);
        let has_read = std::mem::replace(&mut self.bytes_seen, bytes) != bytes;
        if bytes >= TURN_BYTES {
            let summary = self.receivers.set_aside_unread_data();
            let may_grow = self.window_changed_at.elapsed() >= GROWTH_INTERVAL;
            let window = next_window(self.window, &summary, may_grow);
            if window != self.window && set_window(window).is_ok() {
                self.window = window;
                self.window_changed_at = Instant::now();
            }
            self.progress.bytes_in_turn.store(0, Relaxed);
            self.bytes_seen = 0;
            cx.waker().wake_by_ref();
        }
        has_read
    }
}

fn next_window(current: u32, summary: &UnreadSummary, may_grow: bool) -> u32 {
    let affordable = (SHRUNK_WINDOWS_TOTAL / summary.streams.max(1)) as u32;
    let window = if summary.is_over_budget {
        (current / 2).min(affordable)
    } else if may_grow {
        (current * 2).min(affordable).max(current)
    } else {
        current
    };
    window.clamp(MIN_WINDOW, MAX_WINDOW)
}

impl<T: AsyncRead + Unpin> AsyncRead for TurnLimitedIo<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // `FlowControl::after_poll` wakes the task when it starts the next turn.
        if self.progress.bytes_in_turn.load(Relaxed) >= TURN_BYTES {
            return Poll::Pending;
        }
        let start = buf.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buf))?;
        self.progress
            .bytes_in_turn
            .fetch_add(buf.filled().len() - start, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl<T: Unpin> TurnLimitedIo<T> {
    fn note_blocking<R>(&mut self, write: impl FnOnce(Pin<&mut T>) -> Poll<R>) -> Poll<R> {
        let poll = write(Pin::new(&mut self.io));
        self.progress
            .is_write_blocked
            .store(poll.is_pending(), Relaxed);
        poll
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncWrite for TurnLimitedIo<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.note_blocking(|io| io.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.note_blocking(|io| io.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.note_blocking(|io| io.poll_flush(cx)))?;
        // h2 flushes only after it has emptied its own buffer.
        self.write_buffer.mark_flushed();
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.linger.is_none() {
            ready!(self.note_blocking(|io| io.poll_shutdown(cx)))?;
        }
        let Self { io, linger, .. } = &mut *self;
        linger
            .get_or_insert_with(Linger::start)
            .poll(io, cx)
            .map(Ok)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(streams: usize, is_over_budget: bool) -> UnreadSummary {
        UnreadSummary {
            streams,
            is_over_budget,
        }
    }

    #[test]
    fn windows_shrink_further_the_more_streams_have_unread_data() {
        let shrunk = |streams| next_window(MAX_WINDOW, &summary(streams, true), true);
        assert_eq!(
            [0, 1, 16, 100].map(shrunk),
            [512 << 10, 512 << 10, 256 << 10, MIN_WINDOW]
        );
    }

    #[test]
    fn windows_grow_again_only_in_steps_and_within_the_budget() {
        assert_eq!(
            next_window(MIN_WINDOW, &summary(9, false), false),
            MIN_WINDOW
        );
        assert_eq!(
            next_window(MIN_WINDOW, &summary(9, false), true),
            2 * MIN_WINDOW
        );
        assert_eq!(
            next_window(MAX_WINDOW, &summary(9, false), true),
            MAX_WINDOW
        );
        assert_eq!(
            next_window(MIN_WINDOW, &summary(100, false), true),
            MIN_WINDOW
        );
        assert_eq!(next_window(MIN_WINDOW, &summary(9, true), true), MIN_WINDOW);
    }
}
