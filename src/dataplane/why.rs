//! Implements [`Mesh::why`]: gathers the routing, catalog, peering and intention state from which
//! `policy::why` builds a [`Diagnosis`].

use std::collections::BTreeSet;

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
        tunnel,
    },
    policy::why::{
        Diagnosis, DiagnosisInputs, SplitOutcome,
        caller::{CallerInputs, Presence},
    },
    runtime::error::{Error, Result, ResultExt, ensure},
};

/// The most services that a diagnosis suggests in place of a missing service.
const MAX_SUGGESTIONS: usize = 3;
/// The most services whose routing is searched for the one that leads to an observed destination.
const MAX_ROUTES_SEARCHED: usize = 32;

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
    /// The diagnosis follows routers, splitters and failover. No traffic is sent; for that, pass
    /// the diagnosis to [`check_call`](Self::check_call).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// let east = meshpact::Cluster::builder("east").start().await?;
    /// let _web = east.workload("web").await?.listen("127.0.0.1:0").await?;
    /// let _api = east.workload("api").await?.listen("127.0.0.1:0").await?;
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
        self.diagnose(source, requested, false).await
    }

    /// Works as [`why`](Self::why) does, for an edge on which traffic has been reported.
    ///
    /// Such an edge proves that the source exists. Its `destination` is the service that routing
    /// chose, so the diagnosis starts from the service that the source requested, if that is another.
    pub(crate) async fn why_observed(
        &self,
        source: &ServiceKey,
        destination: &ServiceKey,
    ) -> Result<Diagnosis> {
        let mesh = self.where_routing_starts(source, destination);
        let mut requested = destination.clone();
        for candidate in mesh.services_called(source, destination).await? {
            // The token may be unable to read the routing of an unrelated upstream.
            let decisions = mesh.routing_decisions(source, &candidate).await;
            let mut routed_to = decisions.iter().flatten().flat_map(|it| &it.service);
            if routed_to.any(|service| service == destination) {
                requested = candidate;
                break;
            }
        }
        self.diagnose(source.clone(), requested, true).await
    }

    /// Returns the services that `source` may have requested in order to reach `destination`. The
    /// list is empty if the source can request `destination` itself.
    async fn services_called(
        &self,
        source: &ServiceKey,
        destination: &ServiceKey,
    ) -> Result<Vec<ServiceKey>> {
        let mut called = BTreeSet::new();
        if source.peer.is_some() {
            let exports = self.effective_exports();
            let declared = exports.declared(&destination.partition).await?.get();
            let routed_from = exports.routed_from(destination).await?.get();
            let services = routed_from.iter().chain([destination]);
            let exported = services.filter(|it| declared.is_exported_to(it, &source.scope()));
            called.extend(exported.cloned());
        } else {
            let sidecars = self.catalog_part().mesh_instances(source.clone()).await?;
            for proxy in sidecars.get().iter().flat_map(|it| &it.service.proxy) {
                let targets = proxy
                    .upstreams
                    .iter()
                    .map(|it| it.target(&source.namespace));
                called.extend(targets.filter_map(|target| target.key(&source.partition).ok()));
            }
        }
        if called.contains(destination) {
            return Ok(Vec::new());
        }
        Ok(called.into_iter().take(MAX_ROUTES_SEARCHED).collect())
    }

    /// Returns this mesh in the caller's partition or, for a caller in a peer cluster, in the
    /// partition that exports the service.
    fn where_routing_starts(&self, source: &ServiceKey, requested: &ServiceKey) -> Self {
        self.in_partition(if source.peer.is_some() {
            &requested.partition
        } else {
            &source.partition
        })
    }

    /// Diagnoses calls from `source` to `requested`. `is_observed` says whether traffic from the
    /// source has been reported.
    async fn diagnose(
        &self,
        source: ServiceKey,
        requested: ServiceKey,
        is_observed: bool,
    ) -> Result<Diagnosis> {
        ensure!(
            source.peer.is_none() || requested.peer.is_none(),
            Invalid,
            "both ends are in peer clusters, and this cluster has no information about calls between them"
        );
        let mesh = self.where_routing_starts(&source, &requested);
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
        let caller = match source.peer {
            Some(_) => None,
            None => Some(mesh.caller_inputs(&source, is_observed).await?),
        };
        Ok(Diagnosis::new(
            (source, requested),
            &split_outcomes,
            caller.as_ref(),
        ))
    }

    /// Gathers what the catalog has about the local service `source`.
    async fn caller_inputs(&self, source: &ServiceKey, is_observed: bool) -> Result<CallerInputs> {
        let catalog = self.catalog_part();
        let mesh_instances = catalog.mesh_instances(source.clone()).await?.get();
        let is_registered = !mesh_instances.is_empty()
            || !catalog.instances(source.clone()).await?.get().is_empty();
        let presence = if is_registered {
            Presence::Registered
        } else if is_observed {
            Presence::Observed
        } else {
            // The result is only a hint, so ignore a failure to list the services.
            let services = catalog.services(source.scope()).await;
            let services = services.map(|services| services.get()).unwrap_or_default();
            let similar = services.iter().filter(|other| is_similar(source, other));
            Presence::Unknown {
                similar: similar.take(MAX_SUGGESTIONS).cloned().collect(),
            }
        };
        Ok(CallerInputs {
            mesh_instances,
            presence,
        })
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
        let local = LocalCluster::new(self, &self.identity().roots().await?.get());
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
        same_named.truncate(MAX_SUGGESTIONS);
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
        let mut dial_out_gateways = Vec::new();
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
                let dialing = all_gateways.iter().filter(|it| tunnel::dials_out(it));
                dial_out_gateways.extend(dialing.cloned());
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
        // Exports do not affect a call within one partition, so that takes no permission to read them.
        let exports = if source.scope() == destination.scope() {
            Default::default()
        } else {
            let exports = self.effective_exports().unshared();
            exports.watch(&destination.partition).await?.get()
        };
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
            exports,
            instances,
            mesh_instances,
            peers,
            same_name_services: same_named,
            destination,
            peering,
            gateways,
            dial_out_gateways,
            policy,
        })
    }
}

/// Returns whether a user who wrote `written` may have meant `registered`: the names differ by at
/// most one typing error, in any namespace.
fn is_similar(written: &ServiceKey, registered: &ServiceKey) -> bool {
    written != registered
        && strsim::osa_distance(written.name.as_str(), registered.name.as_str()) <= 1
}
