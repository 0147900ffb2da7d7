//! Reads what a [`Diagnosis`] is worked out from.

use super::routing::{
    endpoint::LocalCluster,
    follow::{Followed, RoutingSources},
    table::{CallerKind, RouteTable},
};
use crate::{
    mesh::{Mesh, configured},
    model::{
        ConfigEntry, ConfigKey, ConfigKind, PeerName, Scope, ServiceKey,
        gateway::as_told_to,
        target::{Hints, Source, Target},
    },
    policy::why::{Branching, Diagnosis, DiagnosisInputs},
    runtime::error::{Error, Result, ResultExt, ensure},
};

const MAX_NAMESAKES: usize = 3;

/// What the router does with one share of a name's calls: the service that it takes, whether by failover, and why it
/// has no endpoint.
type Choice = (Option<ServiceKey>, bool, Option<Error>);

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
    pub async fn why(
        &self,
        source: impl Into<Source>,
        destination: impl Into<Target>,
    ) -> Result<Diagnosis> {
        let (source, called) = self.ends(&source.into(), &destination.into())?;
        ensure!(
            source.peer.is_none() || called.peer.is_none(),
            Invalid,
            "both ends are peers', and this cluster knows nothing of their calls"
        );
        // A call starts in its caller's partition, and a peer's in the one that exports.
        let mesh = self.in_partition(if source.peer.is_some() {
            &called.partition
        } else {
            &source.partition
        });
        let mut branches = Vec::new();
        for (service, fails_over, dead_end) in mesh.choices(&source, &called).await? {
            let target = match service {
                Some(service) => Some(mesh.evidence(&source, &called, service).await?),
                None => None,
            };
            branches.push(Branching {
                target,
                fails_over,
                dead_end,
            });
        }
        let callers = match source.peer {
            Some(_) => None,
            None => Some(
                mesh.catalog_part()
                    .mesh_instances(source.clone())
                    .await?
                    .get(),
            ),
        };
        Ok(Diagnosis::new(
            (source, called),
            &branches,
            callers.as_deref(),
        ))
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
        let home = self.partition_name();
        Ok((
            source.0.key(home).at("Source")?,
            destination.key(home).at("Destination")?,
        ))
    }

    async fn is_called_by(
        &self,
        peer: &PeerName,
        source: &ServiceKey,
        called: &ServiceKey,
    ) -> Result<bool> {
        let status = self.peerings().get(peer.as_str()).await?.get();
        let is_imported = status
            .iter()
            .flat_map(|it| it.imported_services.iter())
            .any(|it| called.is_listed_as(it));
        let theirs = ServiceKey {
            peer: Some(peer.clone()),
            ..source.clone()
        };
        let policy = self.intentions_part().policy(called.clone()).await?.get();
        let is_meant = self.exports().watch().await?.get().covers(called, peer)
            || policy.decide(&theirs).entry().is_some();
        let services = self.catalog().services().await?.get();
        Ok(!is_imported && (is_meant || (services.contains(called) && !services.contains(source))))
    }

    async fn choices(&self, source: &ServiceKey, called: &ServiceKey) -> Result<Vec<Choice>> {
        let called = called.clone();
        let home = LocalCluster::new(self, self.identity().roots().await?.get().trust_domain());
        let vantage = if source.peer.is_some() {
            CallerKind::Arrival
        } else {
            CallerKind::Service(source.clone())
        };
        let origins =
            RoutingSources::new(self, &self.peerings().bundles().await?, self.lifecycle());
        let table = Followed::new(&origins, move |reads, _| {
            RouteTable::<()>::compile(reads, (&home, &vantage), (&called, &Hints::default()), None)
        });
        let summarise = |table: &RouteTable<()>| {
            let mut choices = Vec::new();
            for branch in table.branches() {
                let first = branch.leg.targets.first().map(|target| &target.service);
                let taken = branch
                    .backends()
                    .next()
                    .and_then(|it| it.endpoint.service.as_deref())
                    .or(first);
                let choice = (taken.cloned(), taken != first, branch.why_empty.clone());
                if !choices.contains(&choice) {
                    choices.push(choice);
                }
            }
            choices
        };
        table.read(summarise).await
    }

    /// Our peers, and the services that are called like `absent` in another namespace or cluster.
    async fn namesakes(&self, absent: &ServiceKey) -> Result<(Vec<PeerName>, Vec<ServiceKey>)> {
        // A hint is no reason to ask for the right to read peerings.
        let peerings = self
            .peerings()
            .list()
            .await
            .map(|all| all.get())
            .unwrap_or_default();
        let (peers, mut namesakes) = (
            Vec::from_iter(peerings.iter().map(|it| it.name.clone())),
            Vec::new(),
        );
        for peer in [None].into_iter().chain(peers.iter().cloned().map(Some)) {
            let all = self
                .catalog_part()
                .services(Scope::new(absent.partition.clone(), peer))
                .await?
                .get();
            namesakes.extend(
                all.iter()
                    .filter(|it| it.name == absent.name && *it != absent)
                    .cloned(),
            );
        }
        namesakes.truncate(MAX_NAMESAKES);
        Ok((peers, namesakes))
    }

    async fn evidence(
        &self,
        source: &ServiceKey,
        called: &ServiceKey,
        destination: ServiceKey,
    ) -> Result<DiagnosisInputs> {
        let peer = source.peer.as_ref().or(destination.peer.as_ref());
        let peering = match peer {
            Some(peer) => Option::clone(&self.peerings().get(peer.as_str()).await?.get()),
            None => None,
        };
        let gateways = match &source.peer {
            Some(peer) => {
                let networks = ConfigKey::only(ConfigKind::GatewayNetworks, self.partition_name())?;
                let networks = self.config_part().entry(networks).await?.get();
                let all = self
                    .catalog_part()
                    .gateways(self.partition_name().clone())
                    .await?
                    .get();
                as_told_to(
                    peer,
                    &all,
                    Option::as_ref(&networks).and_then(ConfigEntry::as_networks),
                )
            }
            None => Vec::new(),
        };
        let policy = match destination.peer {
            Some(_) => None,
            None => Some(
                self.intentions_part()
                    .policy(destination.clone())
                    .await?
                    .get(),
            ),
        };
        let instances = self
            .catalog_part()
            .instances(destination.clone())
            .await?
            .get();
        let mesh_instances = self
            .catalog_part()
            .mesh_instances(destination.clone())
            .await?
            .get();
        let is_absent = instances.is_empty() && mesh_instances.is_empty();
        let (peers, namesakes) = if is_absent {
            self.namesakes(&destination).await?
        } else {
            Default::default()
        };
        Ok(DiagnosisInputs {
            datacenter: self.datacenter().clone(),
            home: self.partition_name().clone(),
            source: source.clone(),
            called: called.clone(),
            bundle: self
                .peerings()
                .bundles()
                .await?
                .get()
                .iter()
                .find(|it| Some(&it.peer) == peer)
                .cloned(),
            exports: configured::effective_exports(
                &**self.exports_part(),
                &**self.config_part(),
                &destination.partition,
            )
            .await?
            .get(),
            instances,
            mesh_instances,
            peers,
            namesakes,
            destination,
            peering,
            gateways,
            policy,
        })
    }
}
