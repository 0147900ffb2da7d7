//! Implements [`Mesh::why`]: gathers the routing, catalog, peering and intention state from which
//! `policy::why` builds a [`Diagnosis`].

use super::routing::{
    discovery::LocalCluster,
    dynamic_watch::DynamicWatch,
    inputs::RoutingSources,
    table::{CallerKind, RouteTable},
};
use crate::{
    mesh::Mesh,
    model::{
        ConfigEntry, ConfigKey, ConfigKind, PeerName, Scope, ServiceKey,
        gateway::advertised_to,
        target::{Source, Target, UpstreamOptions},
    },
    policy::why::{Diagnosis, DiagnosisInputs, SplitOutcome},
    runtime::error::{Error, Result, ResultExt, ensure},
};

/// The most services with the same name that a diagnosis suggests in place of a missing service.
const MAX_SAME_NAMED: usize = 3;

/// Where routing currently sends one split (a weighted share) of the calls to a service.
#[derive(PartialEq)]
struct RoutingDecision {
    /// The service that the calls are routed to, or `None` if the discovery chain cannot be
    /// compiled.
    service: Option<ServiceKey>,
    /// Whether that service is a failover target and not the primary target.
    fails_over: bool,
    /// Why there is no endpoint, if there is none.
    error: Option<Error>,
}

impl Mesh {
    /// Explains why `source` cannot call `destination`, or reports that nothing in this cluster
    /// prevents the call. One of the two may be a service in a peer cluster.
    ///
    /// The diagnosis follows routers, splitters and failover. No traffic is sent.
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
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if a name is malformed, and with `Denied` or `Unavailable` if the
    /// mesh's state cannot be read. A call that would fail is not an error.
    pub async fn why(
        &self,
        source: impl Into<Source>,
        destination: impl Into<Target>,
    ) -> Result<Diagnosis> {
        let (source, requested) = self.service_keys(&source.into(), &destination.into())?;
        ensure!(
            source.peer.is_none() || requested.peer.is_none(),
            Invalid,
            "both ends are in peer clusters, and this cluster has no information about calls between them"
        );
        // Routing starts in the caller's partition. For a caller in a peer cluster, it starts in
        // the partition that exports the service.
        let mesh = self.in_partition(if source.peer.is_some() {
            &requested.partition
        } else {
            &source.partition
        });
        let mut split_outcomes = Vec::new();
        for RoutingDecision {
            service,
            fails_over,
            error,
        } in mesh.routing_decisions(&source, &requested).await?
        {
            let target = match service {
                Some(service) => Some(mesh.diagnosis_inputs(&source, &requested, service).await?),
                None => None,
            };
            split_outcomes.push(SplitOutcome {
                target,
                fails_over,
                routing_error: error,
            });
        }
        let source_instances = match source.peer {
            Some(_) => None,
            None => Some(
                mesh.catalog_part()
                    .mesh_instances(source.clone())
                    .await?
                    .get(),
            ),
        };
        Ok(Diagnosis::new(
            (source, requested),
            &split_outcomes,
            source_instances.as_deref(),
        ))
    }

    /// Runs [`why`](Self::why) for a call between this cluster and `peer`, and infers which end of
    /// the call is in `peer` if neither end names a peer.
    ///
    /// The source is taken to be in `peer` if `destination` is not imported from `peer`, and
    /// either:
    ///
    /// - `destination` is exported to `peer`, or has an intention that matches that source in
    ///   `peer`; or
    /// - the local catalog has `destination` and does not have `source`.
    ///
    /// Otherwise the destination is taken to be in `peer`.
    ///
    /// # Errors
    ///
    /// Fails as [`why`](Self::why) does. Also fails with `Invalid` if `peer` is malformed, or if
    /// `source` or `destination` names a different peer.
    pub async fn why_across(
        &self,
        peer: &str,
        source: impl Into<Source>,
        destination: impl Into<Target>,
    ) -> Result<Diagnosis> {
        let mut source = source.into();
        let mut destination = destination.into();
        let (caller, requested) = self.service_keys(&source, &destination)?;
        let name: PeerName = peer.parse().at("Peer")?;
        let named_peer = caller.peer.as_ref().or(requested.peer.as_ref());
        ensure!(
            named_peer.is_none_or(|named_peer| *named_peer == name),
            Invalid.at("Peer"),
            "differs from the peer named in the source or the destination"
        );
        if named_peer.is_none() {
            let end_in_peer = if self.is_source_in_peer(&name, &caller, &requested).await? {
                &mut source.0
            } else {
                &mut destination
            };
            end_in_peer.peer = Some(peer.into());
        }
        self.why(source, destination).await
    }

    /// Validates both names, and returns the keys of the source and the destination, in that order.
    fn service_keys(
        &self,
        source: &Source,
        destination: &Target,
    ) -> Result<(ServiceKey, ServiceKey)> {
        source.check_mesh_name()?;
        destination.check_mesh_name()?;
        let partition = self.partition_name();
        Ok((
            source.0.key(partition).at("Source")?,
            destination.key(partition).at("Destination")?,
        ))
    }

    /// Infers whether the source, rather than the destination, is the end that is in `peer`.
    /// [`why_across`](Self::why_across) gives the rule.
    async fn is_source_in_peer(
        &self,
        peer: &PeerName,
        source: &ServiceKey,
        requested: &ServiceKey,
    ) -> Result<bool> {
        let status = self.peerings().get(peer.as_str()).await?.get();
        let is_imported = status
            .iter()
            .flat_map(|peering| peering.imported_services.iter())
            .any(|listed| requested.is_listed_as(listed));
        let source_in_peer = ServiceKey {
            peer: Some(peer.clone()),
            ..source.clone()
        };
        let policy = self
            .intentions_part()
            .policy(requested.clone())
            .await?
            .get();
        // A decision has an entry only if an intention matched, whether it allows or denies.
        let expects_peer = self
            .exports_part()
            .exports(requested.partition.clone())
            .await?
            .get()
            .covers(requested, peer)
            || policy.decide(&source_in_peer).entry().is_some();
        let services = self.catalog().services().await?.get();
        Ok(!is_imported
            && (expects_peer || (services.contains(requested) && !services.contains(source))))
    }

    /// Compiles the route table for `requested`, and returns its distinct routing decisions.
    async fn routing_decisions(
        &self,
        source: &ServiceKey,
        requested: &ServiceKey,
    ) -> Result<Vec<RoutingDecision>> {
        let requested = requested.clone();
        let local = LocalCluster::new(self, self.identity().roots().await?.get().trust_domain());
        let caller_kind = if source.peer.is_some() {
            CallerKind::GatewayIngress
        } else {
            CallerKind::Service(source.clone())
        };
        let sources =
            RoutingSources::new(self, &self.peerings().bundles().await?, self.lifecycle());
        let table = DynamicWatch::new(&sources, move |inputs, _| {
            RouteTable::<()>::compile(
                inputs,
                &local,
                &caller_kind,
                &requested,
                &UpstreamOptions::default(),
                None,
            )
        });
        let summarise = |table: &RouteTable<()>| {
            let mut decisions = Vec::new();
            for route_target in table.targets() {
                let primary = route_target
                    .split
                    .targets
                    .first()
                    .map(|target| &target.service);
                let selected = route_target
                    .backends()
                    .next()
                    .and_then(|backend| backend.endpoint.service.as_deref())
                    .or(primary);
                let decision = RoutingDecision {
                    service: selected.cloned(),
                    fails_over: selected != primary,
                    error: route_target.no_endpoint_error.clone(),
                };
                if !decisions.contains(&decision) {
                    decisions.push(decision);
                }
            }
            decisions
        };
        table.read(summarise).await
    }

    /// Returns the names of this cluster's peers, and the services that have the same name as
    /// `missing` in another namespace or cluster.
    async fn find_same_named(
        &self,
        missing: &ServiceKey,
    ) -> Result<(Vec<PeerName>, Vec<ServiceKey>)> {
        // The result is only a hint, so ignore a failure to list the peerings. The ACL token may
        // lack permission to read them.
        let peerings = self
            .peerings()
            .list()
            .await
            .map(|peerings| peerings.get())
            .unwrap_or_default();
        let peers: Vec<_> = peerings
            .iter()
            .map(|peering| peering.name.clone())
            .collect();
        let mut same_named = Vec::new();
        for peer in [None].into_iter().chain(peers.iter().cloned().map(Some)) {
            let services = self
                .catalog_part()
                .services(Scope::new(missing.partition.clone(), peer))
                .await?
                .get();
            same_named.extend(
                services
                    .iter()
                    .filter(|other| other.name == missing.name && *other != missing)
                    .cloned(),
            );
        }
        same_named.truncate(MAX_SAME_NAMED);
        Ok((peers, same_named))
    }

    /// Gathers the state that affects a call to `requested` which is routed to `destination`.
    async fn diagnosis_inputs(
        &self,
        source: &ServiceKey,
        requested: &ServiceKey,
        destination: ServiceKey,
    ) -> Result<DiagnosisInputs> {
        let peer = source.peer.as_ref().or(destination.peer.as_ref());
        let peering = match peer {
            Some(peer) => Option::clone(&self.peerings().get(peer.as_str()).await?.get()),
            None => None,
        };
        let gateways = match &source.peer {
            Some(peer) => {
                let networks =
                    ConfigKey::singleton(ConfigKind::GatewayNetworks, self.partition_name())?;
                let networks = self.config_part().entry(networks).await?.get();
                let all_gateways = self
                    .catalog_part()
                    .gateways(self.partition_name().clone())
                    .await?
                    .get();
                advertised_to(
                    peer,
                    &all_gateways,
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
        let is_missing = instances.is_empty() && mesh_instances.is_empty();
        let (peers, same_named) = if is_missing {
            self.find_same_named(&destination).await?
        } else {
            Default::default()
        };
        let exports = self.effective_exports().unshared();
        let exports = exports.watch(&destination.partition).await?;
        Ok(DiagnosisInputs {
            datacenter: self.datacenter().clone(),
            local_partition: self.partition_name().clone(),
            source: source.clone(),
            called: requested.clone(),
            bundle: self
                .peerings()
                .bundles()
                .await?
                .get()
                .iter()
                .find(|bundle| Some(&bundle.peer) == peer)
                .cloned(),
            exports: exports.get(),
            instances,
            mesh_instances,
            peers,
            same_name_services: same_named,
            destination,
            peering,
            gateways,
            policy,
        })
    }
}
