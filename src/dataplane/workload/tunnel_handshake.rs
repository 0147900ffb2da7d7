//! The mTLS handshake of a tunnel, in which the gateways of two peered clusters authenticate each other.

use super::{Workload, channel::MeshTlsStream, inbound::Serves};
use crate::{
    dataplane::{
        http::{
            alpn::{Alpn, TUNNEL_PROTOCOLS},
            transport::{Transport, transport},
        },
        routing::endpoint::Endpoint,
    },
    model::{PeerName, spiffe::Principal},
    runtime::{
        error::{Result, ResultExt, ensure, error},
        watch::Permit,
    },
};

/// A TLS connection to a peer's gateway. Its owner must close it once `permit` is revoked, which happens
/// when that gateway is no longer trusted.
pub(crate) struct TunnelConnection {
    pub(crate) io: Box<dyn Transport>,
    pub(crate) permit: Permit,
}

impl Workload {
    /// Connects to the peer's gateway at `endpoint`, and checks its identity.
    pub(crate) async fn dial_tunnel(&self, endpoint: &Endpoint) -> Result<TunnelConnection> {
        let outbound = &self.0.outbound;
        let socket = endpoint.dial(self.limits().connect_timeout).await?;
        let handshake = outbound.connect_tls(transport(socket), endpoint, TUNNEL_PROTOCOLS);
        let (tls, gateway) = handshake.await.context(endpoint.address())?;
        TunnelConnection::new(tls, outbound.permit(endpoint, gateway)?).context(endpoint.address())
    }

    /// Authenticates the dial-out gateway at the other end of `io`, and returns the peer that it belongs
    /// to. The peer follows from the roots that have signed its certificate, and from nothing that it says.
    pub(crate) async fn accept_tunnel(
        &self,
        io: Box<dyn Transport>,
    ) -> Result<(PeerName, TunnelConnection)> {
        let (tls, client) = self.accept_tls(io, Serves::Tunnel).await?;
        let is_gateway = *client.id.principal() == Principal::Gateway;
        let peer = client.peer.clone().filter(|_| is_gateway).ok_or_else(|| {
            error!(
                Denied,
                "only a peer's gateway may open a tunnel, and not {}", client.id
            )
        })?;
        let view = &self.0.inbound.view;
        let permit = view.permit(move |view| view.trust.reverify(&client))?;
        Ok((peer, TunnelConnection::new(tls, permit)?))
    }
}

impl TunnelConnection {
    fn new(tls: Box<MeshTlsStream>, permit: Permit) -> Result<Self> {
        let (_, session) = tls.get_ref();
        ensure!(
            Alpn::from_protocol(session.alpn_protocol()) == Alpn::Tunnel,
            Unsupported,
            "the other gateway does not speak the protocol of tunnels"
        );
        Ok(Self { io: tls, permit })
    }
}
