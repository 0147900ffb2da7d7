//! The exporter's end of the tunnels: decides which of the peers' gateways to dial, and keeps a tunnel open
//! to each.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::{task::JoinSet, time::Instant};

use super::{
    outbound::{OutboundTunnels, TunnelContext},
    status::{Entry, TunnelStatus},
};
use crate::{
    dataplane::{
        proxy::gateway::dispatcher::Dispatcher,
        routing::{discovery::LocalCluster, endpoint::Endpoint},
    },
    mesh::Mesh,
    model::{PeerName, peering::status::Peering, tunnel::MAX_TUNNEL_GATEWAYS},
    runtime::{
        backoff::Backoff,
        error::{Result, ResultExt},
        lifecycle::{Lifecycle, Phase},
        log,
        watch::Watch,
        weak_cache::WeakCache,
    },
    tls::bundle::PeerBundle,
};

const REDIAL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(4));
/// A tunnel that has lasted this long is dialed again without a delay.
const STABLE_AGE: Duration = Duration::from_secs(5);

/// One gateway of a peer.
#[derive(Clone, PartialEq, Eq, Hash)]
struct PeerGateway {
    peer: PeerName,
    endpoint: Endpoint,
}

/// Keeps tunnels open to the gateways of all peers, until `lifecycle` drains.
pub(in crate::dataplane::proxy::gateway) async fn start(
    mesh: &Mesh,
    dispatcher: &Arc<Dispatcher>,
    status: &Arc<TunnelStatus>,
    lifecycle: &Lifecycle,
) -> Result<()> {
    let workload = dispatcher.workload.clone();
    let context = Arc::new(TunnelContext {
        dispatcher: dispatcher.clone(),
        workload: workload.context("a gateway needs a certificate of its own to dial out")?,
        status: status.clone(),
        mesh: mesh.clone(),
        lifecycle: lifecycle.clone(),
    });
    let local = LocalCluster::new(mesh, &mesh.identity().roots().await?.get());
    let peerings = mesh.peerings().list().await?;
    let bundles = mesh.peerings().bundles().await?;
    let gateways = peerings.combine(&bundles, move |peerings, bundles| {
        peer_gateways(&local, peerings, bundles)
    });
    let draining = lifecycle.reached(Phase::Draining);
    lifecycle.spawn(async move {
        tokio::select! {
            () = draining => {}
            () = follow(context, gateways) => {}
        }
    });
    Ok(())
}

/// Returns the gateways of the peers whose roots are known.
fn peer_gateways(
    local: &LocalCluster,
    peerings: &[Peering],
    bundles: &[PeerBundle],
) -> HashSet<PeerGateway> {
    let bundles: HashMap<_, _> = bundles.iter().map(|it| (&it.peer, it)).collect();
    let mut gateways = HashSet::new();
    for peering in peerings {
        let datacenter = peering.remote_datacenter.parse().ok();
        let Some((bundle, datacenter)) = bundles.get(&peering.name).zip(datacenter) else {
            continue;
        };
        let addresses = peering.gateway_addresses.iter().take(MAX_TUNNEL_GATEWAYS);
        gateways.extend(addresses.map(|address| PeerGateway {
            peer: peering.name.clone(),
            endpoint: local.tunnel_endpoint(bundle, &datacenter, address.clone()),
        }));
    }
    gateways
}

/// Runs one task for each of `gateways`. Never returns.
async fn follow(context: Arc<TunnelContext>, mut gateways: Watch<HashSet<PeerGateway>>) {
    let peers = WeakCache::default();
    let mut tasks = HashMap::new();
    let mut wanted = gateways.get();
    loop {
        tasks.retain(|gateway, _| wanted.contains(gateway));
        for gateway in wanted.iter() {
            tasks.entry(gateway.clone()).or_insert_with(|| {
                let peer = &gateway.peer;
                let tunnels =
                    peers.get_or_create(peer.clone(), || OutboundTunnels::new(&context, peer));
                JoinSet::from_iter([keep_open(tunnels, gateway.endpoint.clone())])
            });
        }
        wanted = gateways.changed().await;
    }
}

/// Keeps a tunnel open to the gateway at `endpoint`. An old tunnel is retired only once its replacement is
/// open, so that no call finds the gateway without one. Never returns.
async fn keep_open(tunnels: Arc<OutboundTunnels>, endpoint: Endpoint) {
    let peer = &tunnels.peer;
    let status = &tunnels.context.status;
    let mut backoff = REDIAL_BACKOFF;
    let mut current = None;
    let mut failure = None;
    loop {
        match tunnels.open(&endpoint).await {
            Ok(tunnel) => {
                drop(failure.take());
                let opened_at = Instant::now();
                current.insert(tunnel).needs_replacing().await;
                if opened_at.elapsed() >= STABLE_AGE {
                    backoff.reset();
                    continue;
                }
            }
            Err(error) => {
                log::limited!(warn, %peer, %error, "cannot open a tunnel");
                status.count_failure();
                let entry = Entry::Failing(format!("cannot open a tunnel: {error}"));
                failure = Some(status.add(peer, entry));
            }
        }
        backoff.wait().await;
    }
}
