//! The body type of every request and response that passes through the mesh.

use std::{
    any::Any,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, Limited, combinators::UnsyncBoxBody};
use hyper::body::Incoming;
use parking_lot::Mutex;

use super::{fields::clean_trailers, guards::InFlightRequest, http2::recv_body::RecvBody};
use crate::runtime::{
    BoxError, BoxFuture,
    error::{Error, ErrorKind, Result, error},
    watch::Permit,
};

/// A streaming HTTP body, with trailers. Create one from text or bytes, or [`wrap`](Self::wrap)
/// another body type.
///
/// Hop-by-hop fields and `x-forwarded-client-cert` are removed from the trailers. Reading fails if
/// the trailers are over 64 KiB.
#[derive(Default)]
pub struct Body {
    content: BodyKind,
    /// The permit that authorized the request, if this is the body of a server's response. The
    /// permit is kept until the body has been sent, so that a revocation can still end the
    /// response.
    permit: Option<Permit>,
    /// The guards that count the request as in progress, if this is the body of a response that a
    /// client received. They are kept until the body has been read.
    in_flight: Option<InFlightRequest>,
}

enum BodyKind {
    /// A body that is entirely in memory. The bytes are taken when it is read.
    Full(Bytes),
    Incoming(Incoming),
    Http2(RecvBody),
    /// Any other body. The mutex only makes the type `Sync`, and is never contended.
    Other(Mutex<UnsyncBoxBody<Bytes, BoxError>>),
}

/// A body that fails as soon as a future resolves with an error. See [`Body::abort_on`].
struct AbortableBody<F> {
    /// The inner body and the abort future, or the error once that future has resolved. The inner
    /// body is dropped at that point, which cancels its sender.
    state: Result<(Body, BoxFuture<'static, Error>)>,
    on_frame: F,
}

impl Body {
    /// Returns an empty body.
    pub fn empty() -> Self {
        Self::default()
    }

    /// Wraps any other `http_body::Body`.
    pub fn wrap<B>(body: B) -> Self
    where
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        // Avoid boxing if `B` is this type or hyper's. The `Option` lets the value be moved out
        // through `dyn Any`.
        let mut slot = Some(body);
        let any = &mut slot as &mut dyn Any;
        if let Some(body) = any.downcast_mut::<Option<Self>>().and_then(Option::take) {
            return body;
        }
        let content = match any
            .downcast_mut::<Option<Incoming>>()
            .and_then(Option::take)
        {
            Some(incoming) => Some(BodyKind::Incoming(incoming)),
            None => {
                slot.map(|body| BodyKind::Other(body.map_err(Into::into).boxed_unsync().into()))
            }
        };
        Self {
            content: content.unwrap_or_default(),
            ..Self::default()
        }
    }

    /// Reads the whole body into memory.
    ///
    /// # Errors
    ///
    /// Fails with `TooLarge` if the body is longer than `limit` bytes, with `TimedOut` if a timeout
    /// expires, with `Denied` if access is withdrawn, and with `Unavailable` if the sender aborts.
    pub async fn bytes(self, limit: usize) -> Result<Bytes> {
        match Limited::new(self, limit).collect().await {
            Ok(collected) => Ok(collected.to_bytes()),
            // The body's own errors keep their kind. `TooLarge` applies only to `Limited`'s error.
            Err(error) => Err(Error::from_source(ErrorKind::TooLarge, error)),
        }
    }

    pub(super) fn from_http2(body: RecvBody) -> Self {
        Self {
            content: BodyKind::Http2(body),
            ..Self::default()
        }
    }

    /// Keeps `permit` alive until the body ends, in addition to any permit that the body already
    /// holds.
    pub(crate) fn with_permit(self, permit: Permit) -> Self {
        let body = if self.permit.is_some() {
            self.into_nested()
        } else {
            self
        };
        Self {
            permit: Some(permit),
            ..body
        }
    }

    /// Keeps `in_flight` alive until the body ends, in addition to any guards that the body already
    /// holds.
    pub(crate) fn with_in_flight(self, in_flight: InFlightRequest) -> Self {
        let body = if self.in_flight.is_some() {
            self.into_nested()
        } else {
            self
        };
        Self {
            in_flight: Some(in_flight),
            ..body
        }
    }

    /// Returns this body, changed so that reading it fails once `permit` is revoked.
    #[must_use]
    pub fn until_revoked(self, permit: Permit) -> Self {
        self.abort_on(async move { permit.revoked().await }, || ())
    }

    /// Returns this body, changed so that reading it fails once `abort` resolves. `on_frame` is
    /// called for each frame.
    pub(super) fn abort_on(
        self,
        abort: impl Future<Output = Error> + Send + 'static,
        on_frame: impl Fn() + Send + Unpin + 'static,
    ) -> Self {
        if http_body::Body::is_end_stream(&self) {
            return self;
        }
        Self::wrap(AbortableBody {
            state: Ok((self, Box::pin(abort))),
            on_frame,
        })
    }

    /// Returns the body's bytes if they are all in memory, and otherwise gives the body back.
    pub(super) fn into_bytes(self) -> Result<Bytes, Self> {
        match self.content {
            BodyKind::Full(bytes) => Ok(bytes),
            _ if http_body::Body::is_end_stream(&self) => Ok(Bytes::new()),
            _ => Err(self),
        }
    }

    /// Nests this body, with its guards, inside a new body that has no guards yet.
    fn into_nested(self) -> Self {
        Self {
            content: BodyKind::Other(self.map_err(Into::into).boxed_unsync().into()),
            ..Self::default()
        }
    }
}

impl<F: Fn() + Unpin> http_body::Body for AbortableBody<F> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let Self { state, on_frame } = self.get_mut();
        if let Ok((_, abort)) = state
            && let Poll::Ready(error) = abort.as_mut().poll(cx)
        {
            *state = Err(error);
        }
        let (body, _) = state.as_mut().map_err(|error| error.clone())?;
        Pin::new(body)
            .poll_frame(cx)
            .map(|frame| frame.inspect(|_| on_frame()))
    }

    fn is_end_stream(&self) -> bool {
        self.state
            .as_ref()
            .is_ok_and(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.state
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
            BodyKind::Full(bytes) => {
                Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))))
            }
            BodyKind::Incoming(body) => Pin::new(body)
                .poll_frame(cx)
                .map_err(|error| Error::from_source(ErrorKind::Unavailable, error)),
            BodyKind::Http2(body) => body.poll_frame(cx),
            BodyKind::Other(body) => {
                let poll = AssertUnwindSafe(|| Pin::new(body.get_mut()).poll_frame(cx));
                catch_unwind(poll)
                    .map_err(|_| error!(Internal, "the body's stream panicked"))?
                    .map_err(|error| Error::from_source(ErrorKind::Unavailable, error))
            }
        };
        if let Poll::Ready(Some(Ok(frame))) = &mut poll
            && let Some(trailers) = frame.trailers_mut()
        {
            clean_trailers(trailers)?;
        }
        if let Poll::Ready(None) = poll {
            self.permit = None;
            self.in_flight = None;
        }
        poll
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            BodyKind::Full(bytes) => bytes.is_empty(),
            BodyKind::Incoming(body) => body.is_end_stream(),
            BodyKind::Http2(body) => body.is_end_stream(),
            BodyKind::Other(body) => body.lock().is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            BodyKind::Full(bytes) => SizeHint::with_exact(bytes.len() as u64),
            BodyKind::Incoming(body) => body.size_hint(),
            BodyKind::Http2(body) => body.size_hint(),
            BodyKind::Other(body) => body.lock().size_hint(),
        }
    }
}

impl Default for BodyKind {
    fn default() -> Self {
        Self::Full(Bytes::new())
    }
}

macro_rules! from_bytes {
    ($($source:ty),+) => {$(
        impl From<$source> for Body {
            fn from(bytes: $source) -> Self {
                Self { content: BodyKind::Full(bytes.into()), ..Self::default() }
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
