//! Reading the body of a request, within bounds that depend on who sends it.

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

pub(crate) const BODY_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_READERS: usize = 128;

/// The bodies that are being read from callers who may write nothing: known ones, and strangers.
pub(super) struct Readers([Semaphore; 2]);

/// The body of a request of the kind `Upload`.
#[derive(Clone, Default)]
pub(crate) struct Upload(Arc<Mutex<axum::body::Body>>);

impl Api {
    /// A place to hold a body in memory for a caller who may write nothing.
    pub(crate) fn room_for_a_body(&self) -> Option<SemaphorePermit<'_>> {
        self.shared.readers.0[usize::from(self.is_stranger)]
            .try_acquire()
            .ok()
    }

    pub(crate) async fn read_body(
        &self,
        body: axum::body::Body,
        path: &str,
    ) -> Result<Bytes, ErrorResponse> {
        let is_writer = self.rights.write_anything();
        let is_about_keys = ["/v1/kv/", "/v1/txn"]
            .iter()
            .any(|route| path.starts_with(route));
        let limit = if is_writer && !is_about_keys {
            usize::MAX
        } else {
            MAX_VALUE_BYTES
        };
        let needs_place = !is_writer && !http_body::Body::is_end_stream(&body);
        let place = needs_place.then(|| self.room_for_a_body());
        if matches!(place, Some(None)) {
            let words =
                format!("{MAX_READERS} callers who may not write are sending bodies already");
            return Err(ErrorResponse(RenderedResponse::new(
                StatusCode::TOO_MANY_REQUESTS,
                words,
            )));
        }
        Ok(read(
            body,
            limit.min(self.mesh.limits().max_request_bytes),
            BODY_TIMEOUT,
        )
        .await?)
    }
}

impl Default for Readers {
    fn default() -> Self {
        Self([MAX_READERS; 2].map(Semaphore::new))
    }
}

impl Upload {
    pub(crate) fn new(body: axum::body::Body) -> Self {
        Self(Arc::new(Mutex::new(body)))
    }

    pub(crate) async fn read(&self, limit: usize, timeout: Duration) -> Result<Bytes> {
        let body = std::mem::take(&mut *self.0.lock());
        read(body, limit, timeout).await
    }
}

pub(crate) async fn read(body: axum::body::Body, limit: usize, timeout: Duration) -> Result<Bytes> {
    let too_large = || match limit.trailing_zeros() {
        20.. => error!(TooLarge, "the body is over {} MiB", limit >> 20),
        10.. => error!(TooLarge, "the body is over {} KiB", limit >> 10),
        _ => error!(TooLarge, "the body is over {limit} bytes"),
    };
    if http_body::Body::size_hint(&body).lower() > limit as u64 {
        return Err(too_large());
    }
    let bytes = clock::within(timeout, "reading the body", Body::wrap(body).bytes(limit)).await;
    bytes.map_err(|error| {
        if error.kind() == ErrorKind::TooLarge {
            too_large()
        } else {
            error
        }
    })
}

pub(super) const MAX_VALUE_BYTES: usize = 512 << 10;
