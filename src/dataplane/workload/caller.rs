//! The authenticated identity at the other end of an inbound connection.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use http::HeaderValue;

use crate::{
    model::{
        Namespace, Partition, PeerName, Scope, ServiceKey, ServiceName, SpiffeId, spiffe::Principal,
    },
    runtime::error::{Result, ensure, error},
    tls::trust::{Trust, Verified},
};

/// A calling service whose certificate has been verified, either by this workload or by this
/// cluster's gateway. It displays as `web`, or as `web@west` for a service in the peer `west`.
///
/// An HTTP handler finds the caller in the request's extensions. With the `axum` feature, `Caller`
/// is also an extractor.
#[derive(Clone)]
pub struct Caller(Arc<CallerInner>);

struct CallerInner {
    key: ServiceKey,
    proof: Proof,
    /// The `x-forwarded-client-cert` value that a sidecar sends to its application, cached so that
    /// it is built once for each connection.
    sidecar_xfcc_cache: OnceLock<HeaderValue>,
}

/// How the caller's identity was established.
enum Proof {
    /// The caller presented this certificate in the TLS handshake.
    Certificate(Verified),
    /// This cluster's gateway verified the caller, and named it in `x-forwarded-client-cert`.
    Forwarded { id: SpiffeId, gateway: Caller },
}

impl Caller {
    /// Creates the caller that presented the certificate `verified`. `local_partition` is the
    /// partition that was called, which owns the peering if the caller is in a peer cluster.
    pub(crate) fn new(verified: Verified, local_partition: &Partition) -> Result<Self> {
        let id = &verified.id;
        let peer = &verified.peer;
        let key = match id.principal() {
            Principal::Gateway if peer.is_none() && id.partition() == local_partition => {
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

    /// Returns the caller for `id`, an identity that `self` has forwarded. Fails unless `self` is
    /// the gateway and `id` belongs to a peer.
    pub(super) fn forwarded_caller(&self, id: SpiffeId, trust: &Trust) -> Result<Self> {
        let (peer, _) = trust.bundle_for(&id)?;
        let peer = peer.filter(|_| self.is_gateway()).ok_or_else(|| {
            error!(
                Denied,
                "a gateway may forward only the identities of services in peers, not {id}"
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

    /// Returns the service's name. Another cluster may have a service with the same name: see
    /// [`peer`](Self::peer).
    pub fn name(&self) -> &ServiceName {
        &self.key().name
    }

    /// Returns this cluster's name for the caller's cluster, or `None` for a local caller.
    pub fn peer(&self) -> Option<&PeerName> {
        self.key().peer.as_ref()
    }

    /// Returns the key that intentions are matched against.
    pub fn key(&self) -> &ServiceKey {
        &self.0.key
    }

    /// Returns the SPIFFE ID in the caller's certificate.
    pub fn id(&self) -> &SpiffeId {
        match &self.0.proof {
            Proof::Certificate(verified) => &verified.id,
            Proof::Forwarded { id, .. } => id,
        }
    }

    /// Returns whether the caller is this partition's own gateway, to which intentions do not
    /// apply. A gateway's connection carries requests from many services in peer clusters, and
    /// [`authorize_request`](crate::Workload::authorize_request) finds the real caller of each
    /// request.
    pub fn is_gateway(&self) -> bool {
        *self.id().principal() == Principal::Gateway
    }

    /// Returns the caller's certificate, or `None` if the caller was forwarded by the gateway.
    pub(super) fn verified_certificate(&self) -> Option<&Verified> {
        match &self.0.proof {
            Proof::Certificate(verified) => Some(verified),
            Proof::Forwarded { .. } => None,
        }
    }

    /// Fails if `trust` no longer accepts the caller's identity, or that of the gateway which
    /// forwarded it.
    pub(super) fn check_still_trusted(&self, trust: &Trust) -> Result<()> {
        match &self.0.proof {
            Proof::Certificate(verified) => trust.reverify(verified),
            Proof::Forwarded { id, gateway } => {
                let (peer, _) = trust.bundle_for(id)?;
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
