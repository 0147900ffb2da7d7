//! A peer that sends exactly what a test tells it to, in either role.

mod acceptor;
mod call;
mod dialer;
mod fixtures;
mod peered;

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
pub use crate::support::{Clock, soon};

pub const SERVICE_URL: &str =
    "type.googleapis.com/hashicorp.consul.internal.peerstream.ExportedService";
pub const SERVICE_LIST_URL: &str =
    "type.googleapis.com/hashicorp.consul.internal.peerstream.ExportedServiceList";
pub const BUNDLE_URL: &str =
    "type.googleapis.com/hashicorp.consul.internal.peering.PeeringTrustBundle";
pub const ADDRESSES_URL: &str =
    "type.googleapis.com/hashicorp.consul.internal.peering.PeeringServerAddresses";
const RPC_PREFIX: &str = "/hashicorp.consul.internal.peerstream.PeerStreamService/";

pub async fn until<T: Send + Sync + 'static>(
    mut watch: meshpact::Watch<T>,
    condition: impl Fn(&T) -> bool,
) -> std::sync::Arc<T> {
    soon(watch.wait_for(condition)).await
}
