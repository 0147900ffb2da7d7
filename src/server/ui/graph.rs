//! The answer of `GET /v1/meshpact/graph`. `page/api.js` has its other end.

use std::{collections::BTreeMap, sync::Arc};

use serde::Serialize;

use super::{
    graph_input::GraphInput,
    layout::Layout,
    summary::{Summary, TrafficStatus},
};
use crate::model::{
    Namespace, Partition, PeerName, ServiceKey,
    peering::status::{Peering, PeeringState},
    traffic::edge::is_placeholder,
};

/// Of a peer's imports and exports, which it alone decides the number of.
const MAX_NAMES: usize = 200;

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Graph {
    partition: Partition,
    seconds: f64,
    /// Home is the first.
    pub(super) clusters: Vec<GraphCluster>,
    pub(super) namespaces: Vec<GraphItem>,
    pub(super) nodes: Vec<GraphNode>,
    pub(super) edges: Vec<GraphEdge>,
    omitted_nodes: usize,
    omitted_edges: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) layout: Option<Arc<Layout>>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct GraphCluster {
    #[serde(flatten)]
    pub(super) group: GraphItem,
    home: bool,
    /// `None` for home, and without the right to read peerings.
    peering: Option<Status>,
}

/// What a node and a box have in common.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct GraphItem {
    #[serde(rename = "ID")]
    pub(super) id: String,
    pub(super) name: String,
    /// The ID of the box that it is in.
    pub(super) parent: Option<String>,
    inbound: Summary,
    outbound: Summary,
    within: Summary,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct GraphNode {
    #[serde(flatten)]
    pub(super) group: GraphItem,
    /// Where it lives, for people.
    pub(super) place: String,
    pub(super) peer: Option<PeerName>,
    partition: Partition,
    namespace: Namespace,
    instances: usize,
    healthy: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct GraphEdge {
    #[serde(rename = "ID")]
    pub(super) id: String,
    pub(super) source: String,
    pub(super) destination: String,
    state: TrafficStatus,
    traffic: Summary,
    intention: Ruling,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Ruling {
    /// `None` if it depends on the request, or is not known here.
    allowed: Option<bool>,
    text: String,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Status {
    state: PeeringState,
    datacenter: String,
    last_error: Option<String>,
    problems: Arc<BTreeMap<String, String>>,
    data_age_seconds: Option<f64>,
    imports: NameTable,
    exports: NameTable,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct NameTable {
    count: usize,
    first: Vec<String>,
}

/// The IDs of a service's cluster, of its namespace, and its own. No name has a `/`.
fn ids(
    ServiceKey {
        partition,
        peer,
        namespace,
        name,
    }: &ServiceKey,
) -> [String; 3] {
    let namespace = format!("{}/{partition}/{namespace}", cluster_id(peer.as_ref()));
    [
        cluster_id(peer.as_ref()),
        namespace.clone(),
        format!("{namespace}/{name}"),
    ]
}

fn cluster_id(peer: Option<&PeerName>) -> String {
    peer.map_or("home".into(), |peer| format!("peer:{peer}"))
}

impl Graph {
    pub(crate) fn new(survey: GraphInput) -> Self {
        let mut groups = BTreeMap::new();
        let peers = survey
            .peerings
            .iter()
            .map(|it| &it.name)
            .chain(survey.services.keys().flat_map(|it| &it.peer));
        let peers = BTreeMap::from_iter(
            peers
                .map(Some)
                .chain([None])
                .map(|peer| (cluster_id(peer), peer)),
        );
        let mut add = |id: &String, name: &str, parent: Option<&String>| {
            groups
                .entry(id.clone())
                .or_insert_with(|| GraphItem::new(id, name, parent));
        };
        peers
            .iter()
            .for_each(|(id, peer)| add(id, survey.cluster_name(*peer), None));
        for service in survey.services.keys() {
            let [cluster, namespace, own] = ids(service);
            add(&namespace, &survey.namespace_name(service), Some(&cluster));
            add(&own, service.name.as_str(), Some(&namespace));
        }
        let edges = Vec::from_iter(survey.traffic.iter().map(
            |((source, destination), figures)| {
                let (from, to, traffic) = (
                    ids(source),
                    ids(destination),
                    Summary::of(figures.clone(), survey.time),
                );
                from.iter()
                    .zip(&to)
                    .for_each(|(from, to)| count(&mut groups, from, to, &traffic));
                let ([.., from], [.., to], intention) =
                    (from, to, survey.ruling(source, destination));
                GraphEdge {
                    id: format!("{from}*{to}"),
                    source: from,
                    destination: to,
                    state: traffic.state(),
                    traffic,
                    intention,
                }
            },
        ));
        let nodes = Vec::from_iter(survey.services.iter().filter_map(|(service, instances)| {
            Some(GraphNode {
                group: groups.remove(&ids(service)[2])?,
                place: survey.place(service),
                peer: service.peer.clone(),
                partition: service.partition.clone(),
                namespace: service.namespace.clone(),
                instances: instances.len(),
                healthy: instances
                    .iter()
                    .filter(|instance| instance.weight() > 0)
                    .count(),
            })
        }));
        let clusters = Vec::from_iter(peers.iter().filter_map(|(id, peer)| {
            let peering = survey
                .peerings
                .iter()
                .find(|peering| Some(&peering.name) == *peer);
            Some(GraphCluster {
                group: groups.remove(id)?,
                home: peer.is_none(),
                peering: peering.map(Status::of),
            })
        }));
        Self {
            partition: survey.partition.clone(),
            seconds: survey.time.as_secs_f64(),
            clusters,
            namespaces: groups.into_values().collect(),
            nodes,
            edges,
            omitted_nodes: survey.omitted.0,
            omitted_edges: survey.omitted.1,
            layout: None,
        }
    }
}

fn count(groups: &mut BTreeMap<String, GraphItem>, from: &str, to: &str, traffic: &Summary) {
    let mut add = |id, which: fn(&mut GraphItem) -> &mut Summary| {
        groups.get_mut(id).map(|it| which(it).add(traffic))
    };
    if from == to {
        add(from, |group| &mut group.within);
    } else {
        add(from, |group| &mut group.outbound);
        add(to, |group| &mut group.inbound);
    }
}

impl GraphInput {
    fn cluster_name<'a>(&'a self, peer: Option<&'a PeerName>) -> &'a str {
        peer.map_or(self.datacenter.as_str(), PeerName::as_str)
    }

    fn namespace_name(
        &self,
        ServiceKey {
            partition,
            namespace,
            ..
        }: &ServiceKey,
    ) -> String {
        if *partition == self.partition {
            namespace.to_string()
        } else {
            format!("{partition}/{namespace}")
        }
    }

    fn place(&self, service: &ServiceKey) -> String {
        match (
            self.cluster_name(service.peer.as_ref()),
            self.namespace_name(service).as_str(),
        ) {
            (cluster, "default") => cluster.into(),
            (cluster, namespace) => format!("{cluster} · {namespace}"),
        }
    }

    fn ruling(&self, source: &ServiceKey, destination: &ServiceKey) -> Ruling {
        let text = match (&destination.peer, self.policies.get(destination)) {
            (Some(peer), _) => format!("decided in {peer}, and only it knows by which intention"),
            _ if is_placeholder(source) || is_placeholder(destination) => {
                "not known without both names".into()
            }
            (None, None) => "not shown: the token may not read this service's intentions".into(),
            (None, Some(policy)) => {
                let decision = policy.decide(source);
                let allowed = (!decision.depends_on_request()).then(|| decision.is_allowed());
                return Ruling {
                    allowed,
                    text: decision.in_general(),
                };
            }
        };
        Ruling {
            allowed: None,
            text,
        }
    }
}

impl GraphItem {
    fn new(id: &str, name: &str, parent: Option<&String>) -> Self {
        let (inbound, outbound, within) = Default::default();
        Self {
            id: id.into(),
            name: name.into(),
            parent: parent.cloned(),
            inbound,
            outbound,
            within,
        }
    }
}

impl Status {
    fn of(peering: &Peering) -> Self {
        let names = |all: &[String]| NameTable {
            count: all.len(),
            first: all.iter().take(MAX_NAMES).cloned().collect(),
        };
        Self {
            state: peering.state,
            datacenter: peering.remote_datacenter.clone(),
            last_error: peering.last_error.clone(),
            problems: peering.problems.clone(),
            data_age_seconds: peering.data_age().map(|age| age.as_secs_f64()),
            imports: names(&peering.imported_services),
            exports: names(&peering.exported_services),
        }
    }
}
