//! Turns the error of a request that got no response into the response that a proxy sends instead.

use http::Response;

use super::body::Body;
use crate::{policy::error_format::ErrorFormat, runtime::error::Error};

/// The error of a request, on its way to becoming a response.
pub(crate) struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl Failure {
    /// Builds a response that has the error's whole message. The message can reveal addresses and
    /// configuration, so this is only for the workload's own application.
    pub(crate) fn detailed_response(self, format: ErrorFormat) -> Response<Body> {
        let response = format.error_response(self.0.response_cause(), self.0.to_string());
        self.attach_to(response)
    }

    /// Builds a response that is safe to send to any client.
    pub(crate) fn summary_response(self, format: ErrorFormat) -> Response<Body> {
        let response = format.summary_response(self.0.response_cause());
        self.attach_to(response)
    }

    /// Adds the error as an extension, for the host program to log.
    fn attach_to(self, mut response: Response<Body>) -> Response<Body> {
        response.extensions_mut().insert(self.0);
        response
    }
}
