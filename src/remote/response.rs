//! A response from the HTTP API.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, Version, header::RETRY_AFTER};
use hyper::body::Incoming;
use serde::de::DeserializeOwned;

use crate::{
    consul_api::headers::{error_kind_for, has_no_known_leader},
    dataplane::http::body::Body,
    model::document::{Document, UnknownKeys},
    runtime::error::{Error, ErrorKind, Result, ResultExt},
};

const PEERING_DISABLED: &str = "peering must be enabled";
const MAX_BODY_BYTES: usize = 256 << 20;
/// The longest `Retry-After` for which a read is retried. A caller is waiting for the result, so a
/// read whose response demands a longer wait fails instead.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(5);

/// A response whose body has been read completely.
pub(crate) struct ApiResponse {
    pub(crate) status: StatusCode,
    pub(super) version: Version,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    /// The client's failover count when the request was sent, which identifies the server that
    /// responded. Indexes from different servers cannot be compared.
    pub(crate) generation: usize,
}

impl ApiResponse {
    /// Reads the whole body of `response`. `generation` is stored in the field of that name.
    pub(super) async fn collect(response: Response<Incoming>, generation: usize) -> Result<Self> {
        let (head, body) = response.into_parts();
        Ok(Self {
            status: head.status,
            version: head.version,
            headers: head.headers,
            body: Body::wrap(body).bytes(MAX_BODY_BYTES).await?,
            generation,
        })
    }

    /// Returns the response if its status is a success. Otherwise returns an error with the
    /// server's message.
    pub(crate) fn error_for_status(self) -> Result<Self> {
        if self.status.is_success() {
            return Ok(self);
        }
        let message: String = self
            .text()
            .trim()
            .chars()
            .map(|character| {
                if character.is_control() {
                    ' '
                } else {
                    character
                }
            })
            .take(2000)
            .collect();
        let kind = error_kind_for(self.status);
        Err(match kind {
            _ if message.is_empty() => {
                Error::new(kind, format_args!("the server answered {}", self.status))
            }
            ErrorKind::Unavailable | ErrorKind::Internal => Error::new(
                kind,
                format_args!("the server answered {}: {message}", self.status),
            ),
            _ => Error::new(kind, message),
        })
    }

    /// Returns whether the server does not support the requested kind of config entry. Older
    /// versions of Consul have fewer kinds, and report an unknown kind with a 500.
    pub(crate) fn is_unknown_kind(&self) -> bool {
        self.fails_with("invalid config entry kind")
    }

    /// Returns whether the server is a Consul that lacks peering, or in which peering is switched off.
    pub(super) fn lacks_peering(&self) -> bool {
        self.status == StatusCode::NOT_FOUND || self.fails_with(PEERING_DISABLED)
    }

    /// Returns whether the server knows the ACL token, but the token lacks a permission. An unknown
    /// token gets the same status.
    pub(super) fn lacks_permission(&self) -> bool {
        self.fails_with("Permission denied")
    }

    fn fails_with(&self, words: &str) -> bool {
        !self.status.is_success() && self.text().contains(words)
    }

    /// Returns whether a Consul agent answered from a view that its servers stream to it.
    pub(super) fn is_streamed(&self) -> bool {
        self.header("x-consul-query-backend") == Some("streaming")
    }

    /// Returns whether Consul left out items that the ACL token may not read.
    pub(super) fn is_filtered(&self) -> bool {
        self.header("x-consul-results-filtered-by-acls") == Some("true")
    }

    /// Returns whether the status is a 5xx, other than Consul's 500 for a feature that it lacks or a
    /// permission that the token lacks.
    pub(super) fn is_server_error(&self) -> bool {
        self.status.is_server_error()
            && !self.is_unknown_kind()
            && !self.lacks_peering()
            && !self.lacks_permission()
    }

    pub(super) fn is_retryable(&self) -> bool {
        (self.is_server_error() || self.status == StatusCode::TOO_MANY_REQUESTS)
            && self.retry_after() <= MAX_RETRY_AFTER
    }

    /// Returns whether the response came from a server that cannot reach its store, or an agent
    /// that cannot reach the servers. Its data may then be out of date. Consul reports no leader in
    /// every streamed response, so there the header means nothing.
    pub(super) fn is_stale(&self) -> bool {
        has_no_known_leader(&self.headers) && !self.is_streamed()
    }

    /// Returns the delay in the `Retry-After` header, or zero if there is none.
    pub(crate) fn retry_after(&self) -> Duration {
        Duration::from_secs(
            self.header(RETRY_AFTER)
                .and_then(|seconds| seconds.parse().ok())
                .unwrap_or(0),
        )
    }

    /// Like [`error_for_status`](Self::error_for_status), but returns `None` for a 404.
    pub(crate) fn optional(self) -> Result<Option<Self>> {
        (self.status != StatusCode::NOT_FOUND)
            .then(|| self.error_for_status())
            .transpose()
    }

    pub(crate) fn text(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    pub(crate) fn header(&self, name: impl http::header::AsHeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Parses the body of a successful response as a JSON document.
    pub(crate) fn document(self) -> Result<Document> {
        Document::from_json(&self.error_for_status()?.body).context("the server's response")
    }

    /// Deserializes the body of a successful response directly with serde. This is for responses
    /// that do not need the leniency of [`read`](Self::read).
    pub(crate) fn decode<T: DeserializeOwned>(self) -> Result<T> {
        let decoded = serde_json::from_slice(&self.error_for_status()?.body);
        decoded.map_err(|cause| {
            Error::new(
                ErrorKind::Invalid,
                format_args!("the server's response: {cause}"),
            )
        })
    }

    /// Deserializes the body of a successful response leniently, through a [`Document`], and
    /// ignores unknown fields. Keys match regardless of case and underscores, and a field that is
    /// `null` or `""` counts as absent.
    pub(crate) fn read<T: DeserializeOwned>(self) -> Result<T> {
        self.document()?
            .read(UnknownKeys::Ignore)
            .context("the server's response")
    }
}
