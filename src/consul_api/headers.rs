//! The headers of the HTTP API, and the status code of each kind of error.

use http::{HeaderMap, HeaderName, Response, StatusCode};

use crate::runtime::error::ErrorKind;

pub(crate) const TOKEN_HEADER: HeaderName = HeaderName::from_static("x-consul-token");

pub(crate) const INDEX_HEADER: HeaderName = HeaderName::from_static("x-consul-index");

pub(crate) const HASH_HEADER: HeaderName = HeaderName::from_static("x-consul-contenthash");

/// `false` from a server that is cut off from the store, or an agent that is from the servers. With a 503 it
/// also says that the request has had no effect.
pub(crate) const IN_TOUCH_HEADER: HeaderName = HeaderName::from_static("x-consul-knownleader");

/// On an answer about intentions: what applies when none does.
pub(crate) const DEFAULT_POLICY_HEADER: HeaderName =
    HeaderName::from_static("x-meshpact-default-policy");

/// The first row for a kind gives its status, and the first for a status gives its kind.
pub(crate) const STATUSES: [(ErrorKind, StatusCode); 10] = [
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
        .get(IN_TOUCH_HEADER)
        .is_some_and(|value| value == "false")
}

pub(crate) fn is_turned_away<B>(response: &Response<B>) -> bool {
    response.status() == StatusCode::SERVICE_UNAVAILABLE && has_no_known_leader(response.headers())
}

pub(crate) fn error_kind_for(status: StatusCode) -> ErrorKind {
    let fallback = if status.is_server_error() {
        ErrorKind::Unavailable
    } else {
        ErrorKind::Invalid
    };
    STATUSES
        .iter()
        .find(|(_, listed)| *listed == status)
        .map_or(fallback, |(kind, _)| *kind)
}
