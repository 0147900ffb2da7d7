//! Answers and errors as Consul gives them: JSON for the one, plain text for the other.

use std::time::Duration;

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
};
use serde::Serialize;

use crate::{
    consul_api::headers::{IN_TOUCH_HEADER, STATUSES},
    runtime::error::{Error, error},
};

/// In milliseconds.
pub(super) const LAST_CONTACT_HEADER: HeaderName = HeaderName::from_static("x-consul-lastcontact");

pub(crate) type Reply = Result<Response, ErrorResponse>;

/// An answer, ready to be sent any number of times.
#[derive(Clone, PartialEq)]
pub(crate) struct RenderedResponse {
    pub(crate) status: StatusCode,
    pub(crate) body: Bytes,
    pub(crate) age: ResponseVersion,
}

/// What a blocking query should know about an answer, beyond its body.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ResponseVersion {
    Unknown,
    /// It has this index of its own.
    Index(u64),
    /// It is new whenever this number is, even if its body is not.
    Change(u64),
}

/// An error, as an answer.
pub(crate) struct ErrorResponse(pub(crate) RenderedResponse);

impl RenderedResponse {
    pub(crate) fn new(status: StatusCode, body: impl Into<Bytes>) -> Self {
        Self {
            status,
            body: body.into(),
            age: ResponseVersion::Unknown,
        }
    }

    pub(crate) fn json(value: &(impl Serialize + ?Sized)) -> Self {
        match serde_json::to_vec(value) {
            Ok(body) => Self::new(StatusCode::OK, body),
            Err(cause) => error!(Internal, "cannot encode the answer: {cause}").into(),
        }
    }

    pub(crate) fn list(items: impl IntoIterator<Item = impl Serialize>) -> Self {
        Self::json(&Vec::from_iter(items))
    }
}

pub(crate) fn json(value: &(impl Serialize + ?Sized)) -> Reply {
    Ok(RenderedResponse::json(value).into_response())
}

/// JSON under a status that is not a success.
pub(crate) fn json_with(status: StatusCode, value: &impl Serialize) -> Reply {
    Ok((status, RenderedResponse::json(value)).into_response())
}

/// An empty 200 if `outcome` is a success.
pub(crate) fn done(outcome: Result<(), Error>) -> Reply {
    Ok(outcome?.into_response())
}

/// For a request that has had no effect, and may go to another server.
pub(crate) fn turned_away(error: Error) -> Response {
    ([(IN_TOUCH_HEADER, "false")], RenderedResponse::from(error)).into_response()
}

pub(super) fn mark_stale(headers: &mut HeaderMap, age: Duration) {
    headers.insert(IN_TOUCH_HEADER, HeaderValue::from_static("false"));
    headers.insert(
        LAST_CONTACT_HEADER,
        u64::try_from(age.as_millis()).unwrap_or(u64::MAX).into(),
    );
}

impl From<Error> for RenderedResponse {
    fn from(error: Error) -> Self {
        let status = STATUSES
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
        // An error can quote the request, and a browser must not take that for a page.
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
