//! Where to dial, what name to send, and who must answer.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::net::TcpStream;

use crate::{
    mesh::dialer::Dialer,
    model::{HostPort, Protocol, ServiceKey, address::Reach},
    runtime::error::{Result, ResultExt},
    tls::mutual::ExpectedServer,
};

/// One healthy place at which a service can be reached: an instance, or a gateway of its cluster.
///
/// Two are equal only if they also expect the same identity, so one can be the key of a connection pool.
/// Its address alone cannot: many services share a gateway.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub(super) address: HostPort,
    pub(super) weight: u16,
    pub(super) reach: Reach,
    pub(super) server_name: Option<Arc<str>>,
    pub(crate) expected: Arc<ExpectedServer>,
    /// `None` for a place at which no service of the mesh is expected.
    pub(crate) service: Option<Arc<ServiceKey>>,
    pub(super) protocol: Protocol,
    pub(super) dialer: Dialer,
}

impl Endpoint {
    /// Its address as registered. To dial a host name, use [`socket_addrs`](Self::socket_addrs).
    pub fn address(&self) -> &HostPort {
        &self.address
    }

    /// Resolves the address, and leaves out what a peer may not send us to: link-local addresses, and
    /// loopback unless the peering itself runs over loopback.
    pub async fn socket_addrs(&self) -> Result<Vec<SocketAddr>> {
        self.dialer
            .resolve(&self.address, self.reach)
            .await
            .context(format_args!("cannot reach {}", self.address))
    }

    /// The TLS server name to send, by which a gateway routes.
    pub fn server_name(&self) -> Option<&str> {
        self.server_name.as_deref()
    }

    /// Its share of the traffic.
    pub fn weight(&self) -> u16 {
        self.weight
    }

    /// What the service speaks.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    pub(crate) async fn dial(&self, timeout: Duration) -> Result<TcpStream> {
        self.dialer.dial(&self.address, self.reach, timeout).await
    }

    /// A sidecar's own application, which is spoken to without TLS.
    pub(crate) fn plaintext(address: HostPort, protocol: Protocol, dialer: &Dialer) -> Self {
        Self {
            address,
            weight: 1,
            reach: Reach::Local,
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
