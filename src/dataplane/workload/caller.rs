//! Who is at the other end of an inbound connection.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use http::HeaderValue;

use crate::{
    model::{
        Namespace, Partition, PeerName, Scope, ServiceKey, ServiceName, SpiffeId, spiffe::Holder,
    },
    runtime::error::{Result, ensure, error},
    tls::trust::{Trust, Verified},
};

/// A service whose certificate has been verified, here or by this cluster's gateway. It displays as `web`,
/// or `web@west` for a peer's.
///
/// An HTTP handler finds it among the request's extensions. With the `axum` feature it is also an
/// extractor.
#[derive(Clone)]
pub struct Caller(Arc<CallerInner>);

struct CallerInner {
    key: ServiceKey,
    proof: Proof,
    /// What a sidecar tells its application, made once for a connection.
    sidecar_xfcc_cache: OnceLock<HeaderValue>,
}

enum Proof {
    Certificate(Verified),
    /// The word of the gateway at the other end.
    Forwarded {
        id: SpiffeId,
        gateway: Caller,
    },
}

impl Caller {
    /// `home` is the partition that was called, which holds the peering if the caller is a peer's.
    pub(crate) fn new(verified: Verified, local_partition: &Partition) -> Result<Self> {
        let id = &verified.id;
        let peer = &verified.peer;
        let key = match id.holder() {
            Holder::Gateway if peer.is_none() && id.partition() == local_partition => {
                Scope::new(local_partition.clone(), None)
                    .service(Namespace::default(), "mesh-gateway".parse()?)
            }
            _ => id.caller_key(peer.as_ref(), local_partition)?,
        };
        Ok(Self::with_proof(key, Proof::Certificate(verified)))
    }

    fn with_proof(key: ServiceKey, proof: Proof) -> Self {
        Self(Arc::new(CallerInner {
            key,
            proof,
            sidecar_xfcc_cache: OnceLock::new(),
        }))
    }

    pub(super) fn sidecar_xfcc_cache(&self) -> &OnceLock<HeaderValue> {
        &self.0.sidecar_xfcc_cache
    }

    /// The peer's service `id`, on the word of this caller, which must be the gateway.
    pub(super) fn forwarded_caller(&self, id: SpiffeId, trust: &Trust) -> Result<Self> {
        let (peer, _) = trust.voucher(&id)?;
        let peer = peer.filter(|_| self.is_gateway()).ok_or_else(|| {
            error!(
                Denied,
                "a gateway speaks only for peers' services, and not for {id}"
            )
        })?;
        let key = id.caller_key(Some(peer), &self.key().partition)?;
        Ok(Self::with_proof(
            key,
            Proof::Forwarded {
                id,
                gateway: self.clone(),
            },
        ))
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
        &self.0.key
    }

    /// The identity in its certificate.
    pub fn id(&self) -> &SpiffeId {
        match &self.0.proof {
            Proof::Certificate(verified) => &verified.id,
            Proof::Forwarded { id, .. } => id,
        }
    }

    /// Whether it is this partition's own gateway, which no intention is about. Its connection carries the
    /// requests of many peers' services: [`authorize_request`](crate::Workload::authorize_request) finds each
    /// one's real caller.
    pub fn is_gateway(&self) -> bool {
        *self.id().holder() == Holder::Gateway
    }

    /// Its certificate, if that was shown here.
    pub(super) fn verified(&self) -> Option<&Verified> {
        match &self.0.proof {
            Proof::Certificate(verified) => Some(verified),
            Proof::Forwarded { .. } => None,
        }
    }

    /// Fails once `trust` would no longer take it for who it is.
    pub(super) fn check_still_trusted(&self, trust: &Trust) -> Result<()> {
        match &self.0.proof {
            Proof::Certificate(verified) => trust.still_vouches_for(verified),
            Proof::Forwarded { id, gateway } => {
                let (peer, _) = trust.voucher(id)?;
                ensure!(
                    peer == self.peer(),
                    Untrusted,
                    "{id} now belongs to another peering"
                );
                gateway.check_still_trusted(trust)
            }
        }
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key().fmt(f)
    }
}

impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Caller")
            .field("id", self.id())
            .field("peer", &self.peer())
            .finish()
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum_core::extract::FromRequestParts<S> for Caller {
    type Rejection = (http::StatusCode, &'static str);

    async fn from_request_parts(
        parts: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, Self::Rejection> {
        parts.extensions.get().cloned().ok_or((
            http::StatusCode::FORBIDDEN,
            "the request did not come through the mesh",
        ))
    }
}
