//! Reads what a [`Diagnosis`] is worked out from.

use super::Mesh;
use crate::{
    base::error::{Error, Result, ResultExt, ensure},
    explain::{Branching, Diagnosis, Evidence},
    exports,
    model::{
        ConfigEntry, ConfigKey, ConfigKind, PeerName, ServiceKey,
        gateway::as_told_to,
        target::{Hints, Source, Target},
    },
    routing::{Followed, Table, Vantage},
};

/// Of the ways that routers and splitters send a name's calls.
const MAX_BRANCHES: usize = 16;

impl Mesh {
    /// Why `source` cannot call `destination`, or that nothing here stops it. Either may be a peer's.
    ///
    /// It follows routers, splitters and failover, and makes no call.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// let east = meshpact::Cluster::builder("east").start().await?;
    /// let _listener = east.workload("api").await?.listen("127.0.0.1:0").await?;
    ///
    /// let diagnosis = east.why("web", "api").await?;
    /// let broken = diagnosis.broken().expect("no intention allows it");
    /// assert_eq!(broken.remedies[0].command, "meshpact intention allow web api");
    /// # Ok(()) }
    /// ```
    pub async fn why(&self, source: impl Into<Source>, destination: impl Into<Target>) -> Result<Diagnosis> {
        let (source, called) = self.ends(&source.into(), &destination.into())?;
        ensure!(
            source.peer.is_none() || called.peer.is_none(),
            Invalid,
            "both ends are peers', and this cluster knows nothing of their calls"
        );
        // A call starts in its caller's partition, and a peer's in the one that exports.
        let mesh =
            self.in_partition(if source.peer.is_some() { &called.partition } else { &source.partition });
        let mut branches = Vec::new();
        for (services, dead_end) in mesh.branches(&source, &called).await? {
            let mut targets = Vec::new();
            for destination in services {
                targets.push(mesh.evidence(&source, &called, destination).await?);
            }
            branches.push(Branching { targets, dead_end });
        }
        Ok(Diagnosis::new(&source, &called, &branches))
    }

    /// [`why`](Self::why) for a call of which one end lives in `peer`.
    ///
    /// That is the source if `destination` is a service of ours and not imported, unless it is neither exported
    /// nor open to that source, and `source` is ours too. Otherwise it is the destination.
    pub async fn why_across(
        &self,
        peer: &str,
        source: impl Into<Source>,
        destination: impl Into<Target>,
    ) -> Result<Diagnosis> {
        let (mut source, mut destination) = (source.into(), destination.into());
        let ((caller, called), name): (_, PeerName) =
            (self.ends(&source, &destination)?, peer.parse().at("Peer")?);
        let named = caller.peer.as_ref().or(called.peer.as_ref());
        ensure!(
            named.is_none_or(|it| *it == name),
            Invalid.at("Peer"),
            "differs from the peer that an end names"
        );
        if named.is_none() {
            let end = if self.is_called_by(&name, &caller, &called).await? {
                &mut source.0
            } else {
                &mut destination
            };
            end.peer = Some(peer.into());
        }
        self.why(source, destination).await
    }

    fn ends(&self, source: &Source, destination: &Target) -> Result<(ServiceKey, ServiceKey)> {
        source.check_mesh()?;
        destination.check_mesh()?;
        let home = &self.parts.partition;
        Ok((source.0.key(home).at("Source")?, destination.key(home).at("Destination")?))
    }

    async fn is_called_by(&self, peer: &PeerName, source: &ServiceKey, called: &ServiceKey) -> Result<bool> {
        let status = self.peerings().get(peer.as_str()).await?.get();
        let is_imported =
            status.iter().flat_map(|it| it.imported_services.iter()).any(|it| called.is_listed_as(it));
        let theirs = ServiceKey { peer: Some(peer.clone()), ..source.clone() };
        let policy = self.parts.intentions.policy(called.clone()).await?.get();
        let is_meant = self.exports().watch().await?.get().covers(called, peer)
            || policy.decide(&theirs).entry().is_some();
        let services = self.catalog().services().await?.get();
        Ok(!is_imported && (is_meant || (services.contains(called) && !services.contains(source))))
    }

    /// The targets of each, and why none of them has an endpoint, as the router itself has it.
    async fn branches(
        &self,
        source: &ServiceKey,
        called: &ServiceKey,
    ) -> Result<Vec<(Vec<ServiceKey>, Option<Error>)>> {
        let (parts, called) = (&self.parts, called.clone());
        let home = parts.home(self.identity().roots().await?.get().trust_domain());
        let vantage = if source.peer.is_some() { Vantage::Arrival } else { Vantage::Service(source.clone()) };
        let origins = parts.origins(&self.peerings().bundles().await?, &parts.lifecycle);
        let table = Followed::new(&origins, move |reads, _| {
            Table::<()>::compile(reads, (&home, &vantage), (&called, &Hints::default()), None)
        });
        let summarise = |table: &Table<()>| {
            let mut branches = Vec::new();
            for branch in table.branches() {
                let targets = branch.leg.targets.iter().map(|target| target.service.clone()).collect();
                let summary = (targets, branch.why_empty.clone());
                if branches.len() < MAX_BRANCHES && !branches.contains(&summary) {
                    branches.push(summary);
                }
            }
            branches
        };
        table.read(summarise).await
    }

    async fn evidence(
        &self,
        source: &ServiceKey,
        called: &ServiceKey,
        destination: ServiceKey,
    ) -> Result<Evidence> {
        let (parts, peer) = (&self.parts, source.peer.as_ref().or(destination.peer.as_ref()));
        let peering = match peer {
            Some(peer) => Option::clone(&self.peerings().get(peer.as_str()).await?.get()),
            None => None,
        };
        let gateways = match &source.peer {
            Some(peer) => {
                let networks = ConfigKey::only(ConfigKind::GatewayNetworks, &parts.partition)?;
                let networks = parts.config.entry(networks).await?.get();
                let all = parts.catalog.gateways(parts.partition.clone()).await?.get();
                as_told_to(peer, &all, Option::as_ref(&networks).and_then(ConfigEntry::as_networks))
            }
            None => Vec::new(),
        };
        let policy = match destination.peer {
            Some(_) => None,
            None => Some(parts.intentions.policy(destination.clone()).await?.get()),
        };
        Ok(Evidence {
            datacenter: parts.datacenter.clone(),
            home: parts.partition.clone(),
            source: source.clone(),
            called: called.clone(),
            bundle: self.peerings().bundles().await?.get().iter().find(|it| Some(&it.peer) == peer).cloned(),
            exports: exports::effective(&*parts.exports, &*parts.config, &destination.partition).await?.get(),
            instances: parts.catalog.instances(destination.clone()).await?.get(),
            mesh_instances: parts.catalog.mesh_instances(destination.clone()).await?.get(),
            destination,
            peering,
            gateways,
            policy,
        })
    }
}
