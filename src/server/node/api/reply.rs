//! Builds responses in Consul's format: JSON for a result, and plain text for an error.

use std::time::Duration;

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
};
use serde::Serialize;

use crate::{
    consul_api::headers::{ERROR_STATUSES, KNOWN_LEADER_HEADER},
    runtime::error::{Error, error},
};

/// The header that gives the age of the response's data, in milliseconds.
pub(super) const LAST_CONTACT_HEADER: HeaderName = HeaderName::from_static("x-consul-lastcontact");

/// The return type of every handler.
pub(crate) type Reply = Result<Response, ErrorResponse>;

/// An encoded response, which can be cached and sent any number of times.
#[derive(Clone, PartialEq)]
pub(crate) struct RenderedResponse {
    pub(crate) status: StatusCode,
    pub(crate) body: Bytes,
    pub(crate) version: ResponseVersion,
}

/// Tells a blocking query how to derive the `X-Consul-Index` of a response.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ResponseVersion {
    /// The response has no version. Its index advances when its status or body changes.
    Unknown,
    /// The response is a single record, and its index is the index of that record.
    Index(u64),
    /// The response counts as changed whenever this number changes, even if its body is the same.
    ChangeCounter(u64),
}

/// An error that has been encoded as a response.
pub(crate) struct ErrorResponse(pub(crate) RenderedResponse);

impl RenderedResponse {
    pub(crate) fn new(status: StatusCode, body: impl Into<Bytes>) -> Self {
        Self {
            status,
            body: body.into(),
            version: ResponseVersion::Unknown,
        }
    }

    pub(crate) fn json(value: &(impl Serialize + ?Sized)) -> Self {
        match serde_json::to_vec(value) {
            Ok(body) => Self::new(StatusCode::OK, body),
            Err(cause) => error!(Internal, "cannot encode the response: {cause}").into(),
        }
    }

    /// Encodes `items` as a JSON array.
    pub(crate) fn list(items: impl IntoIterator<Item = impl Serialize>) -> Self {
        Self::json(&Vec::from_iter(items))
    }
}

/// Returns a 200 response with `value` as its JSON body.
pub(crate) fn json(value: &(impl Serialize + ?Sized)) -> Reply {
    Ok(RenderedResponse::json(value).into_response())
}

/// Returns a response with a JSON body and the given status, which need not be a success.
pub(crate) fn json_with_status(status: StatusCode, value: &impl Serialize) -> Reply {
    Ok((status, RenderedResponse::json(value)).into_response())
}

/// Returns an empty 200 response if `outcome` is a success, and the error otherwise.
pub(crate) fn empty_response(outcome: Result<(), Error>) -> Reply {
    Ok(outcome?.into_response())
}

/// Returns an error response for a request that has had no effect. A header tells the client that
/// it may retry the request on another server.
pub(crate) fn retryable_error(error: Error) -> Response {
    (
        [(KNOWN_LEADER_HEADER, "false")],
        RenderedResponse::from(error),
    )
        .into_response()
}

/// Sets the headers which say that the response's data may be out of date by `age`.
pub(super) fn mark_stale(headers: &mut HeaderMap, age: Duration) {
    headers.insert(KNOWN_LEADER_HEADER, HeaderValue::from_static("false"));
    headers.insert(
        LAST_CONTACT_HEADER,
        u64::try_from(age.as_millis()).unwrap_or(u64::MAX).into(),
    );
}

impl From<Error> for RenderedResponse {
    fn from(error: Error) -> Self {
        let status = ERROR_STATUSES
            .iter()
            .find(|(kind, _)| *kind == error.kind())
            .map_or(StatusCode::INTERNAL_SERVER_ERROR, |(_, status)| *status);
        Self::new(status, error.to_string())
    }
}

impl From<Error> for ErrorResponse {
    fn from(error: Error) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for RenderedResponse {
    fn into_response(self) -> Response {
        let content_type = if self.status.is_success() {
            "application/json"
        } else {
            "text/plain; charset=utf-8"
        };
        // An error can quote the request, so `nosniff` keeps browsers from treating it as HTML.
        (
            self.status,
            [
                (CONTENT_TYPE, content_type),
                (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            ],
            self.body,
        )
            .into_response()
    }
}

impl IntoResponse for ErrorResponse {
    fn into_response(self) -> Response {
        self.0.into_response()
    }
}
