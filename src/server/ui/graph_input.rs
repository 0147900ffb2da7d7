//! Selects the data for the service graph. Merges the traffic reports for each pair of services,
//! and keeps only as many services and edges as the web UI can draw.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use crate::{
    mesh::Mesh,
    model::{
        Datacenter, Partition, ServiceKey,
        instance::Instances,
        peering::status::Peering,
        traffic::{
            edge::{Edge, Observer, is_placeholder, unknown_placeholder},
            figures::Figures,
        },
    },
    policy::intentions::policy::Policy,
    runtime::error::Error,
};

/// The most services in a graph.
const MAX_SERVICES: usize = 1000;
/// The most edges in a graph.
const MAX_EDGES: usize = 4000;

/// The source and the destination of an edge.
type ServicePair = (ServiceKey, ServiceKey);
type TrafficByPair = BTreeMap<ServicePair, Figures>;

/// The instances of one service that the token may see.
#[derive(Default)]
pub(crate) struct VisibleInstances {
    pub(crate) instances: Instances,
    /// Empty for an imported service, because a peer does not reveal its sidecars.
    pub(crate) sidecars: Instances,
    /// The permission that the token lacks to see every instance and sidecar, if it lacks one.
    pub(crate) missing_permission: Option<Error>,
}

/// The data from which a [`Graph`](super::graph::Graph) is built.
pub(crate) struct GraphInput {
    pub(super) datacenter: Datacenter,
    pub(super) partition: Partition,
    /// The period that `traffic` covers.
    pub(super) window: Duration,
    pub(crate) traffic: TrafficByPair,
    pub(crate) services: BTreeMap<ServiceKey, VisibleInstances>,
    /// `None` if the token may not read peerings.
    pub(crate) peerings: Option<Vec<Peering>>,
    /// The partitions that are in use, if the graph's partition is not among them.
    pub(crate) other_partitions: Option<BTreeSet<Partition>>,
    /// The intentions of each local destination, if the token may read them.
    pub(crate) policies: BTreeMap<ServiceKey, Arc<Policy>>,
    pub(super) omitted_services: usize,
    pub(super) omitted_edges: usize,
}

impl GraphInput {
    /// Selects the services and edges to draw, from the reported `edges` and the services that are
    /// `registered` in the catalog. The caller then fills in the instances, peerings and policies.
    ///
    /// Local registered services are selected first, up to half of [`MAX_SERVICES`]. Next come the
    /// edges with the services at their ends, and then the remaining registered services.
    pub(crate) fn new(
        mesh: &Mesh,
        edges: Vec<Edge>,
        window: Duration,
        registered: BTreeSet<ServiceKey>,
    ) -> Self {
        let edges = sort_by_priority(merge_observers(edges), &registered);
        let total_edges = edges.len();
        let total_services = edges
            .iter()
            .flat_map(|((source, destination), _)| [source, destination])
            .chain(&registered)
            .collect::<BTreeSet<_>>()
            .len();
        let mut services: BTreeSet<_> = registered
            .iter()
            .filter(|service| service.peer.is_none())
            .take(MAX_SERVICES / 2)
            .cloned()
            .collect();
        let mut traffic = TrafficByPair::new();
        for ((source, destination), figures) in edges {
            let new_services = [&source, &destination]
                .into_iter()
                .filter(|service| !services.contains(*service))
                .count();
            if traffic.len() < MAX_EDGES && services.len() + new_services <= MAX_SERVICES {
                services.extend([source.clone(), destination.clone()]);
                traffic.insert((source, destination), figures);
            }
        }
        let remaining: Vec<_> = registered
            .difference(&services)
            .take(MAX_SERVICES - services.len())
            .cloned()
            .collect();
        services.extend(remaining);
        Self {
            datacenter: mesh.datacenter().clone(),
            partition: mesh.partition_name().clone(),
            window,
            omitted_services: total_services - services.len(),
            omitted_edges: total_edges - traffic.len(),
            traffic,
            services: services
                .into_iter()
                .map(|service| (service, VisibleInstances::default()))
                .collect(),
            peerings: None,
            other_partitions: None,
            policies: BTreeMap::new(),
        }
    }
}

/// Sorts the edges in the order in which they get space in the graph.
///
/// Edges between two `registered` services come first, starting with the busiest. A peer or a local
/// workload can forge the names and counts of any other edge. Those other edges are therefore
/// taken round-robin by *party*, which is the peer or the service that could have forged the edge.
/// No party can then crowd out the edges of the other parties.
fn sort_by_priority(
    traffic: TrafficByPair,
    registered: &BTreeSet<ServiceKey>,
) -> Vec<(ServicePair, Figures)> {
    let mut edges: Vec<_> = traffic.into_iter().collect();
    edges.sort_by_key(|(_, figures)| Reverse(figures.requests.max(figures.connections)));
    let mut edges_by_party = BTreeMap::<ServiceKey, usize>::new();
    let mut next_round = |party| {
        let count = edges_by_party.entry(party).or_default();
        *count += 1;
        *count
    };
    let mut by_round = Vec::new();
    for ((source, destination), figures) in edges {
        let round = if registered.contains(&source) && registered.contains(&destination) {
            0
        } else if source.peer.is_some() {
            // A peer chooses the names of its services, so they all count as one party.
            next_round(unknown_placeholder(&source.scope()))
        } else {
            next_round(source.clone()).max(next_round(destination.clone()))
        };
        by_round.push((round, ((source, destination), figures)));
    }
    // The sort is stable, so the busiest edges stay first within each round.
    by_round.sort_by_key(|(round, _)| *round);
    by_round.into_iter().map(|(_, edge)| edge).collect()
}

/// Merges the counts that the source, a gateway and the destination report for the same traffic.
fn merge_observers(mut edges: Vec<Edge>) -> TrafficByPair {
    let mut traffic = TrafficByPair::new();
    // `Figures::merge_observations` expects the observer that is nearer to the source first.
    edges.sort_by_key(|edge| edge.observer);
    for Edge {
        observer,
        source,
        destination,
        mut figures,
    } in edges
    {
        // A gateway that passes TLS through cannot identify the source, and reports a placeholder
        // name. The source and the destination count the same traffic under their real names, so
        // keep only what they cannot report: the connections from a peer that failed at the
        // gateway.
        if observer == Observer::Gateway && is_placeholder(&source) {
            let errors = figures.errors;
            if errors == 0 || source.peer.is_none() {
                continue;
            }
            figures = Figures::default();
            figures.connections = errors;
            figures.errors = errors;
        }
        let merged = traffic.entry((source, destination)).or_default();
        *merged = Figures::merge_observations(merged, &figures);
    }
    traffic
}
