//! A request body that can be sent again on a retry. A streamed body is buffered as it is sent, and
//! can be replayed until it outgrows the buffer.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::body::Body;
use crate::runtime::{
    error::{Error, Result, error},
    quota::{Hold, Share},
};

/// The most bytes that are buffered for one request. A larger streamed body cannot be replayed.
const MAX_BUFFERED_BYTES: usize = 64 << 10;
/// The overhead that is counted for each buffered frame, in addition to its data.
const FRAME_OVERHEAD_BYTES: usize = 64;

/// An extension of a request that came over HTTP/2: its caller's share of the memory for replays.
#[derive(Clone)]
pub(crate) struct ReplayShare(pub(super) Share);

/// The body of a request, shared by all attempts to send it.
#[derive(Clone)]
pub(crate) enum ReplayBody {
    /// A body that is entirely in memory, and so can always be replayed.
    Full(Bytes),
    /// A streamed body. Only the attempts of this one request contend for the lock.
    Streamed(Arc<Mutex<SharedUpload>>),
}

/// The state of a streamed body, which the request's attempts share.
pub(crate) struct SharedUpload {
    /// The original body, which comes from the client.
    source: Body,
    /// The body's total length in bytes, if `source` states it.
    length: Option<u64>,
    /// The frames that have been read from `source`, from the beginning.
    buffered: Vec<Frame<Bytes>>,
    /// How many more bytes may be buffered, or `None` once the body can no longer be replayed.
    buffer_space: Option<usize>,
    /// Counts `buffered` against the share of the request's caller, if it has one.
    hold: Option<Hold>,
    /// The number of the attempt that may read the body. Attempts are numbered from 1.
    attempt: u32,
    /// The waker of the current attempt. It is woken when a retry ends that attempt, so that the
    /// attempt's pending read fails.
    reader_waker: Option<Waker>,
    is_source_finished: bool,
    /// Whether `source` had no data ready when the current attempt last polled it. Unlike
    /// `progress.is_waiting_for_source`, this stays set after the attempt's body is dropped.
    is_source_stalled: bool,
    source_error: Option<Error>,
    progress: UploadProgress,
}

/// The activity of a streamed body, from which `Deadlines` measures the request's timeouts.
#[derive(Clone, Copy)]
pub(super) struct UploadProgress {
    /// When a frame was last read from the source, or an attempt stopped waiting for one.
    pub(crate) last_active: Instant,
    /// Whether an attempt is waiting for the source to produce data.
    pub(super) is_waiting_for_source: bool,
}

/// The body as one attempt sees it: the buffered frames, then the rest of the source. Reading fails
/// once a later attempt has begun.
struct AttemptBody {
    upload: Arc<Mutex<SharedUpload>>,
    attempt: u32,
    frames_read: usize,
    bytes_read: u64,
}

impl ReplayBody {
    pub(crate) fn new(body: Body, share: Option<&ReplayShare>) -> Self {
        body.into_bytes()
            .map_or_else(|source| Self::streaming(source, share), Self::Full)
    }

    fn streaming(source: Body, share: Option<&ReplayShare>) -> Self {
        Self::Streamed(Arc::new(Mutex::new(SharedUpload {
            length: source.size_hint().exact(),
            source,
            buffered: Vec::new(),
            buffer_space: Some(MAX_BUFFERED_BYTES),
            hold: share.map(|share| share.0.hold(0)),
            attempt: 0,
            reader_waker: None,
            is_source_finished: false,
            is_source_stalled: false,
            source_error: None,
            progress: UploadProgress {
                last_active: Instant::now(),
                is_waiting_for_source: false,
            },
        })))
    }

    /// Returns the body for a new attempt, and ends the previous attempt. Reading the result fails
    /// at once if the body can no longer be replayed.
    pub(crate) fn next_attempt(&self) -> Body {
        let shared = match self {
            Self::Full(bytes) => return bytes.clone().into(),
            Self::Streamed(shared) => shared,
        };
        let upload = &mut *shared.lock();
        upload.end_attempt();
        // No attempt has the number 0, so a body with that number fails when it is read.
        let attempt = if upload.buffer_space.is_some() {
            upload.attempt
        } else {
            0
        };
        Body::wrap(AttemptBody {
            upload: shared.clone(),
            attempt,
            frames_read: 0,
            bytes_read: 0,
        })
    }

    pub(crate) fn can_replay(&self) -> bool {
        self.with_upload(|upload| upload.buffer_space.is_some())
            .unwrap_or(true)
    }

    /// Returns whether the body can be replayed. If so, also ends the current attempt's access to
    /// the body, because that attempt could otherwise keep reading and overflow the buffer before
    /// the retry starts.
    pub(crate) fn reclaim(&self) -> bool {
        self.with_upload(|upload| {
            let can_replay = upload.buffer_space.is_some();
            if can_replay {
                upload.end_attempt();
            }
            can_replay
        })
        .unwrap_or(true)
    }

    /// Returns the error of the client's original body, if reading it has failed.
    pub(crate) fn source_error(&self) -> Option<Error> {
        self.with_upload(|upload| upload.source_error.clone())
            .flatten()
    }

    /// Returns whether the client's body has failed or is keeping the server waiting. A failed
    /// attempt may then be the client's fault and not the server's.
    pub(crate) fn is_source_at_fault(&self) -> bool {
        self.with_upload(|upload| upload.is_source_stalled || upload.source_error.is_some())
            .unwrap_or(false)
    }

    /// Returns when the last piece of a streamed body was sent.
    pub(crate) fn last_sent(&self) -> Option<Instant> {
        self.with_upload(|upload| upload.progress.last_active)
    }

    /// Returns the progress of the upload, or `None` for a body that was in memory from the start.
    pub(super) fn progress(&self) -> Option<UploadProgress> {
        self.with_upload(|upload| upload.progress)
    }

    /// Stops buffering the body. Call this once no retry can follow.
    pub(crate) fn stop_buffering(&self) {
        self.with_upload(|upload| upload.buffer_space = None);
    }

    /// Runs `action` on the state of a streamed body. Returns `None` for a body that is in memory.
    fn with_upload<T>(&self, action: impl FnOnce(&mut SharedUpload) -> T) -> Option<T> {
        match self {
            Self::Full(_) => None,
            Self::Streamed(upload) => Some(action(&mut upload.lock())),
        }
    }
}

impl SharedUpload {
    /// Advances the attempt number, so that the current attempt's next read fails.
    fn end_attempt(&mut self) {
        self.attempt += 1;
        self.is_source_stalled = false;
        self.stop_waiting();
        if let Some(reader_waker) = self.reader_waker.take() {
            reader_waker.wake();
        }
    }

    /// Records that no attempt is waiting for the source any more, which restarts the request
    /// timeout.
    fn stop_waiting(&mut self) {
        if self.progress.is_waiting_for_source {
            self.progress = UploadProgress {
                last_active: Instant::now(),
                is_waiting_for_source: false,
            };
        }
    }

    /// Reads the next frame from the source, and buffers it if there is room.
    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>>>> {
        if self.is_source_finished {
            return Poll::Ready(None);
        }
        self.reader_waker
            .get_or_insert_with(|| cx.waker().clone())
            .clone_from(cx.waker());
        let next = Pin::new(&mut self.source).poll_frame(cx);
        self.is_source_stalled = next.is_pending();
        self.progress.is_waiting_for_source = next.is_pending();
        let next = ready!(next);
        let frame = next.as_ref().and_then(|frame| frame.as_ref().ok());
        self.is_source_finished =
            frame.is_none_or(Frame::is_trailers) || self.source.is_end_stream();
        self.source_error = next
            .as_ref()
            .and_then(|frame| frame.as_ref().err().cloned());
        self.progress.last_active = Instant::now();
        let size = FRAME_OVERHEAD_BYTES + frame.and_then(Frame::data_ref).map_or(0, Bytes::len);
        self.buffer_space = self
            .buffer_space
            .filter(|_| self.source_error.is_none())
            .and_then(|buffer_space| buffer_space.checked_sub(size))
            .filter(|space_left| {
                let used = MAX_BUFFERED_BYTES - space_left;
                self.hold
                    .as_mut()
                    .is_none_or(|hold| hold.resize_within_share(used))
            });
        if self.buffer_space.is_some() {
            self.buffered.extend(frame.map(detach_frame));
        } else {
            self.buffered = Vec::new();
            self.hold = None;
        }
        Poll::Ready(next)
    }
}

impl http_body::Body for AttemptBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let Self {
            upload,
            attempt,
            frames_read,
            bytes_read,
        } = self.get_mut();
        let upload = &mut *upload.lock();
        if *attempt != upload.attempt {
            return Poll::Ready(Some(Err(error!(
                Unavailable,
                "the request body is now being sent by a later attempt"
            ))));
        }
        let next = match upload.buffered.get(*frames_read) {
            Some(frame) => Some(Ok(clone_frame(frame))),
            None => ready!(upload.poll_source(cx)),
        };
        *frames_read += 1;
        *bytes_read += next
            .as_ref()
            .and_then(|frame| frame.as_ref().ok()?.data_ref())
            .map_or(0, |data| data.len() as u64);
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        let upload = self.upload.lock();
        self.attempt == upload.attempt
            && upload.is_source_finished
            && self.frames_read >= upload.buffered.len()
    }

    fn size_hint(&self) -> SizeHint {
        let length = self.upload.lock().length;
        length.map_or_else(SizeHint::default, |length| {
            SizeHint::with_exact(length.saturating_sub(self.bytes_read))
        })
    }
}

impl Drop for AttemptBody {
    fn drop(&mut self) {
        let mut upload = self.upload.lock();
        if self.attempt == upload.attempt {
            upload.stop_waiting();
        }
    }
}

fn clone_frame(frame: &Frame<Bytes>) -> Frame<Bytes> {
    match frame.trailers_ref() {
        Some(trailers) => Frame::trailers(trailers.clone()),
        None => Frame::data(frame.data_ref().cloned().unwrap_or_default()),
    }
}

/// Copies `frame`. A mere reference would keep the whole buffer alive into which the frame was read.
fn detach_frame(frame: &Frame<Bytes>) -> Frame<Bytes> {
    match frame.data_ref() {
        Some(data) => Frame::data(Bytes::copy_from_slice(data)),
        None => clone_frame(frame),
    }
}
