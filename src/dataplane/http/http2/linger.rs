//! Keeps a connection open after its last frame, until the other side has closed it too.
//!
//! The last frames may still be in the kernel's buffer, and the other side sends window updates as it reads
//! the earlier ones. A closed socket would answer such an update with a reset, and discard its buffer.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{
    io::{AsyncRead, ReadBuf},
    time::{Sleep, sleep},
};

const TIMEOUT: Duration = Duration::from_secs(60);
/// The connection is closed at once if the other side sends more than this.
const MAX_DISCARDED_BYTES: usize = 1 << 20;

/// The wait for the other side's close.
pub(super) struct Linger {
    deadline: Pin<Box<Sleep>>,
    discarded: usize,
}

impl Linger {
    pub(super) fn start() -> Self {
        Self {
            deadline: Box::pin(sleep(TIMEOUT)),
            discarded: 0,
        }
    }

    /// Discards what arrives on `io`, and resolves once the connection can be dropped.
    pub(super) fn poll(
        &mut self,
        io: &mut (impl AsyncRead + Unpin),
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let mut space = [0; 4096];
        while self.discarded <= MAX_DISCARDED_BYTES && self.deadline.poll_unpin(cx).is_pending() {
            let mut buffer = ReadBuf::new(&mut space);
            let outcome = ready!(Pin::new(&mut *io).poll_read(cx, &mut buffer));
            if outcome.is_err() || buffer.filled().is_empty() {
                break;
            }
            self.discarded += buffer.filled().len();
        }
        Poll::Ready(())
    }
}
