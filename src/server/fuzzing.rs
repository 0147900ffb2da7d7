//! Fuzzing entry points for the server's DNS, login and snapshot parsers.

use std::sync::Arc;

use hickory_proto::op::Message;

pub use super::control::authenticate::fuzzing::login;
use super::{
    control::{dns::ClusterDnsSource, snapshot},
    node::dns::response::Responder,
};
use crate::{
    cluster::Cluster,
    consul_api::archive,
    model::{Health, Node},
};

/// Sends `query` to the DNS responder. Asserts that any response can be parsed, has the query's ID,
/// fits its transport, and gets no response when it is sent back as a query.
pub async fn dns(cluster: &Cluster, query: &[u8]) {
    let own_node = Arc::new(Node::new("server", "10.0.0.1"));
    let responder = Responder {
        ttl: 0,
        worst_health: Health::Warning,
        counts: Arc::default(),
        source: Arc::new(ClusterDnsSource {
            cluster: cluster.clone(),
            acls: None,
            inventories: None,
        }),
        own_node,
    };
    for (over_udp, max_bytes) in [(true, 4096), (false, 65_535)] {
        let Some(response) = responder.respond(query, over_udp).await else {
            continue;
        };
        assert!(response.len() <= max_bytes && response[..2] == query[..2]);
        assert!(Message::from_vec(&response).is_ok());
        assert_eq!(responder.respond(&response, over_udp).await, None);
    }
}

/// Packs `state` into an archive with valid checksums, and loads that archive as a snapshot restore
/// does before it commits.
pub async fn snapshot_state(state: &[u8]) {
    // `1 << 20` is an arbitrary store index for the snapshot.
    if let Ok(image) =
        archive::pack(1 << 20, state).and_then(|archive| snapshot::state::decode(&archive))
        && let Ok(datacenter) = "east".parse()
    {
        _ = snapshot::validate_image(&image, &datacenter, true).await;
    }
}
