//! Builds the error responses that a proxy generates itself, as plain HTTP or as gRPC.

use http::{
    HeaderMap, HeaderName, HeaderValue, Response, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
};
use percent_encoding::{CONTROLS, utf8_percent_encode};

/// The message sent when an intention denies a request. Envoy's RBAC filter sends the same text.
pub(crate) const DENIAL_MESSAGE: &str = "RBAC: access denied";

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

    /// Builds an error response with `status` and the message `text`.
    ///
    /// For gRPC, the response is a 200 with an empty body, and the error is in the `grpc-status`
    /// and `grpc-message` headers.
    pub(crate) fn error_response<T, B>(self, status: StatusCode, text: T) -> Response<B>
    where
        T: AsRef<str> + Default,
        B: From<T>,
    {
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
        let mut response = Response::new(B::from(body));
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        response
    }
}
