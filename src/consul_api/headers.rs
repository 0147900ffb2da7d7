//! The headers of the HTTP API, and the status code of each kind of error.

use http::{HeaderMap, HeaderName, Response, StatusCode};

use crate::runtime::error::ErrorKind;

pub(crate) const TOKEN_HEADER: HeaderName = HeaderName::from_static("x-consul-token");

/// The index that the next blocking query passes as `?index=`.
pub(crate) const INDEX_HEADER: HeaderName = HeaderName::from_static("x-consul-index");

/// The hash that the next blocking query passes as `?hash=`, on endpoints that have no index.
pub(crate) const HASH_HEADER: HeaderName = HeaderName::from_static("x-consul-contenthash");

/// This header is `false` if the server cannot reach its store, or the agent cannot reach the
/// servers. On a 503 response, `false` also means that the request had no effect.
pub(crate) const KNOWN_LEADER_HEADER: HeaderName = HeaderName::from_static("x-consul-knownleader");

/// On a response that lists intentions, this header gives the action that applies when no intention
/// matches.
pub(crate) const DEFAULT_POLICY_HEADER: HeaderName =
    HeaderName::from_static("x-meshpact-default-policy");

/// Maps error kinds to status codes and back. In either direction, the first matching row applies.
pub(crate) const ERROR_STATUSES: [(ErrorKind, StatusCode); 10] = [
    (ErrorKind::Invalid, StatusCode::BAD_REQUEST),
    (ErrorKind::Unsupported, StatusCode::BAD_REQUEST),
    (ErrorKind::Untrusted, StatusCode::BAD_REQUEST),
    (ErrorKind::Denied, StatusCode::FORBIDDEN),
    (ErrorKind::NotFound, StatusCode::NOT_FOUND),
    (ErrorKind::Conflict, StatusCode::CONFLICT),
    (ErrorKind::TooLarge, StatusCode::PAYLOAD_TOO_LARGE),
    (ErrorKind::Unavailable, StatusCode::SERVICE_UNAVAILABLE),
    (ErrorKind::Unavailable, StatusCode::TOO_MANY_REQUESTS),
    (ErrorKind::TimedOut, StatusCode::GATEWAY_TIMEOUT),
];

pub(crate) fn has_no_known_leader(headers: &HeaderMap) -> bool {
    headers
        .get(KNOWN_LEADER_HEADER)
        .is_some_and(|value| value == "false")
}

/// Returns whether the server rejected the request without acting on it, so that it is safe to send
/// the request to another server.
pub(crate) fn is_rejected_without_effect<B>(response: &Response<B>) -> bool {
    response.status() == StatusCode::SERVICE_UNAVAILABLE && has_no_known_leader(response.headers())
}

pub(crate) fn error_kind_for(status: StatusCode) -> ErrorKind {
    let fallback = if status.is_server_error() {
        ErrorKind::Unavailable
    } else {
        ErrorKind::Invalid
    };
    ERROR_STATUSES
        .iter()
        .find(|(_, listed)| *listed == status)
        .map_or(fallback, |(kind, _)| *kind)
}
