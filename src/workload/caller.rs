//! Who is at the other end of an inbound connection.

use std::{fmt, sync::Arc};

use crate::{
    base::error::Result,
    identity::Verified,
    model::{Partition, PeerName, ServiceKey, ServiceName, SpiffeId},
};

/// A service whose certificate has been verified. It displays as `web`, or `web@west` for a peer's.
///
/// An HTTP handler finds it among the request's extensions. With the `axum` feature it is also an
/// extractor.
#[derive(Clone)]
pub struct Caller(Arc<(ServiceKey, Verified)>);

impl Caller {
    /// `home` is the partition that was called, which holds the peering if the caller is a peer's.
    pub(super) fn new(verified: Verified, home: &Partition) -> Result<Self> {
        let key = verified.id.caller_key(verified.peer.as_ref(), home)?;
        Ok(Self(Arc::new((key, verified))))
    }

    /// The service's name. Another cluster may have one of the same name: see [`peer`](Self::peer).
    pub fn name(&self) -> &ServiceName {
        &self.key().name
    }

    /// This cluster's name for the caller's, or `None` for a local caller.
    pub fn peer(&self) -> Option<&PeerName> {
        self.key().peer.as_ref()
    }

    /// The caller as intentions see it.
    pub fn key(&self) -> &ServiceKey {
        &self.0.0
    }

    /// The identity in its certificate.
    pub fn id(&self) -> &SpiffeId {
        &self.verified().id
    }

    pub(super) fn verified(&self) -> &Verified {
        &self.0.1
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key().fmt(f)
    }
}

impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Caller").field("id", self.id()).field("peer", &self.peer()).finish()
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum_core::extract::FromRequestParts<S> for Caller {
    type Rejection = (http::StatusCode, &'static str);

    async fn from_request_parts(parts: &mut http::request::Parts, _: &S) -> Result<Self, Self::Rejection> {
        parts
            .extensions
            .get()
            .cloned()
            .ok_or((http::StatusCode::FORBIDDEN, "the request did not come through the mesh"))
    }
}
