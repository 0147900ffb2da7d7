//! What a graph is made from: one count for each pair of services, and as many services as can be drawn.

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
            edge::{Edge, Observer, is_placeholder, unknown_in},
            figures::Figures,
        },
    },
    policy::intentions::policy::Policy,
};

const MAX_SERVICES: usize = 1000;
const MAX_EDGES: usize = 4000;

/// By source and destination.
type TrafficByPair = BTreeMap<(ServiceKey, ServiceKey), Figures>;

pub(crate) struct GraphInput {
    pub(super) datacenter: Datacenter,
    pub(super) partition: Partition,
    /// What the figures cover.
    pub(super) time: Duration,
    pub(crate) traffic: TrafficByPair,
    pub(crate) services: BTreeMap<ServiceKey, Instances>,
    pub(crate) peerings: Vec<Peering>,
    /// Of the local destinations whose intentions may be shown.
    pub(crate) policies: BTreeMap<ServiceKey, Arc<Policy>>,
    /// Services, and edges.
    pub(super) omitted: (usize, usize),
}

impl GraphInput {
    /// Half the room is kept for our own `listed` services. Then come edges with their ends, and the other services.
    pub(crate) fn new(
        mesh: &Mesh,
        (edges, time): (Vec<Edge>, Duration),
        listed: BTreeSet<ServiceKey>,
    ) -> Self {
        let edges = by_rank(reconciled(edges), &listed);
        let ends = edges
            .iter()
            .flat_map(|((source, destination), _)| [source, destination]);
        let counts = (BTreeSet::from_iter(ends.chain(&listed)).len(), edges.len());
        let ours = listed
            .iter()
            .filter(|service| service.peer.is_none())
            .take(MAX_SERVICES / 2);
        let (mut services, mut traffic) =
            (BTreeSet::from_iter(ours.cloned()), TrafficByPair::new());
        for (ends, figures) in edges {
            let new = [&ends.0, &ends.1]
                .into_iter()
                .filter(|end| !services.contains(*end))
                .count();
            if traffic.len() < MAX_EDGES && services.len() + new <= MAX_SERVICES {
                services.extend(<[_; 2]>::from(ends.clone()));
                traffic.insert(ends, figures);
            }
        }
        let rest = Vec::from_iter(
            listed
                .difference(&services)
                .take(MAX_SERVICES - services.len())
                .cloned(),
        );
        services.extend(rest);
        Self {
            datacenter: mesh.datacenter().clone(),
            partition: mesh.partition_name().clone(),
            time,
            omitted: (counts.0 - services.len(), counts.1 - traffic.len()),
            traffic,
            services: services
                .into_iter()
                .map(|service| (service, Instances::new()))
                .collect(),
            peerings: Vec::new(),
            policies: BTreeMap::new(),
        }
    }
}

/// Edges between `listed` services come first, and the busiest of those. Names and figures of the rest can be made
/// up, so whoever could have done that takes turns with the others.
fn by_rank(
    traffic: TrafficByPair,
    listed: &BTreeSet<ServiceKey>,
) -> Vec<((ServiceKey, ServiceKey), Figures)> {
    let (mut edges, mut turns) = (
        Vec::from_iter(traffic),
        BTreeMap::<ServiceKey, usize>::new(),
    );
    edges.sort_by_key(|(_, figures)| Reverse(figures.requests.max(figures.connections)));
    let mut turn = |author| {
        *turns
            .entry(author)
            .and_modify(|turn| *turn += 1)
            .or_insert(1)
    };
    let mut rank = |(source, destination): &(ServiceKey, ServiceKey)| match &source.peer {
        _ if listed.contains(source) && listed.contains(destination) => 0,
        Some(_) => turn(unknown_in(&source.scope())),
        None => turn(source.clone()).max(turn(destination.clone())),
    };
    let mut ranked = Vec::from_iter(edges.into_iter().map(|edge| (rank(&edge.0), edge)));
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, edge)| edge).collect()
}

fn reconciled(mut edges: Vec<Edge>) -> TrafficByPair {
    let mut traffic = TrafficByPair::new();
    edges.sort_by_key(|edge| edge.observer);
    for Edge {
        observer,
        source,
        destination,
        mut figures,
    } in edges
    {
        // What a gateway passes through unseen, its ends count under their names. Only a peer's failures are news.
        if observer == Observer::Gateway && is_placeholder(&source) {
            let errors = figures.errors;
            figures = Figures::default();
            (figures.connections, figures.errors) = (errors, errors);
            if errors == 0 || source.peer.is_none() {
                continue;
            }
        }
        let nearer = traffic.entry((source, destination)).or_default();
        *nearer = Figures::reconciled(nearer, &figures);
    }
    traffic
}
