//! A scripted peer that sends exactly the messages that a test tells it to, valid or not.
//!
//! [`Acceptor`] and [`Dialer`] play the two roles in a peering, and both yield a [`Call`] on which
//! the test sends and reads messages. `fixtures` builds those messages, and `peered` sets up a real
//! cluster with an open stream to the scripted peer.

mod acceptor;
mod call;
mod dialer;
mod fixtures;
mod peered;

/// The codec that the generated code names.
#[path = "../../../src/cluster/peering/protocol/wire/codec.rs"]
mod codec;

/// The protocol's generated protobuf types, which the library does not export.
#[allow(clippy::all, dead_code, unnameable_types)]
pub mod pb {
    include!("../../../src/cluster/peering/protocol/wire/generated.rs");

    impl std::fmt::Debug for Open {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(f, "Open({})", self.peer_id)
        }
    }
}

pub use prost::Message as _;
pub use tonic::Code;

pub use self::{
    acceptor::{Acceptor, establish_in_background},
    call::Call,
    dialer::Dialer,
    fixtures::*,
    pb::replication_message::Payload,
    peered::*,
};
pub use crate::support::{Clock, with_timeout};

pub const SERVICE_URL: &str =
    "type.googleapis.com/hashicorp.consul.internal.peerstream.ExportedService";
pub const SERVICE_LIST_URL: &str =
    "type.googleapis.com/hashicorp.consul.internal.peerstream.ExportedServiceList";
pub const BUNDLE_URL: &str =
    "type.googleapis.com/hashicorp.consul.internal.peering.PeeringTrustBundle";
pub const ADDRESSES_URL: &str =
    "type.googleapis.com/hashicorp.consul.internal.peering.PeeringServerAddresses";
pub const GATEWAYS_URL: &str = "type.googleapis.com/meshpact.peering.GatewayAddresses";
const RPC_PREFIX: &str = "/hashicorp.consul.internal.peerstream.PeerStreamService/";

/// Waits until the watched value meets `condition`, and returns that value.
pub async fn until<T: Send + Sync + 'static>(
    mut watch: meshpact::Watch<T>,
    condition: impl Fn(&T) -> bool,
) -> std::sync::Arc<T> {
    with_timeout(watch.wait_for(condition)).await
}
