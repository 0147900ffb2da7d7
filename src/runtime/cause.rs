//! The reasons for which a proxy or a workload's HTTP server makes up a response itself.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http::StatusCode;

/// Declares [`Cause`] from a table with one row for each cause.
macro_rules! causes {
    ($($variant:ident = $name:literal, $status:ident, $summary:literal;)+) => {
        /// Why a response comes from the mesh and not from the service. Neither a cause's name nor
        /// its summary reveals an address, a rule or another caller, so any client may see them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Cause {
            $($variant),+
        }

        impl Cause {
            const ALL: &[Self] = &[$(Self::$variant),+];

            /// Returns the name that the response's header and the metrics use.
            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name),+
                }
            }

            pub(crate) fn status(self) -> StatusCode {
                match self {
                    $(Self::$variant => StatusCode::$status),+
                }
            }

            /// Returns the response's text, unless the proxy has a more precise one.
            pub(crate) const fn summary(self) -> &'static str {
                match self {
                    $(Self::$variant => $summary),+
                }
            }
        }
    };
}

causes! {
    PathRedirect = "path_redirect", TEMPORARY_REDIRECT, "";
    MalformedRequest = "malformed_request", BAD_REQUEST, "malformed request";
    // Envoy's RBAC filter sends the same text.
    Denied = "denied", FORBIDDEN, "RBAC: access denied";
    ConnectNotForwarded = "connect_not_forwarded", METHOD_NOT_ALLOWED, "CONNECT is not forwarded";
    UriTooLong = "uri_too_long", URI_TOO_LONG, "the URI is too long";
    OverLimit = "over_limit", TOO_MANY_REQUESTS, "a limit of the service is reached";
    OverBudget = "over_budget", TOO_MANY_REQUESTS,
        "this caller has used up its share of the proxy's streams";
    RequestHeadersTooLarge = "request_headers_too_large", REQUEST_HEADER_FIELDS_TOO_LARGE,
        "the headers are too large";
    Internal = "internal_error", INTERNAL_SERVER_ERROR, "internal error";
    HandlerFailed = "handler_failed", INTERNAL_SERVER_ERROR, "";
    TunnelUnsupported = "tunnel_unsupported", NOT_IMPLEMENTED, "a tunnel cannot be opened";
    InvalidResponse = "invalid_response", BAD_GATEWAY, "the service sent an invalid response";
    ResponseHeadersTooLarge = "response_headers_too_large", BAD_GATEWAY,
        "the headers of the service's response are too large";
    RedirectRefused = "redirect_refused", BAD_GATEWAY,
        "the service redirected the request to another service";
    NotAdmitting = "not_admitting", SERVICE_UNAVAILABLE, "the service is not admitting callers";
    NoEndpoint = "no_endpoint", SERVICE_UNAVAILABLE, "the service has no healthy instance";
    ConnectFailed = "connect_failed", SERVICE_UNAVAILABLE,
        "no instance of the service accepts a connection";
    HandshakeFailed = "handshake_failed", SERVICE_UNAVAILABLE,
        "the TLS handshake with the service failed";
    UntrustedServer = "untrusted_server", SERVICE_UNAVAILABLE,
        "the service could not prove its identity";
    ApplicationUnreachable = "application_unreachable", SERVICE_UNAVAILABLE,
        "the service's sidecar cannot reach its application";
    ConnectionLost = "connection_lost", SERVICE_UNAVAILABLE,
        "the service ended the call without a response";
    CircuitOpen = "circuit_open", SERVICE_UNAVAILABLE,
        "a limit on the calls to the service is reached";
    Unavailable = "unavailable", SERVICE_UNAVAILABLE, "the service cannot be reached";
    Timeout = "timeout", GATEWAY_TIMEOUT, "the service did not answer in time";
}

/// How many responses one workload or gateway has made up for each cause.
#[derive(Default)]
pub(crate) struct CauseCounts([AtomicU64; Cause::ALL.len()]);

impl CauseCounts {
    pub(crate) fn record(&self, cause: Cause) {
        self.0[cause as usize].fetch_add(1, Relaxed);
    }

    /// Returns each cause that has occurred, with its count.
    pub(crate) fn non_zero(&self) -> impl Iterator<Item = (Cause, u64)> {
        let counts = self.0.iter().map(|count| count.load(Relaxed));
        let causes = Cause::ALL.iter().copied();
        causes.zip(counts).filter(|(_, count)| *count > 0)
    }
}
