//! Detects within seconds that the server at the other end of a stream has frozen or vanished, so
//! that the stream can move to another server. Consul's heartbeats and HTTP/2 pings would take most
//! of a minute.
//!
//! Only a cluster whose servers share a store has another server to move to. Such a cluster adds a
//! header to its request or response in the peering stream's RPC, and then sends a heartbeat every
//! second. A receiver that sees the header fails the stream after five seconds of silence. Any
//! received bytes reset that timer, not only whole messages, because one message can take minutes
//! on a slow link.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame};
use hyper::body::Incoming;
use tokio::time::{Instant, Sleep};
use tonic::Status;

/// The header by which a sender promises a heartbeat every [`FAST_HEARTBEAT_INTERVAL`].
const FAST_HEARTBEAT_HEADER: &str = "meshpact-pulse";
pub(super) const FAST_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// How long a sender that has promised fast heartbeats may send nothing before its stream fails.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// An HTTP body that fails if its sender has promised fast heartbeats and then sends nothing for
/// [`IDLE_TIMEOUT`].
pub(super) struct IdleTimeoutBody {
    body: Incoming,
    /// `None` if the sender has not promised fast heartbeats.
    idle_timer: Option<Pin<Box<Sleep>>>,
}

/// Adds the header that promises fast heartbeats.
pub(super) fn advertise_fast_heartbeats(headers: &mut HeaderMap) {
    headers.insert(FAST_HEARTBEAT_HEADER, 1.into());
}

impl IdleTimeoutBody {
    /// Wraps `body`. The timeout applies only if `headers` promise fast heartbeats.
    pub(crate) fn new(body: Incoming, headers: &HeaderMap) -> Self {
        Self {
            body,
            idle_timer: headers
                .contains_key(FAST_HEARTBEAT_HEADER)
                .then(|| Box::pin(tokio::time::sleep(IDLE_TIMEOUT))),
        }
    }
}

impl Body for IdleTimeoutBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        match (
            Pin::new(&mut self.body).poll_frame(cx),
            &mut self.idle_timer,
        ) {
            (Poll::Ready(frame), idle_timer) => {
                if let Some(idle_timer) = idle_timer {
                    idle_timer.as_mut().reset(Instant::now() + IDLE_TIMEOUT);
                }
                Poll::Ready(
                    frame.map(|frame| frame.map_err(|error| Status::from_error(error.into()))),
                )
            }
            (Poll::Pending, Some(idle_timer)) => {
                ready!(idle_timer.as_mut().poll(cx));
                Poll::Ready(Some(Err(Status::unavailable(
                    "the peer's server has been silent for 5 s",
                ))))
            }
            (Poll::Pending, None) => Poll::Pending,
        }
    }
}
