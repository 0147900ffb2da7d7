//! The body of a received HTTP/2 message, and the buffering of data that its reader is slow to take.
//!
//! h2 stores each unread frame separately, in some 300 bytes, and each frame keeps the whole buffer
//! that it was read into alive. A window full of small frames would cost many times its size. So the
//! connection's task regularly moves unread data out of h2, into a compact queue. The stream's
//! window reopens only when the reader takes the data.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker, ready},
};

use bytes::{Bytes, BytesMut};
use h2::RecvStream;
use http_body::{Frame, SizeHint};
use parking_lot::Mutex;

use super::{
    broken_stream, client::StreamSlot, flow_control::MIN_WINDOW, is_backed_up, over_budget,
};
use crate::{
    dataplane::http::body::Body,
    runtime::{budget::Account, error::Result, quota::Hold},
};

/// Frames below this size are copied together. Larger ones are kept as they are.
const SMALL_FRAME_BYTES: usize = 8 << 10;

/// The reader's handle to a stream.
pub(crate) struct RecvBody {
    receiver: Arc<Mutex<Receiver>>,
    /// How many bytes are still to come, if the head stated a length.
    remaining: Option<u64>,
    /// The stream's place on a client's connection, which is given up when the body ends.
    slot: Option<StreamSlot>,
}

/// The streams of one connection that are receiving a body.
#[derive(Default)]
pub(super) struct Receivers(Mutex<Vec<Weak<Mutex<Receiver>>>>);

/// What a connection's streams have left unread.
pub(super) struct UnreadSummary {
    /// The number of streams that have unread data.
    pub(super) streams: usize,
    /// Whether the caller of any stream can no longer afford large windows.
    pub(super) is_over_budget: bool,
}

/// The state that a stream's reader shares with the connection's task.
struct Receiver {
    /// The stream, or the reason why it was abandoned.
    stream: Result<RecvStream>,
    /// The data that has been taken out of h2, but has not been read.
    unread: Option<Box<Unread>>,
    account: Arc<Account>,
}

struct Unread {
    chunks: VecDeque<Bytes>,
    /// The small frames that follow `chunks`.
    tail: BytesMut,
    length: usize,
    buffered_bytes: Hold,
    large_window_bytes: Hold,
}

impl Receivers {
    /// Returns the body that `stream` carries. Its unread data counts against `account`.
    pub(super) fn body(
        &self,
        stream: RecvStream,
        length: Option<u64>,
        account: &Arc<Account>,
        slot: Option<StreamSlot>,
    ) -> Body {
        if stream.is_end_stream() {
            return Body::empty();
        }
        let receiver = Arc::new(Mutex::new(Receiver {
            stream: Ok(stream),
            unread: None,
            account: account.clone(),
        }));
        let mut receivers = self.0.lock();
        if receivers.len() == receivers.capacity() {
            receivers.retain(|receiver| receiver.strong_count() > 0);
            let live = receivers.len();
            receivers.reserve(live);
        }
        receivers.push(Arc::downgrade(&receiver));
        Body::from_http2(RecvBody {
            receiver,
            remaining: length,
            slot,
        })
    }

    /// Moves every stream's unread data out of h2, and counts it against the budgets.
    pub(super) fn set_aside_unread_data(&self) -> UnreadSummary {
        let mut summary = UnreadSummary {
            streams: 0,
            is_over_budget: false,
        };
        self.0.lock().retain(|receiver| {
            let Some(receiver) = receiver.upgrade() else {
                return false;
            };
            let mut receiver = receiver.lock();
            receiver.set_aside_unread_data();
            summary.streams += usize::from(receiver.unread_length() > 0);
            summary.is_over_budget |= receiver.account.large_window_bytes.is_exceeded();
            true
        });
        summary
    }
}

impl Receiver {
    fn unread_length(&self) -> usize {
        self.unread.as_ref().map_or(0, |unread| unread.length)
    }

    fn set_aside_unread_data(&mut self) {
        let length_before = self.unread_length();
        let Ok(stream) = &mut self.stream else { return };
        let mut in_h2 = stream
            .flow_control()
            .used_capacity()
            .saturating_sub(length_before);
        if in_h2 == 0 {
            // The share may have room again for data that `update_holds` had to leave out.
            if let Some(unread) = &mut self.unread {
                unread.update_holds();
            }
            return;
        }
        let unread = self
            .unread
            .get_or_insert_with(|| Unread::new(&self.account));
        // Poll only for data that is known to be there. A poll that found none would replace the
        // reader's waker with this one.
        while in_h2 > 0
            && let Poll::Ready(Some(Ok(data))) =
                stream.poll_data(&mut Context::from_waker(Waker::noop()))
        {
            in_h2 = in_h2.saturating_sub(data.len());
            unread.push(data, &self.account);
        }
        unread.update_holds();
        if self.account.buffered_bytes.is_exceeded() {
            self.unread = None;
            self.stream = Err(over_budget());
        }
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>>>> {
        let stream = self.stream.as_mut().map_err(|error| error.clone())?;
        let data = match self.unread.as_mut().and_then(|unread| unread.pop()) {
            Some(data) => data,
            None => match ready!(stream.poll_data(cx)) {
                Some(data) => data.map_err(broken_stream)?,
                None => {
                    let trailers = ready!(stream.poll_trailers(cx)).map_err(broken_stream)?;
                    return Poll::Ready(trailers.map(Frame::trailers).map(Ok));
                }
            },
        };
        // This fails only if the stream has been reset, which the next poll reports.
        _ = stream.flow_control().release_capacity(data.len());
        Poll::Ready(Some(Ok(Frame::data(data))))
    }
}

impl Unread {
    fn new(account: &Account) -> Box<Self> {
        Box::new(Self {
            chunks: VecDeque::new(),
            tail: BytesMut::new(),
            length: 0,
            buffered_bytes: account.buffered_bytes.hold(0),
            large_window_bytes: account.large_window_bytes.hold(0),
        })
    }

    fn push(&mut self, data: Bytes, account: &Account) {
        self.length += data.len();
        let is_small = data.len() < SMALL_FRAME_BYTES;
        if !is_small || self.tail.len() >= SMALL_FRAME_BYTES {
            self.close_tail();
        }
        if is_small {
            self.tail.extend_from_slice(&data);
        } else if is_backed_up(account) {
            // The copy frees the rest of the buffer into which h2 has read the frame.
            self.chunks.push_back(Bytes::copy_from_slice(&data));
        } else {
            self.chunks.push_back(data);
        }
    }

    fn close_tail(&mut self) {
        if !self.tail.is_empty() {
            let tail = std::mem::take(&mut self.tail);
            self.chunks.push_back(Bytes::copy_from_slice(&tail));
        }
    }

    fn pop(&mut self) -> Option<Bytes> {
        if self.chunks.is_empty() {
            self.close_tail();
        }
        let data = self.chunks.pop_front()?;
        self.length -= data.len();
        self.update_holds();
        Some(data)
    }

    fn update_holds(&mut self) {
        self.buffered_bytes.resize(self.length);
        // Data that was already on its way keeps arriving after a caller's windows have shrunk. It is
        // left out here, because it would otherwise shrink the windows of other callers too.
        let excess = self.length.saturating_sub(MIN_WINDOW as usize);
        self.large_window_bytes.resize_within_share(excess);
    }
}

impl RecvBody {
    pub(crate) fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let frame = ready!(self.receiver.lock().poll_frame(cx));
        match frame
            .as_ref()
            .and_then(|frame| frame.as_ref().ok()?.data_ref())
        {
            Some(data) => {
                self.remaining = self
                    .remaining
                    .map(|left| left.saturating_sub(data.len() as u64));
            }
            None => self.slot = None,
        }
        Poll::Ready(frame)
    }

    pub(crate) fn is_end_stream(&self) -> bool {
        let receiver = self.receiver.lock();
        receiver.unread_length() == 0
            && receiver
                .stream
                .as_ref()
                .is_ok_and(RecvStream::is_end_stream)
    }

    pub(crate) fn size_hint(&self) -> SizeHint {
        self.remaining
            .map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}
