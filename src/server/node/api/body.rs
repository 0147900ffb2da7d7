//! Reads request bodies, with limits that depend on the permissions of the *caller*, which in this
//! file is the client of the HTTP API.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{
    Api,
    reply::{ErrorResponse, RenderedResponse},
};
use crate::{
    dataplane::http::body::Body,
    runtime::{
        clock,
        error::{ErrorKind, Result, error},
    },
};

/// The time limit for receiving a request body.
pub(crate) const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// How many bodies are read at once from callers that have no write permission.
const MAX_CONCURRENT_BODIES: usize = 128;
/// The size limit for a body on the KV routes, or from a caller that has no write permission.
pub(super) const MAX_VALUE_BYTES: usize = 512 << 10;

/// The size limit for the body of a login. It needs no permit, so that slow uploads cannot keep
/// proxies from renewing their tokens. The limit on connections bounds the memory for these bodies.
const MAX_LOGIN_BYTES: usize = 32 << 10;

/// Limits the bodies that are held in memory for callers that have no write permission.
/// Unauthenticated callers have their own allowance, so that they cannot crowd out authenticated
/// ones.
pub(super) struct BodyPermits {
    authenticated: Semaphore,
    unauthenticated: Semaphore,
}

/// The unread body of a request on a `StoreAccess::Upload` route. The handler reads it.
#[derive(Clone, Default)]
pub(crate) struct Upload(Arc<Mutex<axum::body::Body>>);

impl Api {
    /// Takes a permit to hold one body in memory for a caller that has no write permission. Returns
    /// `None` if all permits are in use.
    pub(crate) fn try_acquire_body_permit(&self) -> Option<SemaphorePermit<'_>> {
        let permits = &self.shared.body_permits;
        let semaphore = if self.is_unauthenticated {
            &permits.unauthenticated
        } else {
            &permits.authenticated
        };
        semaphore.try_acquire().ok()
    }

    /// Reads the whole body of a request for `path`. The KV routes, and callers that have no write
    /// permission, get a lower size limit.
    pub(crate) async fn read_body(
        &self,
        body: axum::body::Body,
        path: &str,
    ) -> Result<Bytes, ErrorResponse> {
        if path == "/v1/acl/login" {
            return Ok(read(body, MAX_LOGIN_BYTES, BODY_TIMEOUT).await?);
        }
        let can_write = self.authorizer.can_write_anything();
        let is_kv_route = ["/v1/kv/", "/v1/txn"]
            .iter()
            .any(|route| path.starts_with(route));
        let limit = if can_write && !is_kv_route {
            usize::MAX
        } else {
            MAX_VALUE_BYTES
        };
        let needs_permit = !can_write && !http_body::Body::is_end_stream(&body);
        let permit = needs_permit.then(|| self.try_acquire_body_permit());
        if matches!(permit, Some(None)) {
            let message = format!(
                "{MAX_CONCURRENT_BODIES} callers without write access are already sending bodies"
            );
            return Err(ErrorResponse(RenderedResponse::new(
                StatusCode::TOO_MANY_REQUESTS,
                message,
            )));
        }
        let limit = limit.min(self.mesh.limits().max_request_bytes);
        Ok(read(body, limit, BODY_TIMEOUT).await?)
    }
}

impl Default for BodyPermits {
    fn default() -> Self {
        Self {
            authenticated: Semaphore::new(MAX_CONCURRENT_BODIES),
            unauthenticated: Semaphore::new(MAX_CONCURRENT_BODIES),
        }
    }
}

impl Upload {
    pub(crate) fn new(body: axum::body::Body) -> Self {
        Self(Arc::new(Mutex::new(body)))
    }

    /// Reads the whole body. A second call returns an empty body.
    pub(crate) async fn read(&self, limit: usize, timeout: Duration) -> Result<Bytes> {
        let body = std::mem::take(&mut *self.0.lock());
        read(body, limit, timeout).await
    }
}

/// Reads all of `body`. Fails if it is larger than `limit` bytes, or takes longer than `timeout`.
pub(crate) async fn read(body: axum::body::Body, limit: usize, timeout: Duration) -> Result<Bytes> {
    // State the limit in the largest unit that divides it evenly.
    let too_large = || match limit.trailing_zeros() {
        20.. => error!(TooLarge, "the body is over {} MiB", limit >> 20),
        10.. => error!(TooLarge, "the body is over {} KiB", limit >> 10),
        _ => error!(TooLarge, "the body is over {limit} bytes"),
    };
    if http_body::Body::size_hint(&body).lower() > limit as u64 {
        return Err(too_large());
    }
    let bytes =
        clock::with_timeout(timeout, "reading the body", Body::wrap(body).bytes(limit)).await;
    bytes.map_err(|error| {
        if error.kind() == ErrorKind::TooLarge {
            too_large()
        } else {
            error
        }
    })
}
