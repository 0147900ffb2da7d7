//! The deadlines of gRPC calls, and the reporting of a failure in the middle of a gRPC response.
//!
//! A client states its deadline in the header `grpc-timeout`. Each hop turns that duration into an
//! instant when the request arrives, ends the call at that instant, and tells the next hop how much
//! time is left. As gRPC specifies, the deadline covers the whole call, including its streams.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, header::CONTENT_TYPE, request::Parts,
};
use http_body::Frame;
use tokio::time::Instant;

use super::{body::Body, failure::Failure};
use crate::{
    policy::error_format::ErrorFormat,
    runtime::{
        BoxFuture, clock,
        error::{Error, ErrorKind, Result, error},
    },
};

const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
const MAX_TIMEOUT_DIGITS: u32 = 8;
/// The units of `grpc-timeout`, from the finest to the coarsest.
const UNITS: [(char, Duration); 6] = [
    ('n', Duration::from_nanos(1)),
    ('u', Duration::from_micros(1)),
    ('m', Duration::from_millis(1)),
    ('S', Duration::from_secs(1)),
    ('M', Duration::from_secs(60)),
    ('H', Duration::from_secs(3600)),
];

/// A request extension that marks a gRPC call which a host program forwards for a client of its own.
///
/// The mesh's HTTP client does not turn the errors of such a call into a gRPC status, because the
/// forwarding code decides how much of an error its own client may see. Nor does the call force
/// HTTP/2 on a service that may not speak it, because any client could then cause failures that get
/// the service's endpoints ejected.
#[derive(Clone, Copy)]
pub(crate) struct ForwardedCall;

/// The instant at which a gRPC call ends. It travels through a process as a request extension, so
/// that time spent between receiving a request and forwarding it counts too.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GrpcDeadline(Instant);

impl GrpcDeadline {
    /// Returns the deadline of a request, and stores it in the request's extensions. Returns `None`
    /// unless the request is a gRPC call with a valid `grpc-timeout`.
    pub(crate) fn start(head: &mut Parts) -> Option<Self> {
        let earlier = head.extensions.remove::<Self>();
        let timeout = parse_timeout(head.headers.get(GRPC_TIMEOUT)?.to_str().ok()?)?;
        if ErrorFormat::for_request(&head.headers) != ErrorFormat::Grpc {
            return None;
        }
        let stated = Self(Instant::now() + timeout.min(clock::EFFECTIVELY_FOREVER));
        let deadline = earlier.map_or(stated, |earlier| earlier.min(stated));
        head.extensions.insert(deadline);
        Some(deadline)
    }

    /// Sets `grpc-timeout` to the time that is left.
    pub(crate) fn write_remaining(self, headers: &mut HeaderMap) {
        let remaining = self.0.saturating_duration_since(Instant::now());
        if let Ok(value) = HeaderValue::try_from(format_timeout(remaining)) {
            headers.insert(GRPC_TIMEOUT, value);
        }
    }

    /// Awaits a response, and fails with `TimedOut` at the deadline. Reading the response's body
    /// also fails at the deadline.
    pub(crate) async fn limit(
        self,
        responding: impl Future<Output = Result<Response<Body>>>,
    ) -> Result<Response<Body>> {
        if self.has_passed() {
            return Err(exceeded());
        }
        match tokio::time::timeout_at(self.0, responding).await {
            // The next hop's timer can fire just before this one. Discard its late response, because
            // servers differ in the status with which they report a deadline.
            Ok(outcome) if !self.has_passed() => Ok(outcome?.map(|body| self.limit_body(body))),
            _ => Err(exceeded()),
        }
    }

    /// Returns `body`, changed so that reading it fails with `TimedOut` at the deadline.
    pub(crate) fn limit_body(self, body: Body) -> Body {
        let expired = async move {
            // Read the clock as well as the timer. A call's request body and response body each
            // have a timer, and the other body's timer can fire first and break the stream.
            let mut timer = pin!(tokio::time::sleep_until(self.0));
            poll_fn(|cx| {
                if self.has_passed() {
                    Poll::Ready(())
                } else {
                    timer.as_mut().poll(cx)
                }
            })
            .await;
            exceeded()
        };
        body.abort_on(expired, || ())
    }

    fn has_passed(self) -> bool {
        Instant::now() >= self.0
    }
}

/// Calls `handle` with `request`. For a gRPC call, also enforces the deadline, and reports a timeout
/// or a panic in the response's stream as a status.
pub(crate) fn serve_call(
    request: Request<Body>,
    handle: impl FnOnce(Request<Body>) -> BoxFuture<'static, Response<Body>>,
) -> BoxFuture<'static, Response<Body>> {
    if ErrorFormat::for_request(request.headers()) != ErrorFormat::Grpc {
        return handle(request);
    }
    let (mut head, body) = request.into_parts();
    let deadline = GrpcDeadline::start(&mut head);
    let responding = handle(Request::from_parts(head, body));
    Box::pin(async move {
        let outcome = match deadline {
            Some(deadline) => deadline.limit(responding.map(Ok)).await,
            None => Ok(responding.await),
        };
        match outcome {
            Ok(response) => errors_as_status(response, Side::Server),
            Err(error) => Failure::from(error).summary_response(ErrorFormat::Grpc),
        }
    })
}

/// Who reports the failure of a response's stream, which decides what is reported.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    /// The mesh's client reports every error to its own application, with the whole message.
    Client,
    /// A server or a proxy reports a summary of a timeout or a panic. Any other error resets the
    /// stream, as it would have without the proxy.
    Server,
}

impl Side {
    /// Returns the trailers that report `error`, or the error itself if it is not reported.
    fn status_trailers(self, error: Error) -> Result<HeaderMap> {
        let response = match (self, error.kind()) {
            (Self::Client, _) => Failure::from(error).detailed_response(ErrorFormat::Grpc),
            (Self::Server, ErrorKind::TimedOut | ErrorKind::Internal) => {
                Failure::from(error).summary_response(ErrorFormat::Grpc)
            }
            (Self::Server, _) => return Err(error),
        };
        let mut trailers = response.into_parts().0.headers;
        trailers.remove(CONTENT_TYPE);
        Ok(trailers)
    }
}

/// Wraps the body of a gRPC `response`. If the body fails with an error that `side` reports, the
/// wrapper instead ends the body with trailers that carry the error as a gRPC status.
pub(crate) fn errors_as_status(response: Response<Body>, side: Side) -> Response<Body> {
    let is_grpc = ErrorFormat::for_request(response.headers()) == ErrorFormat::Grpc;
    if !is_grpc || http_body::Body::is_end_stream(response.body()) {
        return response;
    }
    response.map(|body| Body::wrap(StatusBody { body, side }))
}

/// The body of a response from [`errors_as_status`].
struct StatusBody {
    body: Body,
    side: Side,
}

impl http_body::Body for StatusBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let frame = match ready!(Pin::new(&mut self.body).poll_frame(cx)) {
            Some(Err(error)) => Frame::trailers(self.side.status_trailers(error)?),
            Some(Ok(frame)) => frame,
            None => return Poll::Ready(None),
        };
        // The call is over once it has a status, so nothing that happens later may change it.
        if frame.is_trailers() {
            self.body = Body::empty();
        }
        Poll::Ready(Some(Ok(frame)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

fn exceeded() -> Error {
    error!(TimedOut, "the call's deadline was exceeded")
}

/// Parses a `grpc-timeout`: up to eight digits, followed by a unit.
fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = UNITS
        .into_iter()
        .find_map(|(letter, unit)| Some((text.strip_suffix(letter)?, unit)))?;
    let is_valid = digits.len() <= MAX_TIMEOUT_DIGITS as usize
        && digits.bytes().all(|byte| byte.is_ascii_digit());
    unit.checked_mul(digits.parse().ok().filter(|_| is_valid)?)
}

/// Formats a `grpc-timeout` in the finest unit that fits. It rounds up, so that the next hop's
/// deadline never comes before this hop's.
fn format_timeout(timeout: Duration) -> String {
    let max_count = 10u128.pow(MAX_TIMEOUT_DIGITS) - 1;
    let (count, letter) = UNITS
        .into_iter()
        .map(|(letter, unit)| (timeout.as_nanos().div_ceil(unit.as_nanos()), letter))
        .find(|(count, _)| *count <= max_count)
        .unwrap_or((max_count, 'H'));
    format!("{count}{letter}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_unit_is_parsed() {
        let texts = ["2n", "2u", "2m", "2S", "2M", "99999999H"];
        let nanos = texts.map(|text| parse_timeout(text).unwrap().as_nanos());
        let second = 1_000_000_000;
        let longest = 99_999_999 * 3600 * second;
        assert_eq!(
            nanos,
            [2, 2_000, 2_000_000, 2 * second, 120 * second, longest]
        );
    }

    #[test]
    fn a_malformed_timeout_is_no_deadline() {
        for text in [
            "",
            "S",
            "5",
            "5s",
            "+5S",
            "-5S",
            "1.5S",
            " 5S",
            "123456789n",
            "5é",
        ] {
            assert_eq!(parse_timeout(text), None, "{text:?}");
        }
    }

    #[test]
    fn a_timeout_is_formatted_in_eight_digits_and_never_shortened() {
        assert_eq!(format_timeout(Duration::ZERO), "0n");
        assert_eq!(
            format_timeout(Duration::from_nanos(99_999_999)),
            "99999999n"
        );
        assert_eq!(format_timeout(Duration::from_nanos(100_000_001)), "100001u");
        assert_eq!(format_timeout(Duration::from_secs(100)), "100000m");
        assert_eq!(format_timeout(Duration::MAX), "99999999H");
    }
}
