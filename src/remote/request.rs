//! A request to the HTTP API.

use std::{fmt, fmt::Write, time::Duration};

use bytes::Bytes;
use http::Method;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;

use crate::{
    model::{Namespace, Partition, PeerName, ServiceKey},
    runtime::{
        error::{Result, error},
        secret::Secret,
    },
};

/// The timeout of a request other than a `GET`. It is long enough for the slowest write, in which a
/// server tries every address of a peering token.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const GET_TIMEOUT: Duration = Duration::from_secs(10);

/// The characters to percent-encode in a path segment or a query value.
const PERCENT_ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// A request that can be sent to any of the servers. Its `Display` output is the path and query.
#[derive(Clone)]
pub(crate) struct ApiRequest {
    pub(super) method: Method,
    path: String,
    query: String,
    pub(super) body: Bytes,
    pub(super) timeout: Duration,
    /// Replaces the client's own token for this request. `Some(None)` sends no token at all.
    pub(super) token_override: Option<Option<Secret>>,
    /// Whether access decisions depend on the data that this request reads.
    pub(super) controls_access: bool,
}

impl ApiRequest {
    pub(crate) fn new(method: Method, path: &str) -> Self {
        Self {
            method,
            path: path.into(),
            query: String::new(),
            body: Bytes::new(),
            timeout: DEFAULT_TIMEOUT,
            token_override: None,
            controls_access: false,
        }
    }

    pub(crate) fn get(path: &str) -> Self {
        Self::new(Method::GET, path).timeout(GET_TIMEOUT)
    }

    pub(crate) fn put(path: &str) -> Self {
        Self::new(Method::PUT, path)
    }

    /// Appends `text` to the path, percent-encoded as one segment.
    pub(crate) fn segment(mut self, text: &str) -> Self {
        _ = write!(self.path, "/{}", utf8_percent_encode(text, PERCENT_ENCODED));
        self
    }

    pub(crate) fn param(mut self, name: &str, value: impl fmt::Display) -> Self {
        let separator = if self.query.is_empty() { '?' } else { '&' };
        _ = write!(
            self.query,
            "{separator}{name}={}",
            utf8_percent_encode(&value.to_string(), PERCENT_ENCODED)
        );
        self
    }

    /// Adds the `ns` parameter. It is omitted for the default namespace, because Consul's community
    /// edition rejects the parameter.
    pub(crate) fn namespace(self, namespace: &Namespace) -> Self {
        if namespace.is_default() {
            self
        } else {
            self.param("ns", namespace)
        }
    }

    /// Adds the `partition` parameter. It is omitted for the default partition, because Consul's
    /// community edition rejects the parameter.
    pub(crate) fn partition(self, partition: &Partition) -> Self {
        if partition.is_default() {
            self
        } else {
            self.param("partition", partition)
        }
    }

    pub(crate) fn peer(self, peer: Option<&PeerName>) -> Self {
        match peer {
            Some(peer) => self.param("peer", peer),
            None => self,
        }
    }

    /// Appends the name of `service` to the path, and adds its namespace, partition and peer as
    /// parameters.
    pub(crate) fn service(self, service: &ServiceKey) -> Self {
        self.segment(service.name.as_str())
            .namespace(&service.namespace)
            .partition(&service.partition)
            .peer(service.peer.as_ref())
    }

    pub(crate) fn json(self, body: &impl Serialize) -> Result<Self> {
        let body = serde_json::to_vec(body)
            .map_err(|cause| error!(Internal, "cannot encode a request: {cause}"))?;
        Ok(self.body(body.into()))
    }

    pub(crate) fn body(self, body: Bytes) -> Self {
        Self { body, ..self }
    }

    /// Sends the request with `token` instead of the client's own token. `None` sends no token.
    pub(crate) fn with_token(self, token: Option<Secret>) -> Self {
        Self {
            token_override: Some(token),
            ..self
        }
    }

    /// Marks the request as reading data on which access decisions depend. If the server denies
    /// the ACL token access to such data, proxies reject their callers until access is restored. A
    /// watch therefore logs that denial as an error, and retries quickly.
    pub(super) fn for_access_control(self) -> Self {
        Self {
            controls_access: true,
            ..self
        }
    }

    pub(super) fn is_under(&self, path_prefix: &str) -> bool {
        self.path.starts_with(path_prefix)
    }

    pub(crate) fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

impl fmt::Display for ApiRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.path, self.query)
    }
}
