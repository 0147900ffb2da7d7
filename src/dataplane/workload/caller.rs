//! The authenticated identity at the other end of an inbound connection.

use std::{
    any::Any,
    fmt,
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use http::HeaderValue;
use tokio::net::TcpStream;

use super::stream::CloseHandle;
use crate::{
    model::{
        Namespace, Partition, PeerName, Scope, ServiceKey, ServiceName, SpiffeId, spiffe::Principal,
    },
    runtime::error::{Result, error},
    tls::trust::{Trust, TrustedId, Verified},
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
    socket_ends: Option<SocketEnds>,
    /// Closes the caller's own connection. It is not set for a forwarded caller, or if the host
    /// program runs TLS itself.
    close_handle: OnceLock<CloseHandle>,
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
    /// A test made the caller up. No workload authorizes such a caller.
    #[cfg(feature = "testing")]
    Unverified(SpiffeId),
}

/// The addresses of the two ends of an inbound TCP connection.
#[derive(Clone, Copy)]
pub(crate) struct SocketEnds {
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
}

impl SocketEnds {
    /// Returns the addresses of `io` if it is a connected `TcpStream`.
    pub(crate) fn of(io: &dyn Any) -> Option<Self> {
        let socket = io.downcast_ref::<TcpStream>()?;
        Some(Self {
            local: socket.local_addr().ok()?,
            remote: socket.peer_addr().ok()?,
        })
    }
}

impl Caller {
    /// Creates the caller that presented the certificate `verified`. `local_partition` is the
    /// partition that was called, which owns the peering if the caller is in a peer cluster.
    pub(crate) fn new(
        verified: Verified,
        local_partition: &Partition,
        socket_ends: Option<SocketEnds>,
    ) -> Result<Self> {
        let id = &verified.id;
        let peer = &verified.peer;
        let key = match id.principal() {
            Principal::Gateway if peer.is_none() && id.partition() == local_partition => {
                Scope::new(local_partition.clone(), None)
                    .service(Namespace::default(), "mesh-gateway".parse()?)
            }
            _ => id.caller_key(peer.as_ref(), local_partition)?,
        };
        Ok(Self::with_proof(
            key,
            Proof::Certificate(verified),
            socket_ends,
        ))
    }

    /// Creates a caller that has proved nothing, for the unit test of a handler.
    #[cfg(feature = "testing")]
    pub(crate) fn unverified(key: ServiceKey, id: SpiffeId) -> Self {
        Self::with_proof(key, Proof::Unverified(id), None)
    }

    fn with_proof(key: ServiceKey, proof: Proof, socket_ends: Option<SocketEnds>) -> Self {
        Self(Arc::new(CallerInner {
            key,
            proof,
            socket_ends,
            close_handle: OnceLock::new(),
            sidecar_xfcc_cache: OnceLock::new(),
        }))
    }

    pub(super) fn socket_ends(&self) -> Option<SocketEnds> {
        self.0.socket_ends
    }

    pub(super) fn close_handle(&self) -> &OnceLock<CloseHandle> {
        &self.0.close_handle
    }

    pub(super) fn sidecar_xfcc_cache(&self) -> &OnceLock<HeaderValue> {
        &self.0.sidecar_xfcc_cache
    }

    /// Returns the caller for `id`, an identity that `self` has forwarded. Fails unless `self` is
    /// the gateway and `id` belongs to a peer.
    pub(super) fn forwarded_caller(&self, id: &SpiffeId, trust: &Trust) -> Result<Self> {
        let TrustedId { id, peer, .. } = trust.look_up(id)?;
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
                id: id.into_owned(),
                gateway: self.clone(),
            },
            self.0.socket_ends,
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
            #[cfg(feature = "testing")]
            Proof::Unverified(id) => id,
        }
    }

    /// Returns the address that the connection came from. For a caller in a peer cluster, that is
    /// the address of a gateway.
    ///
    /// Returns `None` if the workload was given a stream other than a `TcpStream`, or the host
    /// program runs TLS itself.
    pub fn remote_addr(&self) -> Option<SocketAddr> {
        self.socket_ends().map(|ends| ends.remote)
    }

    /// Returns the address at which the connection arrived, if [`remote_addr`](Self::remote_addr) is
    /// known too.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.socket_ends().map(|ends| ends.local)
    }

    /// Returns whether the caller is this partition's own gateway, to which intentions do not
    /// apply. A gateway's connection carries requests from many services in peer clusters, and
    /// [`authorize_request`](crate::Workload::authorize_request) finds the real caller of each
    /// request.
    pub fn is_gateway(&self) -> bool {
        // No other gateway can be a `Caller`: `SpiffeId::caller_key` rejects its ID.
        *self.id().principal() == Principal::Gateway
    }

    /// Returns the caller's certificate, or `None` if the caller was forwarded by the gateway.
    pub(super) fn verified_certificate(&self) -> Option<&Verified> {
        match &self.0.proof {
            Proof::Certificate(verified) => Some(verified),
            _ => None,
        }
    }

    /// Fails if `trust` no longer accepts the caller's identity, or that of the gateway which
    /// forwarded it.
    pub(super) fn check_still_trusted(&self, trust: &Trust) -> Result<()> {
        match &self.0.proof {
            Proof::Certificate(verified) => trust.reverify(verified),
            Proof::Forwarded { id, gateway } => {
                trust.look_up_again(id, self.peer())?;
                gateway.check_still_trusted(trust)
            }
            #[cfg(feature = "testing")]
            Proof::Unverified(id) => Err(error!(Untrusted, "{id} has presented no certificate")),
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
