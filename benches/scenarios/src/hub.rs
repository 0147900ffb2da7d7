//! Measures a server that exports 100,000 instances to many peers. Each peer is a complete cluster
//! in this process, with an in-memory store.

use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use meshpact::{Cluster, Remote};
use serde_json::json;

use crate::{
    Outcome, catalog, harness,
    peering::{export, join, time_health_change},
    registrar::Registrar,
};

const SERVICES: usize = 1000;
/// How many peers import each service that is not common to all.
const IMPORTERS: usize = 10;
/// How many peers join at once. With 1,000 at once, a peering token can be used up in vain.
pub const JOINING_AT_ONCE: usize = 100;

/// Uses the server at `address` as the hub of `peer_count` peers. The last `common` services are
/// exported to every peer, and each of the others to ten.
///
/// Measures the initial sync, and how long a health change takes to reach every peer that imports
/// the service. Then keeps the peers connected, so that the harness can measure the idle server.
pub async fn measure(address: &str, peer_count: usize, common: usize) -> Outcome {
    let hub = Remote::builder().address(address).connect().await?;
    let peers = try_join_all((0..peer_count).map(|peer| {
        Cluster::builder(&format!("peer-{peer}"))
            .peering_port("127.0.0.1:0")
            .start()
    }))
    .await?;
    let groups = peer_count.div_ceil(IMPORTERS);
    let imports = |peer: usize, service: usize| {
        service >= SERVICES - common || service % groups == peer % groups
    };
    let importers = |service| (0..peer_count).filter(move |peer| imports(*peer, service));
    catalog::fill(SERVICES, async || Registrar::connect(address).await).await?;
    export(&hub, SERVICES, |service| importers(service).collect()).await?;

    let started = Instant::now();
    let joins = stream::iter(peers.iter().enumerate()).map(|(number, peer)| {
        let services = (0..SERVICES).filter(move |service| imports(number, *service));
        join(&hub, number, peer, services)
    });
    joins
        .buffer_unordered(JOINING_AT_ONCE)
        .try_collect::<()>()
        .await?;
    let mut figures = json!({"in_step_s": started.elapsed().as_secs_f64()});

    let mut changes = vec![(
        "change",
        Vec::from_iter((0..101).map(|service| (service, 0))),
    )];
    if common > 0 {
        let instances = (0..21).map(|number| (SERVICES - 1, number));
        changes.push(("common_change", instances.collect()));
    }
    let mut registrar = Registrar::connect(address).await?;
    for (name, instances) in changes {
        let mut delays = Vec::new();
        for (service, number) in instances {
            let register = async |instance| registrar.put(instance).await;
            let importers = importers(service).map(|peer| &peers[peer]);
            delays.push(time_health_change(register, importers, service, number).await?);
        }
        delays.sort_by(f64::total_cmp);
        figures[format!("{name}_p50_ms")] = json!(delays[delays.len() / 2]);
        figures[format!("{name}_max_ms")] = json!(delays.last());
    }
    harness::send(&figures);
    harness::receive().await?;
    Ok(json!({}))
}
