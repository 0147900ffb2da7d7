//! Decides whether to retry a request.
//!
//! A request is retried automatically if a retry cannot do harm. Any other retry needs a retry
//! policy on the request's route.

use std::time::Duration;

use http::{Method, Request, Response, StatusCode};
use hyper::client::conn::TrySendError;

use super::body::Body;
use crate::{
    model::config::router::{RetryOn, RouteDestination},
    policy::error_format::GRPC_STATUS,
    runtime::{
        backoff::Backoff,
        cause::Cause,
        error::{Error, ErrorKind},
    },
};

/// The most automatic retries of a request that no server has begun to process.
const MAX_UNPROCESSED_RETRIES: u32 = 8;
/// The most automatic retries of a request with a safe method, after a reused connection broke. The
/// limit is low because the request itself may be what breaks the connections.
const MAX_STALE_CONNECTION_RETRIES: u32 = 2;
/// The delays before the retries that a route's policy asks for. They are short because a caller is
/// waiting.
const POLICY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(25), Duration::from_millis(250));

/// The error of an attempt that got no response.
pub(crate) struct AttemptError {
    pub(crate) error: Error,
    stage: AttemptStage,
}

/// How far a failed attempt got, which decides whether it is safe to retry.
#[derive(Clone, Copy, PartialEq)]
enum AttemptStage {
    /// The request was never written, or the server has said that it did not process it.
    Unprocessed,
    /// The request was sent on a reused connection, which the server may have been closing already.
    SentOnReusedConnection,
    /// The request was sent on a new connection, or on one that the server was demonstrably still
    /// using. The server may have processed the request.
    SentOnLiveConnection,
}

/// The retry state of one request: its route's policy, and how much of each of its three retry
/// limits it has used.
pub(crate) struct Retries<'a> {
    route: &'a RouteDestination,
    /// Whether the request's method is safe (read-only), as HTTP defines it.
    is_safe: bool,
    unprocessed_retries: u32,
    stale_connection_retries: u32,
    policy_retries: u32,
}

impl AttemptError {
    /// Classifies the failure of an HTTP/1.1 request. `is_reused` says whether the connection had
    /// already been in the pool.
    pub(super) fn from_http1(send_error: &TrySendError<Request<Body>>, is_reused: bool) -> Self {
        let error = send_error.error();
        let cause = if error.is_parse_too_large() {
            Cause::ResponseHeadersTooLarge
        } else if error.is_parse() {
            Cause::InvalidResponse
        } else {
            Cause::ConnectionLost
        };
        // hyper returns the request in `message` only if it has written none of that request.
        let stage = if send_error.message().is_some() {
            AttemptStage::Unprocessed
        } else if is_reused && !error.is_parse() {
            AttemptStage::SentOnReusedConnection
        } else {
            AttemptStage::SentOnLiveConnection
        };
        Self::new(error, cause, stage)
    }

    /// Classifies the failure of an HTTP/2 request whose head has been handed to its connection.
    pub(super) fn from_http2(error: &h2::Error, is_reused: bool) -> Self {
        let is_refused = error.is_remote()
            && match error.reason() {
                Some(h2::Reason::NO_ERROR) => error.is_go_away(),
                reason => reason == Some(h2::Reason::REFUSED_STREAM),
            };
        // If only one stream is reset, as it is when a handler panics, the connection was not stale.
        let stage = if is_refused {
            AttemptStage::Unprocessed
        } else if is_reused && !error.is_reset() {
            AttemptStage::SentOnReusedConnection
        } else {
            AttemptStage::SentOnLiveConnection
        };
        let cause = if error.is_library() {
            Cause::InvalidResponse
        } else {
            Cause::ConnectionLost
        };
        Self::new(error, cause, stage)
    }

    /// Returns the failure of a request that an HTTP/2 connection did not take.
    pub(super) fn unsent(error: &h2::Error) -> Self {
        Self::new(error, Cause::ConnectionLost, AttemptStage::Unprocessed)
    }

    fn new(error: &(dyn std::error::Error + 'static), cause: Cause, stage: AttemptStage) -> Self {
        Self {
            error: Error::from_chain(ErrorKind::Unavailable, error).caused_by(cause),
            stage,
        }
    }

    /// Returns whether it is certain that the server has not processed the request. Such a failure
    /// does not count towards ejecting the endpoint.
    pub(crate) fn is_unprocessed(&self) -> bool {
        self.stage == AttemptStage::Unprocessed
    }
}

impl<'a> Retries<'a> {
    pub(crate) fn new(route: &'a RouteDestination, method: &Method) -> Self {
        Self {
            route,
            is_safe: method.is_safe(),
            unprocessed_retries: 0,
            stale_connection_retries: 0,
            policy_retries: 0,
        }
    }

    /// Returns whether the request's route asks for any retries.
    pub(crate) fn has_policy(&self) -> bool {
        self.route.retry_on_connect_failure
            || !self.route.retry_on.is_empty()
            || !self.route.retry_on_status_codes.is_empty()
    }

    /// Returns how long to wait before retrying an attempt that ended with `outcome`, or `None` if
    /// the request must not be retried. Only an automatic retry has no delay.
    pub(crate) fn delay_after<B>(
        &mut self,
        outcome: &Result<Response<B>, AttemptError>,
    ) -> Option<Duration> {
        use RetryOn::{GatewayError, RefusedStream, Reset, ServerError};
        let take_retry = |count: &mut u32, limit| {
            *count += 1;
            *count <= limit
        };
        let matches_policy = match outcome.as_ref().map_err(|failure| failure.stage) {
            Ok(response) => self.policy_matches(response),
            Err(AttemptStage::Unprocessed)
                if take_retry(&mut self.unprocessed_retries, MAX_UNPROCESSED_RETRIES) =>
            {
                return Some(Duration::ZERO);
            }
            Err(AttemptStage::SentOnReusedConnection)
                if self.is_safe
                    && take_retry(
                        &mut self.stale_connection_retries,
                        MAX_STALE_CONNECTION_RETRIES,
                    ) =>
            {
                return Some(Duration::ZERO);
            }
            Err(AttemptStage::Unprocessed) => {
                self.retries_on_any(&[ServerError, GatewayError, Reset, RefusedStream])
            }
            Err(_) => self.retries_on_any(&[ServerError, GatewayError, Reset]),
        };
        self.use_policy_retry(matches_policy)
    }

    /// Like [`delay_after`](Self::delay_after), for an attempt that could not connect to any
    /// endpoint.
    pub(crate) fn delay_after_connect_failure(&mut self) -> Option<Duration> {
        use RetryOn::{ConnectFailure, GatewayError, Reset, ServerError};
        self.use_policy_retry(
            self.route.retry_on_connect_failure
                || self.retries_on_any(&[ConnectFailure, ServerError, GatewayError, Reset]),
        )
    }

    /// Returns whether the route's retry policy matches `response`.
    fn policy_matches<B>(&self, response: &Response<B>) -> bool {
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

    /// Returns whether the route's `RetryOn` lists any of `conditions`.
    fn retries_on_any(&self, conditions: &[RetryOn]) -> bool {
        self.route
            .retry_on
            .iter()
            .any(|condition| conditions.contains(condition))
    }

    /// Uses one of the route's retries and returns its delay, if the policy matched and a retry is
    /// left. A policy without `NumRetries` allows one retry.
    fn use_policy_retry(&mut self, matches_policy: bool) -> Option<Duration> {
        (matches_policy && self.policy_retries < self.route.num_retries.max(1)).then(|| {
            self.policy_retries += 1;
            POLICY_BACKOFF.delay_after(self.policy_retries)
        })
    }
}

/// Returns whether `response` counts towards ejecting its endpoint: a 5xx, or gRPC's `UNAVAILABLE`.
pub(crate) fn is_server_error<B>(response: &Response<B>) -> bool {
    response.status().is_server_error() || has_grpc_status(response, "14")
}

/// Returns whether the response headers have the gRPC status `code`. The status is in the headers
/// only if the response has no messages (trailers-only), and only such a response can still be
/// retried.
fn has_grpc_status<B>(response: &Response<B>, code: &str) -> bool {
    response
        .headers()
        .get(GRPC_STATUS)
        .is_some_and(|status| status == code)
}

#[cfg(test)]
mod tests {
    use super::{AttemptStage::*, *};

    type Outcome = Result<Response<()>, AttemptError>;

    fn failure(stage: AttemptStage) -> Outcome {
        Err(AttemptError {
            error: Error::new(ErrorKind::Unavailable, "the connection broke"),
            stage,
        })
    }

    fn status(code: u16) -> Outcome {
        Ok(Response::builder().status(code).body(()).unwrap())
    }

    fn grpc_status(code: &str) -> Outcome {
        Ok(Response::builder()
            .header(GRPC_STATUS, code)
            .body(())
            .unwrap())
    }

    fn policy(retry_on: RetryOn, num_retries: u32) -> RouteDestination {
        RouteDestination {
            retry_on: vec![retry_on],
            num_retries,
            ..RouteDestination::default()
        }
    }

    /// Returns the delay before each retry of a request whose every attempt ends with `outcome`.
    fn delays(route: &RouteDestination, method: Method, outcome: Outcome) -> Vec<Duration> {
        let mut retries = Retries::new(route, &method);
        std::iter::from_fn(|| retries.delay_after(&outcome))
            .take(100)
            .collect()
    }

    fn count_post_retries(route: &RouteDestination, outcome: Outcome) -> usize {
        delays(route, Method::POST, outcome).len()
    }

    #[test]
    fn an_unprocessed_request_is_retried_at_once_whatever_its_method() {
        let delays = delays(
            &RouteDestination::default(),
            Method::POST,
            failure(Unprocessed),
        );
        assert_eq!(delays, [Duration::ZERO; 8]);
    }

    #[test]
    fn only_a_safe_request_is_retried_after_a_reused_connection_breaks() {
        let route = RouteDestination::default();
        let retries = |method| delays(&route, method, failure(SentOnReusedConnection));
        assert_eq!(retries(Method::GET), [Duration::ZERO; 2]);
        assert!(retries(Method::POST).is_empty());
        assert!(retries(Method::PUT).is_empty());
    }

    #[test]
    fn nothing_else_is_retried_without_a_policy() {
        let route = RouteDestination::default();
        assert!(delays(&route, Method::GET, failure(SentOnLiveConnection)).is_empty());
        assert!(delays(&route, Method::GET, status(503)).is_empty());
        let mut retries = Retries::new(&route, &Method::GET);
        assert_eq!(retries.delay_after_connect_failure(), None);
    }

    #[test]
    fn each_condition_matches_only_its_own_outcomes() {
        for (condition, matching, other) in [
            (RetryOn::ServerError, status(500), status(499)),
            (RetryOn::GatewayError, status(502), status(501)),
            (RetryOn::GatewayError, status(504), status(505)),
            (RetryOn::Conflict, status(409), status(408)),
            (RetryOn::Reset, failure(SentOnLiveConnection), status(503)),
            (RetryOn::Cancelled, grpc_status("1"), grpc_status("14")),
            (RetryOn::Unavailable, grpc_status("14"), grpc_status("4")),
        ] {
            let route = policy(condition, 3);
            assert_eq!(count_post_retries(&route, matching), 3, "{condition:?}");
            assert_eq!(count_post_retries(&route, other), 0, "{condition:?}");
        }
    }

    #[test]
    fn a_policy_without_a_count_allows_one_retry() {
        let route = RouteDestination {
            retry_on_status_codes: vec![429],
            ..RouteDestination::default()
        };
        assert_eq!(count_post_retries(&route, status(429)), 1);
        assert_eq!(count_post_retries(&route, status(503)), 0);
    }

    #[test]
    fn automatic_retries_do_not_use_the_budget_of_the_policy() {
        let route = policy(RetryOn::RefusedStream, 3);
        assert_eq!(count_post_retries(&route, failure(Unprocessed)), 8 + 3);
        assert_eq!(count_post_retries(&route, failure(SentOnLiveConnection)), 0);
    }

    #[test]
    fn connect_failures_and_responses_share_one_budget() {
        let route = policy(RetryOn::ServerError, 2);
        let mut retries = Retries::new(&route, &Method::POST);
        assert!(retries.delay_after_connect_failure().is_some());
        assert!(retries.delay_after(&status(500)).is_some());
        assert_eq!(retries.delay_after_connect_failure(), None);
    }

    #[test]
    fn the_delays_of_a_policy_double_up_to_a_limit() {
        let delays = delays(&policy(RetryOn::ServerError, 6), Method::GET, status(500));
        assert_eq!(delays.len(), 6);
        for (delay, millis) in delays.iter().zip([25, 50, 100, 200, 250, 250]) {
            let full = Duration::from_millis(millis);
            assert!((full * 3 / 4..=full).contains(delay), "{delay:?}");
        }
    }

    #[test]
    fn only_server_failures_count_against_an_endpoint() {
        let counts = |outcome: Outcome| match outcome {
            Ok(response) => is_server_error(&response),
            Err(error) => !error.is_unprocessed(),
        };
        assert!(counts(status(500)));
        assert!(counts(grpc_status("14")));
        assert!(counts(failure(SentOnLiveConnection)));
        assert!(!counts(status(404)));
        assert!(!counts(grpc_status("5")));
        assert!(!counts(failure(Unprocessed)));
    }
}
