//! Follows the tunnels that the gateways record in the catalog, and passes them to the tables of the
//! peerings and the imports. Every server does this for itself, so nothing more is stored.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures_util::{FutureExt, future::select_all};

use super::{
    context::PeeringContext,
    state::tunnels::{self, PartitionTunnels},
};
use crate::{
    model::{HostPort, Partition, PeerName, Scope},
    runtime::{backoff::Backoff, error::Result, log, watch::Watch},
};

/// Tracks the tunnels of every partition that has a peering.
struct TunnelTracker {
    context: Arc<PeeringContext>,
    partitions: Watch<BTreeSet<Partition>>,
    tracked: BTreeMap<Partition, TrackedPartition>,
}

struct TrackedPartition {
    tunnels: Watch<PartitionTunnels>,
    /// The value that the tables show.
    applied: Arc<PartitionTunnels>,
}

/// Applies the current tunnels, and then follows their changes for as long as the cluster runs. The
/// first step is awaited, so that a server that restarts never serves healthy imports as critical.
pub(crate) async fn start(context: &Arc<PeeringContext>) {
    let peerings = context.table.watch_ids();
    let mut tracker = TunnelTracker {
        context: context.clone(),
        partitions: peerings.map(|all| all.iter().map(|(key, _)| key.partition.clone()).collect()),
        tracked: BTreeMap::new(),
    };
    let mut outcome = tracker.update().await;
    context.lifecycle.spawn(async move {
        let mut backoff = Backoff::NEARBY;
        loop {
            if let Err(error) = outcome {
                log::limited!(warn, %error, "cannot watch the gateways' tunnels");
                backoff.wait().await;
            } else {
                backoff.reset();
                tracker.changed().await;
            }
            outcome = tracker.update().await;
        }
    });
}

impl TunnelTracker {
    async fn changed(&mut self) {
        let tracked = self.tracked.values_mut();
        let tunnels = tracked.map(|it| it.tunnels.changed().map(drop).boxed());
        select_all(tunnels.chain([self.partitions.changed().map(drop).boxed()])).await;
    }

    /// Brings the tables up to date. A partition that cannot be watched does not hold up the others.
    async fn update(&mut self) -> Result<()> {
        let wanted = self.partitions.get();
        let unwanted = self.tracked.extract_if(.., |it, _| !wanted.contains(it));
        for (partition, mut tracked) in unwanted {
            tracked.apply(&self.context, &partition, Arc::default());
        }
        let mut outcome = Ok(());
        for partition in wanted.iter() {
            if !self.tracked.contains_key(partition) {
                match TrackedPartition::open(&self.context, partition).await {
                    Ok(tracked) => _ = self.tracked.insert(partition.clone(), tracked),
                    Err(error) => outcome = Err(error),
                }
            }
            if let Some(tracked) = self.tracked.get_mut(partition) {
                tracked.apply(&self.context, partition, tracked.tunnels.get());
            }
        }
        outcome
    }
}

impl TrackedPartition {
    async fn open(context: &PeeringContext, partition: &Partition) -> Result<Self> {
        let gateways = context.local.catalog.gateways(partition.clone()).await?;
        let tunnels = context.combine_with_networks(partition, &gateways, tunnels::collect);
        Ok(Self {
            tunnels: tunnels.await?,
            applied: Arc::default(),
        })
    }

    fn apply(
        &mut self,
        context: &PeeringContext,
        partition: &Partition,
        current: Arc<PartitionTunnels>,
    ) {
        if current == self.applied {
            return;
        }
        let previous = std::mem::replace(&mut self.applied, current.clone());
        let peers: BTreeSet<_> = previous.keys().chain(current.keys()).collect();
        let changed_peers = peers
            .into_iter()
            .filter(|peer| entrances(&previous, peer) != entrances(&current, peer));
        let changes = changed_peers.map(|peer| {
            let scope = Scope::new(partition.clone(), Some(peer.clone()));
            (scope, entrances(&current, peer).to_vec())
        });
        context.imports.set_tunnel_entrances(changes.collect());
        context.table.set_tunnels(partition, current);
    }
}

fn entrances<'a>(tunnels: &'a PartitionTunnels, peer: &PeerName) -> &'a [HostPort] {
    tunnels.get(peer).map_or(&[], |tunnels| &tunnels.entrances)
}
