//! The body of a request or response.

use std::{
    any::Any,
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, Limited, combinators::UnsyncBoxBody};
use hyper::body::Incoming;

use crate::{
    base::{
        BoxError,
        error::{Error, ErrorKind, Result},
        watch::Permit,
    },
    workload::Hold,
};

/// A streaming HTTP body, with trailers. Make one from text or bytes, or [`wrap`](Self::wrap) any other.
#[derive(Default)]
pub struct Body {
    content: Content,
    guard: Option<Guard>,
}

enum Content {
    /// Empty once it has been read.
    Whole(Bytes),
    Incoming(Incoming),
    Other(UnsyncBoxBody<Bytes, BoxError>),
}

/// What must last until the body has been sent or read.
pub(super) enum Guard {
    Served { _permit: Permit },
    Requested { _hold: Hold },
}

impl Body {
    /// No body.
    pub fn empty() -> Self {
        Self::default()
    }

    /// Any other body.
    pub fn wrap<B>(body: B) -> Self
    where
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let mut slot = Some(body);
        let any = &mut slot as &mut dyn Any;
        if let Some(ours) = any.downcast_mut::<Option<Self>>().and_then(Option::take) {
            return ours;
        }
        let content = match any.downcast_mut::<Option<Incoming>>().and_then(Option::take) {
            Some(incoming) => Some(Content::Incoming(incoming)),
            None => slot.map(|body| Content::Other(body.map_err(Into::into).boxed_unsync())),
        };
        Self { content: content.unwrap_or_default(), guard: None }
    }

    /// Reads all of it, unless it is longer than `limit` bytes.
    pub async fn bytes(self, limit: usize) -> Result<Bytes> {
        match Limited::new(self, limit).collect().await {
            Ok(collected) => Ok(collected.to_bytes()),
            Err(error) => Err(Error::from_chain(ErrorKind::TooLarge, &*error)),
        }
    }

    pub(super) fn guarded(self, guard: Guard) -> Self {
        match self.guard {
            None => Self { guard: Some(guard), ..self },
            // A proxy answers with the body of a call of its own.
            Some(_) => {
                Self { content: Content::Other(self.map_err(Into::into).boxed_unsync()), guard: Some(guard) }
            }
        }
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>>>> {
        let poll = match &mut self.content {
            Content::Whole(bytes) => {
                Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))))
            }
            Content::Incoming(body) => Pin::new(body)
                .poll_frame(cx)
                .map_err(|error| Error::from_chain(ErrorKind::Unavailable, &error)),
            Content::Other(body) => Pin::new(body)
                .poll_frame(cx)
                .map_err(|error| Error::from_chain(ErrorKind::Unavailable, &*error)),
        };
        if let Poll::Ready(None) = poll {
            self.guard = None;
        }
        poll
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Whole(bytes) => bytes.is_empty(),
            Content::Incoming(body) => body.is_end_stream(),
            Content::Other(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Content::Incoming(body) => body.size_hint(),
            Content::Other(body) => body.size_hint(),
        }
    }
}

impl Default for Content {
    fn default() -> Self {
        Self::Whole(Bytes::new())
    }
}

macro_rules! from_bytes {
    ($($source:ty),+) => {$(
        impl From<$source> for Body {
            fn from(bytes: $source) -> Self {
                Self { content: Content::Whole(bytes.into()), guard: None }
            }
        }
    )+};
}

from_bytes!(Bytes, String, Vec<u8>, &'static str, &'static [u8]);

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}
