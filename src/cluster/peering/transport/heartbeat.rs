//! Noticing within seconds that the server at the other end has frozen or vanished, so that another can
//! take its place. Consul's heartbeats and pings take most of a minute.
//!
//! A cluster of several servers says so with a header, and then sends a heartbeat every second. It is bytes
//! that count as a sign of life, not messages, since one message can take minutes on a slow link.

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

const HEADER: &str = "meshpact-pulse";
pub(super) const INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);

/// A body that fails once a sender who has promised a pulse falls silent.
pub(super) struct Heartbeat {
    body: Incoming,
    silence: Option<Pin<Box<Sleep>>>,
}

pub(super) fn promise(headers: &mut HeaderMap) {
    headers.insert(HEADER, 1.into());
}

impl Heartbeat {
    pub(crate) fn new(body: Incoming, headers: &HeaderMap) -> Self {
        Self {
            body,
            silence: headers
                .contains_key(HEADER)
                .then(|| Box::pin(tokio::time::sleep(TIMEOUT))),
        }
    }
}

impl Body for Heartbeat {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        match (Pin::new(&mut self.body).poll_frame(cx), &mut self.silence) {
            (Poll::Ready(frame), silence) => {
                silence
                    .iter_mut()
                    .for_each(|silence| silence.as_mut().reset(Instant::now() + TIMEOUT));
                Poll::Ready(
                    frame.map(|frame| frame.map_err(|error| Status::from_error(error.into()))),
                )
            }
            (Poll::Pending, Some(silence)) => {
                ready!(silence.as_mut().poll(cx));
                Poll::Ready(Some(Err(Status::unavailable(
                    "the peer's server has been silent for 5 s",
                ))))
            }
            (Poll::Pending, None) => Poll::Pending,
        }
    }
}
