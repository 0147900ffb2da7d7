//! Turns the error of a request that got no response into the response that a proxy sends instead.

use http::{Response, StatusCode};

use super::body::Body;
use crate::{
    policy::error_format::ErrorFormat,
    runtime::error::{Error, ErrorKind},
};

/// An error, with the status and the summary that describe it to a client.
pub(crate) struct Failure {
    error: Error,
    status: StatusCode,
    summary: &'static str,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let (status, summary) = match error.kind() {
            ErrorKind::Invalid => (StatusCode::BAD_REQUEST, "malformed request"),
            ErrorKind::TooLarge => (
                StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                "the headers are too large",
            ),
            ErrorKind::TimedOut => (
                StatusCode::GATEWAY_TIMEOUT,
                "the service did not answer in time",
            ),
            ErrorKind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal error"),
            _ => (
                StatusCode::SERVICE_UNAVAILABLE,
                "the service cannot be reached",
            ),
        };
        Self {
            error,
            status,
            summary,
        }
    }
}

impl Failure {
    /// Builds a response that has the error's whole message. The message can reveal addresses and
    /// configuration, so this is only for the workload's own application.
    pub(crate) fn detailed_response(self, format: ErrorFormat) -> Response<Body> {
        let message = self.error.to_string();
        self.response(format, message)
    }

    /// Builds a response that is safe to send to any client.
    pub(crate) fn summary_response(self, format: ErrorFormat) -> Response<Body> {
        let message = self.summary.into();
        self.response(format, message)
    }

    /// Builds the response, with the error as an extension for the host program to log.
    fn response(self, format: ErrorFormat, message: String) -> Response<Body> {
        let mut response: Response<Body> = format.error_response(self.status, message);
        response.extensions_mut().insert(self.error);
        response
    }
}
