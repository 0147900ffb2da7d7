//! The signal with which a sidecar tells its caller that a request never reached the application,
//! so that the caller can safely send it to another endpoint.

use http::{HeaderName, HeaderValue, Response};

use crate::runtime::error::Error;

const HEADER: HeaderName = HeaderName::from_static("x-meshpact-unreached");

/// A response extension that marks the request as not delivered. A sidecar passes the mark to its
/// caller in `HEADER`. It derives that header from this extension, because only this crate can
/// create the extension, whereas any application can set a header.
#[derive(Clone, Copy)]
pub(crate) struct NotDelivered;

/// The error of a request that got no response.
pub(crate) struct ForwardError {
    pub(crate) error: Error,
    /// The marker, which is present if no connection could be made. In that case the request was
    /// certainly not delivered.
    pub(crate) not_delivered: Option<NotDelivered>,
}

impl NotDelivered {
    /// Sets the header if `response` has the extension, and removes any such header that the
    /// service set itself.
    pub(super) fn sync_header<B>(response: &mut Response<B>) {
        response.headers_mut().remove(HEADER);
        if response.extensions().get::<Self>().is_some() {
            response
                .headers_mut()
                .insert(HEADER, HeaderValue::from_static("1"));
        }
    }

    /// Removes the header, which applies to one hop only, and returns whether it was present.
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
