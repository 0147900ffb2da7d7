//! A request's body, which can be sent again for as long as little of it has gone by.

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
use crate::runtime::error::{Error, Result, error};

const MAX_KEPT_BYTES: usize = 64 << 10;
/// What a kept frame is counted as, besides its data.
const FRAME_BYTES: usize = 64;

#[derive(Clone)]
pub(crate) enum ReplayBody {
    Whole(Bytes),
    /// The lock is this request's own.
    Streamed(Arc<Mutex<SharedUpload>>),
}

pub(crate) struct SharedUpload {
    source: Body,
    length: Option<u64>,
    /// What has gone by, from the start.
    kept: Vec<Frame<Bytes>>,
    /// How much more may be kept. `None` once something has not been.
    room: Option<usize>,
    attempt: u32,
    reader: Option<Waker>,
    finished: bool,
    /// Whether the source had nothing when this attempt last asked.
    starved: bool,
    broken: Option<Error>,
    progress: UploadProgress,
}

#[derive(Clone, Copy)]
pub(super) struct UploadProgress {
    /// When the last of it so far went by.
    pub(crate) at: Instant,
    /// Whether an attempt is waiting for the source.
    pub(super) paused: bool,
}

/// The body of one attempt. It fails once a later attempt has begun.
struct AttemptBody {
    upload: Arc<Mutex<SharedUpload>>,
    attempt: u32,
    frames: usize,
    bytes: u64,
}

impl ReplayBody {
    pub(crate) fn new(body: Body) -> Self {
        body.into_whole().map_or_else(Self::streaming, Self::Whole)
    }

    fn streaming(source: Body) -> Self {
        Self::Streamed(Arc::new(Mutex::new(SharedUpload {
            length: source.size_hint().exact(),
            source,
            kept: Vec::new(),
            room: Some(MAX_KEPT_BYTES),
            attempt: 0,
            reader: None,
            finished: false,
            starved: false,
            broken: None,
            progress: UploadProgress {
                at: Instant::now(),
                paused: false,
            },
        })))
    }

    /// The body for the next attempt. It fails at once if too much has gone by meanwhile.
    pub(crate) fn body(&self) -> Body {
        let shared = match self {
            Self::Whole(bytes) => return bytes.clone().into(),
            Self::Streamed(shared) => shared,
        };
        let upload = &mut *shared.lock();
        upload.end_attempt();
        let attempt = if upload.room.is_some() {
            upload.attempt
        } else {
            0
        };
        Body::wrap(AttemptBody {
            upload: shared.clone(),
            attempt,
            frames: 0,
            bytes: 0,
        })
    }

    pub(crate) fn can_replay(&self) -> bool {
        self.upload(|upload| upload.room.is_some()).unwrap_or(true)
    }

    /// If it can be sent again, takes it from the attempt that has it, so that it stays that way.
    pub(crate) fn recall(&self) -> bool {
        self.upload(|upload| {
            upload
                .room
                .is_some()
                .then(|| upload.end_attempt())
                .is_some()
        })
        .unwrap_or(true)
    }

    /// How the body's own source has failed.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.upload(|upload| upload.broken.clone()).flatten()
    }

    /// Whether its source has failed or is keeping the server waiting, which may be why the attempt has failed.
    pub(crate) fn is_at_fault(&self) -> bool {
        self.upload(|upload| upload.starved || upload.broken.is_some())
            .unwrap_or(false)
    }

    /// `None` for a body that was whole from the start.
    pub(super) fn progress(&self) -> Option<UploadProgress> {
        self.upload(|upload| upload.progress)
    }

    pub(crate) fn stop_keeping(&self) {
        self.upload(|upload| upload.room = None);
    }

    fn upload<T>(&self, with: impl FnOnce(&mut SharedUpload) -> T) -> Option<T> {
        match self {
            Self::Whole(_) => None,
            Self::Streamed(upload) => Some(with(&mut upload.lock())),
        }
    }
}

impl SharedUpload {
    fn end_attempt(&mut self) {
        self.attempt += 1;
        self.starved = false;
        self.resume();
        self.reader.take().into_iter().for_each(Waker::wake);
    }

    fn resume(&mut self) {
        if self.progress.paused {
            self.progress = UploadProgress {
                at: Instant::now(),
                paused: false,
            };
        }
    }

    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>>>> {
        if self.finished {
            return Poll::Ready(None);
        }
        self.reader
            .get_or_insert_with(|| cx.waker().clone())
            .clone_from(cx.waker());
        let next = Pin::new(&mut self.source).poll_frame(cx);
        (self.starved, self.progress.paused) = (next.is_pending(), next.is_pending());
        let next = ready!(next);
        let frame = next.as_ref().and_then(|frame| frame.as_ref().ok());
        self.finished = frame.is_none_or(Frame::is_trailers) || self.source.is_end_stream();
        self.broken = next
            .as_ref()
            .and_then(|frame| frame.as_ref().err().cloned());
        self.progress.at = Instant::now();
        let size = FRAME_BYTES + frame.and_then(Frame::data_ref).map_or(0, Bytes::len);
        self.room = self
            .room
            .filter(|_| self.broken.is_none())
            .and_then(|room| room.checked_sub(size));
        match self.room {
            Some(_) => self.kept.extend(frame.map(copy)),
            None => self.kept = Vec::new(),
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
            frames,
            bytes,
        } = self.get_mut();
        let upload = &mut *upload.lock();
        if *attempt != upload.attempt {
            return Poll::Ready(Some(Err(error!(
                Unavailable,
                "the body has gone to another attempt"
            ))));
        }
        let next = match upload.kept.get(*frames) {
            Some(frame) => Some(Ok(copy(frame))),
            None => ready!(upload.poll_source(cx)),
        };
        *frames += 1;
        *bytes += next
            .as_ref()
            .and_then(|frame| frame.as_ref().ok()?.data_ref())
            .map_or(0, |data| data.len() as u64);
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        let upload = self.upload.lock();
        self.attempt == upload.attempt && upload.finished && self.frames >= upload.kept.len()
    }

    fn size_hint(&self) -> SizeHint {
        let length = self.upload.lock().length;
        length.map_or_else(SizeHint::default, |length| {
            SizeHint::with_exact(length.saturating_sub(self.bytes))
        })
    }
}

impl Drop for AttemptBody {
    fn drop(&mut self) {
        let mut upload = self.upload.lock();
        if self.attempt == upload.attempt {
            upload.resume();
        }
    }
}

fn copy(frame: &Frame<Bytes>) -> Frame<Bytes> {
    match frame.trailers_ref() {
        Some(trailers) => Frame::trailers(trailers.clone()),
        None => Frame::data(frame.data_ref().cloned().unwrap_or_default()),
    }
}
