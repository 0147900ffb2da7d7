//! Builds the error responses that a proxy generates itself, as plain HTTP or as gRPC.

use http::{
    HeaderMap, HeaderName, HeaderValue, Response, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
};
use percent_encoding::{CONTROLS, utf8_percent_encode};

use crate::runtime::cause::Cause;

/// The message sent when an intention denies a request.
const DENIAL_MESSAGE: &str = Cause::Denied.summary();

/// The header that names the [`Cause`] of a response which the mesh has made up.
pub(crate) const CAUSE_HEADER: HeaderName = HeaderName::from_static("x-meshpact-error");
pub(crate) const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");

/// Returns whether the status and headers of `response` look like those of a proxy's denial, whose
/// text is [`DENIAL_MESSAGE`], as opposed to a 403 from the application. The body is not read.
pub(crate) fn is_denial<B>(response: &Response<B>) -> bool {
    let header = |name: HeaderName| response.headers().get(name)?.to_str().ok();
    match response.status() {
        StatusCode::FORBIDDEN => {
            header(CONTENT_TYPE) == Some("text/plain")
                && header(CONTENT_LENGTH).and_then(|length| length.parse().ok())
                    == Some(DENIAL_MESSAGE.len())
        }
        _ => header(GRPC_MESSAGE) == Some(DENIAL_MESSAGE),
    }
}

/// The format in which a client expects to receive errors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ErrorFormat {
    Http,
    Grpc,
}

impl ErrorFormat {
    /// Returns `Grpc` if the request has a gRPC `Content-Type`, and otherwise `Http`.
    pub(crate) fn for_request(request_headers: &HeaderMap) -> Self {
        let subtype = request_headers
            .get(CONTENT_TYPE)
            .and_then(|content_type| content_type.as_bytes().strip_prefix(b"application/grpc"));
        if matches!(subtype, Some([] | [b'+' | b';', ..])) {
            Self::Grpc
        } else {
            Self::Http
        }
    }

    /// Builds the response for `cause`, with the cause's own summary as the message.
    pub(crate) fn summary_response<B: From<&'static str>>(self, cause: Cause) -> Response<B> {
        self.error_response(cause, cause.summary())
    }

    /// Builds the response for `cause`, with the message `text`. The response names the cause in a
    /// header, and has it as an extension, by which the HTTP server counts the response.
    ///
    /// For gRPC, the response is a 200 with an empty body, and the error is in the `grpc-status`
    /// and `grpc-message` headers.
    pub(crate) fn error_response<T, B>(self, cause: Cause, text: T) -> Response<B>
    where
        T: AsRef<str> + Default,
        B: From<T>,
    {
        let status = cause.status();
        let mut headers = HeaderMap::new();
        let (status, body, content_type) = match self {
            Self::Http => (status, text, "text/plain"),
            Self::Grpc => {
                // The gRPC codes are DEADLINE_EXCEEDED (4), PERMISSION_DENIED (7),
                // RESOURCE_EXHAUSTED (8), UNAVAILABLE (14) and INTERNAL (13).
                let code: u16 = match status {
                    StatusCode::GATEWAY_TIMEOUT => 4,
                    StatusCode::FORBIDDEN => 7,
                    StatusCode::TOO_MANY_REQUESTS => 8,
                    StatusCode::SERVICE_UNAVAILABLE | StatusCode::BAD_GATEWAY => 14,
                    _ => 13,
                };
                const ESCAPED: &percent_encoding::AsciiSet = &CONTROLS.add(b'%');
                let message =
                    HeaderValue::try_from(utf8_percent_encode(text.as_ref(), ESCAPED).to_string());
                headers.insert(GRPC_STATUS, code.into());
                if let Ok(message) = message {
                    headers.insert(GRPC_MESSAGE, message);
                }
                (StatusCode::OK, T::default(), "application/grpc")
            }
        };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        headers.insert(CAUSE_HEADER, HeaderValue::from_static(cause.name()));
        let mut response = Response::new(B::from(body));
        response.extensions_mut().insert(cause);
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        response
    }
}
