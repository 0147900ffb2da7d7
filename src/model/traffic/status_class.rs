//! [`StatusClass`]: the first digit of an HTTP status code.

use std::fmt;

use http::StatusCode;

/// A class of HTTP status codes, which is displayed as `1xx` to `5xx`.
/// [`Figures::responses`](crate::Figures::responses) counts the responses in each class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(clippy::exhaustive_enums, reason = "HTTP defines exactly five classes")]
pub enum StatusClass {
    /// `1xx`. The only such status that ends a request is `101 Switching Protocols`.
    Informational,
    /// `2xx`. A gRPC call has the HTTP status 200 even if it fails.
    Success,
    /// `3xx`.
    Redirection,
    /// `4xx`.
    ClientError,
    /// `5xx`, and the invalid codes from 600 up, which RFC 9110 says to treat alike.
    ServerError,
}

impl StatusClass {
    /// The classes, from `1xx` to `5xx`.
    pub const ALL: [Self; 5] = [
        Self::Informational,
        Self::Success,
        Self::Redirection,
        Self::ClientError,
        Self::ServerError,
    ];

    /// Returns the value of the label `status_class`, such as `2xx`.
    pub fn as_str(self) -> &'static str {
        ["1xx", "2xx", "3xx", "4xx", "5xx"][self.index()]
    }

    /// Returns the class's position in [`ALL`](Self::ALL).
    pub(crate) fn index(self) -> usize {
        self as usize
    }
}

impl From<StatusCode> for StatusClass {
    fn from(status: StatusCode) -> Self {
        match status.as_u16() {
            ..200 => Self::Informational,
            200..300 => Self::Success,
            300..400 => Self::Redirection,
            400..500 => Self::ClientError,
            500.. => Self::ServerError,
        }
    }
}

impl fmt::Display for StatusClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
