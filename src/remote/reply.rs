//! What the HTTP API answered.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, header::RETRY_AFTER};
use hyper::body::Incoming;
use serde::de::DeserializeOwned;

use crate::{
    consul_api::headers::{error_kind_for, has_no_known_leader},
    dataplane::http::body::Body,
    model::document::{Document, UnknownKeys},
    runtime::error::{Error, ErrorKind, Result, ResultExt},
};

const MAX_BODY_BYTES: usize = 256 << 20;
/// Someone is waiting for a read, so one that is told to wait longer than this fails instead.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(5);

pub(crate) struct ApiResponse {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    /// Which turn's server gave it. Indexes from different servers cannot be compared.
    pub(crate) turn: usize,
}

impl ApiResponse {
    pub(super) async fn collect(response: Response<Incoming>, turn: usize) -> Result<Self> {
        let (head, body) = response.into_parts();
        Ok(Self {
            status: head.status,
            headers: head.headers,
            body: Body::wrap(body).bytes(MAX_BODY_BYTES).await?,
            turn,
        })
    }

    /// The reply if it is a success, or else the server's own words as an error.
    pub(crate) fn ok(self) -> Result<Self> {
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

    /// An older Consul has fewer kinds of config entry, and says so with a 500.
    pub(crate) fn is_unknown_kind(&self) -> bool {
        !self.status.is_success() && self.text().contains("invalid config entry kind")
    }

    pub(super) fn is_server_error(&self) -> bool {
        self.status.is_server_error() && !self.is_unknown_kind()
    }

    pub(super) fn is_retryable(&self) -> bool {
        (self.is_server_error() || self.status == StatusCode::TOO_MANY_REQUESTS)
            && self.retry_after() <= MAX_RETRY_AFTER
    }

    /// Whether it comes from what a server or agent last knew.
    pub(super) fn is_stale(&self) -> bool {
        has_no_known_leader(&self.headers)
    }

    /// Zero if the server does not say.
    pub(crate) fn retry_after(&self) -> Duration {
        Duration::from_secs(
            self.header(RETRY_AFTER)
                .and_then(|seconds| seconds.parse().ok())
                .unwrap_or(0),
        )
    }

    /// [`ok`](Self::ok), with `None` for a 404.
    pub(crate) fn optional(self) -> Result<Option<Self>> {
        (self.status != StatusCode::NOT_FOUND)
            .then(|| self.ok())
            .transpose()
    }

    pub(crate) fn text(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    pub(crate) fn header(&self, name: impl http::header::AsHeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub(crate) fn document(self) -> Result<Document> {
        Document::from_json(&self.ok()?.body).context("the server's answer")
    }

    /// For what only a meshpact server says, which needs no leniency.
    pub(crate) fn decode<T: DeserializeOwned>(self) -> Result<T> {
        let decoded = serde_json::from_slice(&self.ok()?.body);
        decoded.map_err(|cause| {
            Error::new(
                ErrorKind::Invalid,
                format_args!("the server's answer: {cause}"),
            )
        })
    }

    pub(crate) fn read<T: DeserializeOwned>(self) -> Result<T> {
        self.document()?
            .read(UnknownKeys::Ignore)
            .context("the server's answer")
    }
}
