//! Measures how long a change takes to reach peers. Each peer is a complete cluster in this
//! process, with an in-memory store.

use std::{sync::mpsc, time::Instant};

use futures_util::future::try_join_all;
use meshpact::{
    Cluster, Consumer, Mesh, Target,
    model::{
        Health, Instance,
        policy::{Export, ExportedServices},
    },
};
use serde_json::json;
use tokio::{runtime::Builder, sync::oneshot};

use crate::{
    Outcome,
    catalog::{INSTANCES_PER_SERVICE, instance, instances},
};

/// Measures how long a health change takes to reach a peer that imports all of an exporter's
/// `services`. Another `frozen` peers import the same services and then stop reading.
pub async fn health(services: usize, frozen: usize) -> Outcome {
    let hub = Cluster::builder("hub").start().await?;
    let peer = Cluster::builder("peer-0").start().await?;
    for instance in instances(services) {
        hub.catalog().register(instance?).await?;
    }
    export(&hub, services, |_| (0..=frozen).collect()).await?;
    join(&hub, 0, &peer, 0..services).await?;
    let _frozen_peers =
        try_join_all((1..=frozen).map(|number| join_and_freeze(&hub, number, services))).await?;
    let mut delays = Vec::new();
    for change in 0..1000 {
        let register = async |instance| Ok(hub.catalog().register(instance).await.map(drop)?);
        delays.push(
            time_health_change(register, [&peer], change % services, change / services).await?,
        );
    }
    delays.sort_by(f64::total_cmp);
    Ok(json!({"p50_ms": delays[500], "p99_ms": delays[990]}))
}

/// Exports each service to the peers whose numbers `importers` returns for it.
pub async fn export(
    hub: &Mesh,
    services: usize,
    importers: impl Fn(usize) -> Vec<usize>,
) -> Outcome<()> {
    let export = |service| {
        let consumers = importers(service)
            .into_iter()
            .map(|peer| Consumer::peer(&format!("peer-{peer}")));
        Export::new(format!("svc-{service}"), consumers)
    };
    let entry = ExportedServices::new().exports((0..services).map(export));
    hub.config().write(entry).await?;
    Ok(())
}

/// Peers `peer` with `hub`, and waits until every instance of `services` has been imported.
pub async fn join(
    hub: &Mesh,
    number: usize,
    peer: &Mesh,
    services: impl Iterator<Item = usize>,
) -> Outcome<()> {
    let token = hub
        .peerings()
        .generate_token(format!("peer-{number}").as_str())
        .await?;
    peer.peerings().establish("hub", &token).await?;
    for service in services {
        let mut instances = peer.catalog().instances(imported(service)).await?;
        instances
            .wait_for(|instances| instances.len() == INSTANCES_PER_SERVICE)
            .await;
    }
    Ok(())
}

/// Starts and joins a peer on a thread of its own, then blocks that thread so that the peer stops
/// reading. The peer stays frozen until the returned sender is dropped.
async fn join_and_freeze(hub: &Mesh, number: usize, services: usize) -> Outcome<mpsc::Sender<()>> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let hub = hub.clone();
    let (joined, joining) = oneshot::channel();
    let (thaw, frozen) = mpsc::channel();
    std::thread::spawn(move || {
        runtime.block_on(async {
            let peer = Cluster::builder(&format!("peer-{number}")).start().await?;
            _ = joined.send(join(&hub, number, &peer, 0..services).await);
            Outcome::Ok(frozen.recv()?)
        })
    });
    joining.await?.map(|()| thaw)
}

/// Registers one instance as critical, and returns the milliseconds until all `importers` show it
/// as critical.
pub async fn time_health_change<'a>(
    register: impl AsyncFnOnce(Instance) -> Outcome<()>,
    importers: impl IntoIterator<Item = &'a Cluster>,
    service: usize,
    number: usize,
) -> Outcome<f64> {
    let failing = instance(service, number)?;
    let mut watches = Vec::new();
    for peer in importers {
        watches.push(peer.catalog().instances(imported(service)).await?);
    }
    let started = Instant::now();
    register(failing.clone().with_health(Health::Critical)).await?;
    let is_failing = |instance: &Instance| {
        instance.node.name == failing.node.name && instance.health() == Health::Critical
    };
    for watch in &mut watches {
        watch
            .wait_for(|instances| instances.iter().any(|instance| is_failing(instance)))
            .await;
    }
    Ok(started.elapsed().as_secs_f64() * 1e3)
}

fn imported(service: usize) -> Target {
    Target::peer("hub", &format!("svc-{service}"))
}
