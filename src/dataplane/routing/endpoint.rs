//! An endpoint: the address to dial, the TLS server name to send, and the identity that the server
//! must prove.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::net::TcpStream;

use crate::{
    mesh::dialer::Dialer,
    model::{HostPort, Protocol, ServiceKey, address::DialPolicy},
    runtime::error::{Result, ResultExt},
    tls::mutual::ExpectedServer,
};

/// A healthy address at which a service can be reached: an instance of the service, or a mesh
/// gateway in front of it.
///
/// Two endpoints are equal only if they also expect the same server identity, so an endpoint can be
/// the key of a connection pool. Its address alone cannot, because many services share a gateway.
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
    /// The service behind the endpoint, or `None` if no particular mesh service is expected there,
    /// as for a sidecar's local application or a gateway to which another gateway only relays
    /// bytes.
    pub(crate) service: Option<Arc<ServiceKey>>,
    pub(super) protocol: Protocol,
    pub(super) dialer: Dialer,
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
    pub async fn socket_addrs(&self) -> Result<Vec<SocketAddr>> {
        self.dialer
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

    pub(crate) async fn dial(&self, timeout: Duration) -> Result<TcpStream> {
        self.dialer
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
            dialer: dialer.clone(),
        }
    }

    pub(super) fn with_weight(&self, weight: u16) -> Self {
        Self {
            weight,
            ..self.clone()
        }
    }
}
