//! How a sidecar tells its caller that a request never got to the application, and so can go elsewhere.

use http::{HeaderName, HeaderValue, Response};

use crate::runtime::error::Error;

const HEADER: HeaderName = HeaderName::from_static("x-meshpact-unreached");

/// The extension of an answer that says so. Only this crate can make one, whereas anyone can set a header.
#[derive(Clone, Copy)]
pub(crate) struct NotDelivered;

/// Why a call has no answer.
pub(crate) struct ForwardError {
    pub(crate) error: Error,
    /// Set if no connection could be made.
    pub(crate) not_delivered: Option<NotDelivered>,
}

impl NotDelivered {
    /// Makes the header say what the extension does, whatever the service has put there.
    pub(super) fn sync_header<B>(response: &mut Response<B>) {
        response.headers_mut().remove(HEADER);
        if response.extensions().get::<Self>().is_some() {
            response
                .headers_mut()
                .insert(HEADER, HeaderValue::from_static("1"));
        }
    }

    /// Removes the header, which is for one hop, and says whether it was there.
    pub(crate) fn take_header<B>(response: &mut Response<B>) -> bool {
        response.headers_mut().remove(HEADER).is_some()
    }
}

impl From<Error> for ForwardError {
    fn from(error: Error) -> Self {
        Self {
            error,
            not_delivered: None,
        }
    }
}
