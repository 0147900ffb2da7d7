//! tonic clients and servers on the mesh.
//!
//! `parity` compares the mesh with tonic's own transport, `deadlines` checks each hop that enforces
//! `grpc-timeout`, and `failures` checks the statuses of calls that cannot complete. `tonic_server`
//! covers the `tonic` feature. They share the service in `greeter` and the clients in `client`.

mod client;
mod deadlines;
mod failures;
mod greeter;
mod parity;
#[cfg(feature = "tonic")]
mod tonic_server;

mod pb {
    include!("../../../examples/grpc/generated.rs");
}

use std::time::Duration;

use meshpact::{Cluster, ClusterBuilder, model::Action};

use crate::support::{Clock, cluster_builder, configure, default_protocol_entry};

/// The timeout of the calls that are meant to time out. The tests pause the clock and advance it,
/// so no call expires before its handler has started, and no test waits for this long.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Starts a cluster that allows every call, and whose services all speak gRPC.
async fn grpc_cluster() -> Cluster {
    start_with_grpc(cluster_builder("east").default_policy(Action::Allow)).await
}

async fn start_with_grpc(builder: ClusterBuilder) -> Cluster {
    let cluster = builder.start().await.unwrap();
    configure(&cluster, [default_protocol_entry("grpc")]).await;
    cluster
}

/// Advances the clock just past [`TIMEOUT`]. Tokio rounds its timers up to a millisecond.
async fn pass_timeout(clock: &Clock) {
    clock.advance(TIMEOUT + Duration::from_millis(2)).await;
}
