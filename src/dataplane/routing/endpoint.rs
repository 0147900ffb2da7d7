//! An endpoint: the address to dial, the TLS server name to send, and the identity that the server
//! must prove.

use std::{
    collections::BTreeMap,
    hash::{Hash, Hasher},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use crate::{
    mesh::dialer::Dialer,
    model::{HostPort, Instance, Locality, Protocol, ServiceKey, address::DialPolicy},
    parts::connector::Socket,
    runtime::error::{Result, ResultExt},
    tls::mutual::ExpectedServer,
};

/// A healthy address at which a service can be reached: an instance of the service, or a mesh
/// gateway in front of it.
///
/// Two endpoints are equal only if they also expect the same server identity, so an endpoint can be
/// the key of a connection pool. Its address alone cannot, because many services share a gateway.
/// Tags, metadata and locality are not compared, so a change to them keeps the connections.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub(super) address: HostPort,
    pub(super) weight: u16,
    /// Which IP addresses `address` is allowed to resolve to.
    pub(super) dial_policy: DialPolicy,
    pub(super) server_name: Option<Arc<str>>,
    /// The SPIFFE IDs that the server may have, and the cluster whose roots must have signed its
    /// certificate.
    pub(crate) expected: Arc<ExpectedServer>,
    /// The service behind the endpoint, or `None` if no particular mesh service is expected there.
    /// It is `None` for a sidecar's local application, and for the next hop when one gateway relays
    /// bytes to another.
    pub(crate) service: Option<Arc<ServiceKey>>,
    pub(super) protocol: Protocol,
    /// Whether the address is a mesh gateway's, which chooses an instance for each connection.
    pub(crate) is_gateway: bool,
    /// Whether the address is that of a local gateway which holds a tunnel from the service's peer.
    pub(super) via_tunnel: bool,
    pub(super) dialer: Uncompared<Dialer>,
    pub(crate) labels: Uncompared<Arc<Labels>>,
}

/// A field that takes no part in the comparison or the hash of its struct.
#[derive(Clone, Debug, Default)]
pub(crate) struct Uncompared<T>(pub(crate) T);

impl<T> PartialEq for Uncompared<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl<T> Eq for Uncompared<T> {}

impl<T> Hash for Uncompared<T> {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// What the catalog says about the instance at an endpoint's address.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Labels {
    tags: Vec<String>,
    meta: BTreeMap<String, String>,
    pub(super) locality: Option<Locality>,
}

impl From<&Instance> for Labels {
    fn from(Instance { service, node, .. }: &Instance) -> Self {
        Self {
            tags: service.tags.clone(),
            meta: service.meta.clone(),
            locality: service
                .locality
                .as_ref()
                .or(node.locality.as_ref())
                .cloned(),
        }
    }
}

impl Endpoint {
    /// Returns the address as it was registered. To dial a host name, use
    /// [`socket_addrs`](Self::socket_addrs).
    pub fn address(&self) -> &HostPort {
        &self.address
    }

    /// Resolves the address. For an endpoint that a peer supplied, the result omits the addresses
    /// that a peer may not direct this cluster to: link-local addresses, and loopback unless the
    /// peering itself runs over loopback.
    ///
    /// # Errors
    ///
    /// Fails with `Unavailable` if the name cannot be resolved, and with `Untrusted` if the peer may
    /// not direct this cluster to any of its addresses.
    pub async fn socket_addrs(&self) -> Result<Vec<SocketAddr>> {
        self.dialer
            .0
            .resolve(&self.address, self.dial_policy)
            .await
            .context(format_args!("cannot reach {}", self.address))
    }

    /// Returns the TLS server name (SNI) to send. Gateways route by this name.
    pub fn server_name(&self) -> Option<&str> {
        self.server_name.as_deref()
    }

    /// Returns the endpoint's load-balancing weight, relative to the other endpoints.
    pub fn weight(&self) -> u16 {
        self.weight
    }

    /// Returns the protocol of the service.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// Returns the tags of the instance at this address. That instance is a gateway if the service
    /// is reached through gateways, and a sidecar if the service has one.
    pub fn tags(&self) -> &[String] {
        &self.labels.0.tags
    }

    /// Returns the metadata of the instance at this address.
    pub fn meta(&self) -> &BTreeMap<String, String> {
        &self.labels.0.meta
    }

    /// Returns the locality of the instance at this address, or else that of its node.
    pub fn locality(&self) -> Option<&Locality> {
        self.labels.0.locality.as_ref()
    }

    pub(crate) async fn dial(&self, timeout: Duration) -> Result<Box<dyn Socket>> {
        self.dialer
            .0
            .dial(&self.address, self.dial_policy, timeout)
            .await
    }

    /// Creates an endpoint with no server name or expected identity, such as a sidecar's local
    /// application, which is reached without TLS.
    pub(crate) fn plaintext(address: HostPort, protocol: Protocol, dialer: &Dialer) -> Self {
        Self {
            address,
            weight: 1,
            dial_policy: DialPolicy::Local,
            server_name: None,
            expected: Arc::default(),
            service: None,
            protocol,
            is_gateway: false,
            via_tunnel: false,
            dialer: Uncompared(dialer.clone()),
            labels: Uncompared::default(),
        }
    }

    pub(crate) fn with_dialer(&self, dialer: &Dialer) -> Self {
        Self {
            dialer: Uncompared(dialer.clone()),
            ..self.clone()
        }
    }

    pub(super) fn with_weight(&self, weight: u16) -> Self {
        Self {
            weight,
            ..self.clone()
        }
    }
}
