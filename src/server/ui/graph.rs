//! Builds the response to `GET /v1/meshpact/graph`. `page/api.js` declares the same types for the
//! page.
//!
//! In this module, a *node* is a service in the graph, not a machine in the catalog. An *edge* is
//! the traffic from one service to another.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::Serialize;

use super::{
    graph_input::GraphInput,
    layout::Layout,
    summary::{Summary, TrafficStatus},
};
use crate::model::{
    Namespace, Partition, PeerName, ServiceKey,
    instance::Instances,
    peering::status::{Peering, PeeringState},
    traffic::edge::is_placeholder,
};

/// The most names that are listed for a peering's imports, and for its exports. A peer could
/// otherwise make the response as large as it likes.
const MAX_LISTED_NAMES: usize = 200;

/// The services of one partition and of its peers, and the traffic between them.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Graph {
    partition: Partition,
    /// Set only if nothing shows that `partition` is in use, which suggests a mistyped name. Lists
    /// the partitions that are in use, as far as the token may know them.
    other_partitions: Option<BTreeSet<Partition>>,
    /// Whether the token may read peerings. If not, `clusters` may lack some peers.
    may_read_peerings: bool,
    /// The length of the period that the traffic counts cover.
    seconds: f64,
    /// The local cluster comes first.
    pub(super) clusters: Vec<GraphCluster>,
    pub(super) namespaces: Vec<GraphItem>,
    pub(super) nodes: Vec<GraphNode>,
    pub(super) edges: Vec<GraphEdge>,
    /// The number of services that were left out because of the limit on the graph's size.
    omitted_nodes: usize,
    /// The number of edges that were left out because of the limit on the graph's size.
    omitted_edges: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) layout: Option<Arc<Layout>>,
}

/// The local cluster or a peer.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct GraphCluster {
    #[serde(flatten)]
    pub(super) item: GraphItem,
    /// Whether this is the local cluster.
    home: bool,
    /// `None` for the local cluster, or if the token may not read peerings.
    peering: Option<PeeringStatus>,
}

/// The fields that a service, a namespace and a cluster have in common.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct GraphItem {
    #[serde(rename = "ID")]
    pub(super) id: String,
    pub(super) name: String,
    /// The ID of a service's namespace, or of a namespace's cluster.
    pub(super) parent: Option<String>,
    inbound: Summary,
    outbound: Summary,
    /// The traffic whose source and destination are both in this item.
    within: Summary,
}

/// A service.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct GraphNode {
    #[serde(flatten)]
    pub(super) item: GraphItem,
    /// The service's cluster and namespace, formatted for display.
    pub(super) place: String,
    pub(super) peer: Option<PeerName>,
    partition: Partition,
    namespace: Namespace,
    /// The number of the service's instances that the token may see.
    instances: usize,
    /// How many of those instances can receive traffic.
    healthy: usize,
    /// The number of the service's sidecars that the token may see.
    sidecars: usize,
    /// How many of those sidecars can receive traffic.
    healthy_sidecars: usize,
    /// Names the permission for lack of which these counts may be too low.
    missing_permission: Option<String>,
}

/// The traffic from one service to another. `source` and `destination` are the IDs of nodes.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct GraphEdge {
    #[serde(rename = "ID")]
    pub(super) id: String,
    pub(super) source: String,
    pub(super) destination: String,
    state: TrafficStatus,
    traffic: Summary,
    intention: IntentionDecision,
}

/// What the intentions decide for an edge.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct IntentionDecision {
    /// `None` if the decision depends on the request, or is not known to this server.
    allowed: Option<bool>,
    /// An explanation, for display.
    text: String,
}

/// The state of a peering, as the page shows it.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct PeeringStatus {
    state: PeeringState,
    datacenter: String,
    last_error: Option<String>,
    problems: Arc<BTreeMap<String, String>>,
    data_age_seconds: Option<f64>,
    imports: NameList,
    exports: NameList,
    /// A description of each open tunnel.
    tunnels: NameList,
}

/// A list of service names that may have been cut short. `count` is the length of the full list.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct NameList {
    count: usize,
    /// The first [`MAX_LISTED_NAMES`] names.
    first: Vec<String>,
}

/// The IDs of a service and of the items that contain it.
///
/// Each ID starts with its parent's ID and a `/`. No name contains a `/`, so IDs cannot collide.
struct ServiceIds {
    cluster: String,
    namespace: String,
    service: String,
}

impl ServiceIds {
    fn new(key: &ServiceKey) -> Self {
        let cluster = cluster_id(key.peer.as_ref());
        let namespace = format!("{cluster}/{}/{}", key.partition, key.namespace);
        let service = format!("{namespace}/{}", key.name);
        Self {
            cluster,
            namespace,
            service,
        }
    }
}

/// Returns the ID of a peer, or for `None` the ID of the local cluster.
fn cluster_id(peer: Option<&PeerName>) -> String {
    peer.map_or("home".into(), |peer| format!("peer:{peer}"))
}

fn count_healthy(instances: &Instances) -> usize {
    let healthy = instances.iter().filter(|instance| instance.weight() > 0);
    healthy.count()
}

/// Every cluster, namespace and service of a graph, by ID.
#[derive(Default)]
struct Items(BTreeMap<String, GraphItem>);

impl Items {
    /// Adds an item without traffic, unless there is already an item with this `id`.
    fn add(&mut self, id: &str, name: &str, parent: Option<&str>) {
        self.0.entry(id.into()).or_insert_with(|| GraphItem {
            id: id.into(),
            name: name.into(),
            parent: parent.map(Into::into),
            inbound: Summary::default(),
            outbound: Summary::default(),
            within: Summary::default(),
        });
    }

    /// Adds `traffic` to the totals of the items with the IDs `from` and `to`.
    fn add_traffic(&mut self, from: &str, to: &str, traffic: &Summary) {
        if from == to {
            if let Some(item) = self.0.get_mut(from) {
                item.within.add(traffic);
            }
            return;
        }
        if let Some(source) = self.0.get_mut(from) {
            source.outbound.add(traffic);
        }
        if let Some(destination) = self.0.get_mut(to) {
            destination.inbound.add(traffic);
        }
    }

    fn take(&mut self, id: &str) -> Option<GraphItem> {
        self.0.remove(id)
    }
}

impl Graph {
    /// Builds the graph without a layout, and totals the traffic of each service, namespace and
    /// cluster.
    pub(crate) fn new(input: GraphInput) -> Self {
        let peer_by_cluster_id: BTreeMap<_, _> = input
            .peerings
            .iter()
            .flatten()
            .map(|peering| &peering.name)
            .chain(input.services.keys().flat_map(|service| &service.peer))
            .map(Some)
            .chain([None])
            .map(|peer| (cluster_id(peer), peer))
            .collect();
        let mut items = Items::default();
        for (id, peer) in &peer_by_cluster_id {
            items.add(id, input.cluster_name(*peer), None);
        }
        for service in input.services.keys() {
            let ids = ServiceIds::new(service);
            items.add(
                &ids.namespace,
                &input.namespace_name(service),
                Some(&ids.cluster),
            );
            items.add(&ids.service, service.name.as_str(), Some(&ids.namespace));
        }

        let mut edges = Vec::new();
        for ((source, destination), figures) in &input.traffic {
            let from = ServiceIds::new(source);
            let to = ServiceIds::new(destination);
            let traffic = Summary::new(figures.clone(), input.window);
            items.add_traffic(&from.cluster, &to.cluster, &traffic);
            items.add_traffic(&from.namespace, &to.namespace, &traffic);
            items.add_traffic(&from.service, &to.service, &traffic);
            edges.push(GraphEdge {
                id: format!("{}*{}", from.service, to.service),
                source: from.service,
                destination: to.service,
                state: traffic.status(),
                traffic,
                intention: input.intention_decision(source, destination),
            });
        }

        let nodes = input
            .services
            .iter()
            .filter_map(|(service, visible)| {
                Some(GraphNode {
                    item: items.take(&ServiceIds::new(service).service)?,
                    place: input.location(service),
                    peer: service.peer.clone(),
                    partition: service.partition.clone(),
                    namespace: service.namespace.clone(),
                    instances: visible.instances.len(),
                    healthy: count_healthy(&visible.instances),
                    sidecars: visible.sidecars.len(),
                    healthy_sidecars: count_healthy(&visible.sidecars),
                    missing_permission: visible
                        .missing_permission
                        .as_ref()
                        .map(ToString::to_string),
                })
            })
            .collect();
        let clusters = peer_by_cluster_id
            .iter()
            .filter_map(|(id, peer)| {
                let peering = input
                    .peerings
                    .iter()
                    .flatten()
                    .find(|peering| Some(&peering.name) == *peer);
                Some(GraphCluster {
                    item: items.take(id)?,
                    home: peer.is_none(),
                    peering: peering.map(PeeringStatus::new),
                })
            })
            .collect();
        Self {
            partition: input.partition.clone(),
            other_partitions: input.other_partitions.clone(),
            may_read_peerings: input.peerings.is_some(),
            seconds: input.window.as_secs_f64(),
            clusters,
            // The services and the clusters have been taken out, which leaves the namespaces.
            namespaces: items.0.into_values().collect(),
            nodes,
            edges,
            omitted_nodes: input.omitted_services,
            omitted_edges: input.omitted_edges,
            layout: None,
        }
    }
}

impl GraphInput {
    /// Returns the name of `peer`, or the local datacenter's name if `peer` is `None`.
    fn cluster_name<'a>(&'a self, peer: Option<&'a PeerName>) -> &'a str {
        peer.map_or(self.datacenter.as_str(), PeerName::as_str)
    }

    /// Returns the service's namespace, preceded by its partition if that is not the graph's.
    fn namespace_name(&self, service: &ServiceKey) -> String {
        if service.partition == self.partition {
            service.namespace.to_string()
        } else {
            format!("{}/{}", service.partition, service.namespace)
        }
    }

    /// Returns the service's cluster, followed by its namespace if that is not the default.
    fn location(&self, service: &ServiceKey) -> String {
        let cluster = self.cluster_name(service.peer.as_ref());
        match self.namespace_name(service).as_str() {
            "default" => cluster.into(),
            namespace => format!("{cluster} · {namespace}"),
        }
    }

    /// Evaluates the intentions for an edge, or explains why this server cannot show the decision.
    fn intention_decision(
        &self,
        source: &ServiceKey,
        destination: &ServiceKey,
    ) -> IntentionDecision {
        let unknown = |text: String| IntentionDecision {
            allowed: None,
            text,
        };
        if let Some(peer) = &destination.peer {
            return unknown(format!("decided in {peer}, by that peer's intentions"));
        }
        // A placeholder is `(unknown)` or `(other)`, which names no particular service.
        if is_placeholder(source) || is_placeholder(destination) {
            return unknown("not known without both names".into());
        }
        let Some(policy) = self.policies.get(destination) else {
            return unknown("not shown: the token may not read this service's intentions".into());
        };
        let decision = policy.decide(source);
        IntentionDecision {
            allowed: (!decision.depends_on_request()).then(|| decision.is_allowed()),
            text: decision.summary(),
        }
    }
}

impl PeeringStatus {
    fn new(peering: &Peering) -> Self {
        let names = |all: &[String]| NameList {
            count: all.len(),
            first: all.iter().take(MAX_LISTED_NAMES).cloned().collect(),
        };
        Self {
            state: peering.state,
            datacenter: peering.remote_datacenter.clone(),
            last_error: peering.last_error.clone(),
            problems: peering.problems.clone(),
            data_age_seconds: peering.data_age().map(|age| age.as_secs_f64()),
            imports: names(&peering.imported_services),
            exports: names(&peering.exported_services),
            tunnels: names(&Vec::from_iter(
                peering.tunnels.iter().map(ToString::to_string),
            )),
        }
    }
}
