//! When a request is sent again: where that cannot do harm, or where its route says so.

use std::{error::Error as _, time::Duration};

use http::{Method, Request, Response, StatusCode};
use hyper::{body::Incoming, client::conn::TrySendError};

use super::body::Body;
use crate::{
    model::config::router::{RetryOn, RouteDestination},
    policy::error_format::GRPC_STATUS,
    runtime::{
        backoff::Backoff,
        error::{Error, ErrorKind},
    },
};

/// For a request that no server has begun to act on.
const MAX_RESENDS: u32 = 8;
/// For a safe request that a pooled connection broke under. It may be what breaks them.
const MAX_REPEATS: u32 = 2;

/// An attempt that got no answer.
pub(crate) struct AttemptError {
    pub(crate) error: Error,
    stage: AttemptStage,
}

#[derive(Clone, Copy, PartialEq)]
enum AttemptStage {
    /// It was never written, or the server has said that it did not look at it.
    Untouched,
    /// On a connection from the pool, which the server may have been closing anyway.
    Stale,
    Lost,
}

pub(crate) struct Retries<'a> {
    route: &'a RouteDestination,
    is_safe: bool,
    resends: u32,
    repeats: u32,
    configured: u32,
}

impl AttemptError {
    pub(crate) fn new(failed: &TrySendError<Request<Body>>, reused: bool) -> Self {
        let http2 = failed
            .error()
            .source()
            .and_then(|source| source.downcast_ref::<h2::Error>());
        let is_refused = |error: &h2::Error| {
            error.is_remote()
                && match error.reason() {
                    Some(h2::Reason::NO_ERROR) => error.is_go_away(),
                    reason => reason == Some(h2::Reason::REFUSED_STREAM),
                }
        };
        let stage = match reused {
            _ if failed.message().is_some() || http2.is_some_and(is_refused) => {
                AttemptStage::Untouched
            }
            true => AttemptStage::Stale,
            false => AttemptStage::Lost,
        };
        Self {
            error: Error::from_chain(ErrorKind::Unavailable, failed.error()),
            stage,
        }
    }

    pub(crate) fn is_the_servers(&self) -> bool {
        self.stage != AttemptStage::Untouched
    }
}

impl<'a> Retries<'a> {
    pub(crate) fn new(route: &'a RouteDestination, method: &Method) -> Self {
        Self {
            route,
            is_safe: method.is_safe(),
            resends: 0,
            repeats: 0,
            configured: 0,
        }
    }

    /// How long to wait before the next attempt, if there is to be one.
    pub(crate) fn after(
        &mut self,
        outcome: &Result<Response<Incoming>, AttemptError>,
    ) -> Option<Duration> {
        use RetryOn::{GatewayError, RefusedStream, Reset, ServerError};
        let within = |count: &mut u32, limit| {
            *count += 1;
            *count <= limit
        };
        let wanted = match outcome.as_ref().map_err(|failure| failure.stage) {
            Ok(response) => self.objects_to(response),
            Err(AttemptStage::Untouched) if within(&mut self.resends, MAX_RESENDS) => {
                return Some(Duration::ZERO);
            }
            Err(AttemptStage::Stale) if self.is_safe && within(&mut self.repeats, MAX_REPEATS) => {
                return Some(Duration::ZERO);
            }
            Err(AttemptStage::Untouched) => {
                self.names(&[ServerError, GatewayError, Reset, RefusedStream])
            }
            Err(_) => self.names(&[ServerError, GatewayError, Reset]),
        };
        self.spend(wanted)
    }

    /// [`after`](Self::after) for when no endpoint could be connected to.
    pub(crate) fn after_connecting(&mut self) -> Option<Duration> {
        use RetryOn::{ConnectFailure, GatewayError, Reset, ServerError};
        self.spend(
            self.route.retry_on_connect_failure
                || self.names(&[ConnectFailure, ServerError, GatewayError, Reset]),
        )
    }

    fn objects_to(&self, response: &Response<Incoming>) -> bool {
        let status = response.status();
        self.route.retry_on_status_codes.contains(&status.as_u16())
            || self.route.retry_on.iter().any(|condition| match condition {
                RetryOn::ServerError => status.is_server_error(),
                RetryOn::GatewayError => (502..=504).contains(&status.as_u16()),
                RetryOn::Conflict => status == StatusCode::CONFLICT,
                RetryOn::EnvoyRatelimited => response.headers().contains_key("x-envoy-ratelimited"),
                RetryOn::Cancelled => has_grpc_status(response, "1"),
                RetryOn::DeadlineExceeded => has_grpc_status(response, "4"),
                RetryOn::ResourceExhausted => has_grpc_status(response, "8"),
                RetryOn::Internal => has_grpc_status(response, "13"),
                RetryOn::Unavailable => has_grpc_status(response, "14"),
                RetryOn::Reset | RetryOn::ConnectFailure | RetryOn::RefusedStream => false,
            })
    }

    fn names(&self, conditions: &[RetryOn]) -> bool {
        self.route
            .retry_on
            .iter()
            .any(|condition| conditions.contains(condition))
    }

    fn spend(&mut self, wanted: bool) -> Option<Duration> {
        (wanted && self.configured < self.route.num_retries.max(1)).then(|| {
            self.configured += 1;
            Backoff::new(Duration::from_millis(25), Duration::from_millis(250))
                .delay_after(self.configured)
        })
    }
}

/// Whether an answer counts against the endpoint that gave it.
pub(crate) fn is_server_error(response: &Response<Incoming>) -> bool {
    response.status().is_server_error() || has_grpc_status(response, "14")
}

/// Only a status that comes without a message is in the head, and only that can still be retried.
fn has_grpc_status(response: &Response<Incoming>, code: &str) -> bool {
    response
        .headers()
        .get(GRPC_STATUS)
        .is_some_and(|status| status == code)
}
