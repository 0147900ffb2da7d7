//! Measures how long a change takes to reach peers. Each peer is a complete cluster in this
//! process, with an in-memory store.

use std::{sync::mpsc, time::Instant};

use futures_util::future::try_join_all;
use meshpact::{
    Cluster, Consumer, Mesh, Remote, Target,
    model::{
        Health, Instance, Node, Service,
        policy::{Export, ExportedServices},
    },
};
use serde_json::json;
use tokio::{runtime::Builder, sync::oneshot};

use crate::{Outcome, registrar::Registrar};

const INSTANCES_PER_SERVICE: usize = 100;
const NODES: usize = 1000;
const HUB_SERVICES: usize = 1000;
const HUB_PEERS: usize = 100;
/// The hub's services are split into this many groups, and each peer imports one group.
const SERVICE_GROUPS: usize = 10;
/// How many connections register the hub's instances in parallel.
const REGISTRARS: usize = 8;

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

/// Uses the server at `address` as a hub with many peers. Measures the initial sync, and how long a
/// health change takes to reach every peer that imports the service.
pub async fn hub(address: &str) -> Outcome {
    let hub = Remote::builder().address(address).connect().await?;
    let peers =
        try_join_all((0..HUB_PEERS).map(|peer| Cluster::builder(&format!("peer-{peer}")).start()))
            .await?;
    let importers = |service: usize| (service % SERVICE_GROUPS..HUB_PEERS).step_by(SERVICE_GROUPS);
    let register_share = async |first| {
        let mut registrar = Registrar::connect(address).await?;
        for instance in instances(HUB_SERVICES).skip(first).step_by(REGISTRARS) {
            registrar.put(instance?).await?;
        }
        Outcome::Ok(())
    };
    try_join_all((0..REGISTRARS).map(register_share)).await?;
    export(&hub, HUB_SERVICES, |service| importers(service).collect()).await?;

    let started = Instant::now();
    let imports = |peer: usize| (peer % SERVICE_GROUPS..HUB_SERVICES).step_by(SERVICE_GROUPS);
    try_join_all(
        peers
            .iter()
            .enumerate()
            .map(|(number, peer)| join(&hub, number, peer, imports(number))),
    )
    .await?;
    let sync_seconds = started.elapsed().as_secs_f64();
    let mut delays = Vec::new();
    let mut registrar = Registrar::connect(address).await?;
    for service in 0..101 {
        let register = async |instance| registrar.put(instance).await;
        delays.push(
            time_health_change(
                register,
                importers(service).map(|peer| &peers[peer]),
                service,
                0,
            )
            .await?,
        );
    }
    delays.sort_by(f64::total_cmp);
    Ok(
        json!({"in_step_s": sync_seconds, "change_p50_ms": delays[50], "change_max_ms": delays[100]}),
    )
}

/// Builds instance `number` of `service`. Nothing ever connects to its address.
fn instance(service: usize, number: usize) -> Outcome<Instance> {
    let node = (service * INSTANCES_PER_SERVICE + number) % NODES;
    let node = Node::new(
        &format!("node-{node}"),
        &format!("127.1.{}.{}", node / 250, node % 250 + 1),
    );
    let mut service = Service::new(format!("svc-{service}").parse()?);
    service.port = 20_000;
    Ok(Instance::on_node(node, service)
        .with_tag("v1")
        .with_health(Health::Passing))
}

fn instances(services: usize) -> impl Iterator<Item = Outcome<Instance>> {
    (0..services)
        .flat_map(|service| (0..INSTANCES_PER_SERVICE).map(move |number| instance(service, number)))
}

/// Exports each service to the peers whose numbers `importers` returns for it.
async fn export(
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
async fn join(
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
async fn time_health_change<'a>(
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
