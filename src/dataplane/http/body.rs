//! The body of a request or response.

use std::{
    any::Any,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, Limited, combinators::UnsyncBoxBody};
use hyper::body::Incoming;

use super::{fields::clean_trailers, pool::Http2Connection};
use crate::{
    dataplane::routing::backend::LoadGuard,
    runtime::{
        BoxError, BoxFuture,
        error::{Error, ErrorKind, Result},
        lifecycle::DrainGuard,
        watch::Permit,
    },
};

/// A streaming HTTP body, with trailers. Make one from text or bytes, or [`wrap`](Self::wrap) any other.
///
/// Its trailers never hold hop-by-hop fields or `x-forwarded-client-cert`, and it fails if they are over 64 KiB.
#[derive(Default)]
pub struct Body {
    content: BodyKind,
    /// What must last until it has been sent.
    permit: Option<Permit>,
    /// What must last until it has been read.
    ongoing: Option<InFlightRequest>,
}

enum BodyKind {
    /// Empty once it has been read.
    Whole(Bytes),
    Incoming(Incoming),
    Other(UnsyncBoxBody<Bytes, BoxError>),
}

/// A call whose answer is still arriving.
pub(crate) struct InFlightRequest {
    pub(crate) _hold: Option<WorkGuard>,
    pub(crate) _slot: Option<Http2Connection>,
    pub(crate) _load: Option<LoadGuard>,
}

struct CutShort<F> {
    /// The error once it has come. The body is dropped then, which tells its sender.
    running: Result<(Body, BoxFuture<'static, Error>)>,
    on_frame: F,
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
        let content = match any
            .downcast_mut::<Option<Incoming>>()
            .and_then(Option::take)
        {
            Some(incoming) => Some(BodyKind::Incoming(incoming)),
            None => slot.map(|body| BodyKind::Other(body.map_err(Into::into).boxed_unsync())),
        };
        Self {
            content: content.unwrap_or_default(),
            ..Self::default()
        }
    }

    /// Reads all of it, unless it is longer than `limit` bytes.
    pub async fn bytes(self, limit: usize) -> Result<Bytes> {
        match Limited::new(self, limit).collect().await {
            Ok(collected) => Ok(collected.to_bytes()),
            Err(error) => Err(Error::from_source(ErrorKind::TooLarge, error)),
        }
    }

    pub(crate) fn under(self, permit: Permit) -> Self {
        Self {
            permit: Some(permit),
            ..if self.permit.is_some() {
                self.boxed()
            } else {
                self
            }
        }
    }

    pub(crate) fn holding(self, ongoing: InFlightRequest) -> Self {
        Self {
            ongoing: Some(ongoing),
            ..if self.ongoing.is_some() {
                self.boxed()
            } else {
                self
            }
        }
    }

    /// The same body, which fails once `permit` is revoked.
    #[must_use]
    pub fn until_revoked(self, permit: Permit) -> Self {
        self.cut_short_by(async move { permit.revoked().await }, || ())
    }

    /// The same body, which fails once `end` resolves.
    pub(super) fn cut_short_by(
        self,
        end: impl Future<Output = Error> + Send + 'static,
        on_frame: impl Fn() + Send + Unpin + 'static,
    ) -> Self {
        match http_body::Body::is_end_stream(&self) {
            true => self,
            false => Self::wrap(CutShort {
                running: Ok((self, Box::pin(end))),
                on_frame,
            }),
        }
    }

    /// Its bytes, if they are all at hand.
    pub(super) fn into_whole(self) -> Result<Bytes, Self> {
        match self.content {
            BodyKind::Whole(bytes) => Ok(bytes),
            _ if http_body::Body::is_end_stream(&self) => Ok(Bytes::new()),
            _ => Err(self),
        }
    }

    fn boxed(self) -> Self {
        Self {
            content: BodyKind::Other(self.map_err(Into::into).boxed_unsync()),
            ..Self::default()
        }
    }
}

impl<F: Fn() + Unpin> http_body::Body for CutShort<F> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let Self { running, on_frame } = self.get_mut();
        if let Ok((_, end)) = running
            && let Poll::Ready(error) = end.as_mut().poll(cx)
        {
            *running = Err(error);
        }
        let (body, _) = running.as_mut().map_err(|error| error.clone())?;
        Pin::new(body)
            .poll_frame(cx)
            .map(|frame| frame.inspect(|_| on_frame()))
    }

    fn is_end_stream(&self) -> bool {
        self.running
            .as_ref()
            .is_ok_and(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.running
            .as_ref()
            .map(|(body, _)| body.size_hint())
            .unwrap_or_default()
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let mut poll = match &mut self.content {
            BodyKind::Whole(bytes) => {
                Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))))
            }
            BodyKind::Incoming(body) => Pin::new(body)
                .poll_frame(cx)
                .map_err(|error| Error::from_source(ErrorKind::Unavailable, error)),
            BodyKind::Other(body) => Pin::new(body)
                .poll_frame(cx)
                .map_err(|error| Error::from_source(ErrorKind::Unavailable, error)),
        };
        if let Poll::Ready(Some(Ok(frame))) = &mut poll
            && let Some(trailers) = frame.trailers_mut()
        {
            clean_trailers(trailers)?;
        }
        if let Poll::Ready(None) = poll {
            (self.permit, self.ongoing) = (None, None);
        }
        poll
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            BodyKind::Whole(bytes) => bytes.is_empty(),
            BodyKind::Incoming(body) => body.is_end_stream(),
            BodyKind::Other(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            BodyKind::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            BodyKind::Incoming(body) => body.size_hint(),
            BodyKind::Other(body) => body.size_hint(),
        }
    }
}

impl Default for BodyKind {
    fn default() -> Self {
        Self::Whole(Bytes::new())
    }
}

macro_rules! from_bytes {
    ($($source:ty),+) => {$(
        impl From<$source> for Body {
            fn from(bytes: $source) -> Self {
                Self { content: BodyKind::Whole(bytes.into()), ..Self::default() }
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

/// Work in progress: it keeps the workload running, and holds up a drain.
pub(crate) struct WorkGuard {
    pub(crate) _workload: Arc<dyn Send + Sync>,
    pub(crate) _busy: DrainGuard,
}
