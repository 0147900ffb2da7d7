//! Lays out a small service graph with dagre, a graph layout library. dagre routes the edges around
//! the nodes, which here are services, and leaves room for the edges' labels.

use std::collections::{BTreeMap, BTreeSet};

use super::{EdgeRoute, EdgeShape, GraphShape, Layout, Size, layered::LayeredGraph};

/// A graph with more nodes than this, or more edges than [`MAX_EDGES`], is laid out by the `packed`
/// module instead.
const MAX_NODES: usize = 30;
const MAX_EDGES: usize = 45;
/// The most nodes that may have no edge. dagre stacks all such nodes in one column, which would
/// otherwise become too tall.
const MAX_ISOLATED_NODES: usize = 8;
/// The space that is reserved for an edge's label.
const LABEL_SIZE: Size = Size::new(64.0, 18.0);

/// Lays out the nodes, the edges, and the boxes that group the nodes by cluster and by namespace.
/// Returns `None` if the graph is empty or too large for this layout, or if dagre fails.
pub(super) fn lay_out(shape: &GraphShape) -> Option<Layout> {
    let GraphShape { nodes, edges, .. } = shape;
    let connected: BTreeSet<_> = edges.iter().flat_map(|edge| [edge.from, edge.to]).collect();
    if nodes.is_empty()
        || nodes.len() > MAX_NODES
        || edges.len() > MAX_EDGES
        || nodes.len() - connected.len() > MAX_ISOLATED_NODES
    {
        return None;
    }
    let mut graph = LayeredGraph::new();
    let box_numbers = add_nodes_and_boxes(&mut graph, shape);
    let columns = assign_columns(shape)?;
    let crosses_clusters = |edge: &EdgeShape| nodes[edge.from].is_local != nodes[edge.to].is_local;
    // dagre puts an edge's destination to the right of its source. An edge between the local
    // cluster and a peer that should point from right to left is therefore given to dagre reversed,
    // so that the peer stays on its side. The exception is an edge that has an opposite edge,
    // because the two would then get the same route.
    let is_reversed = |edge: &EdgeShape| {
        crosses_clusters(edge)
            && columns[edge.from] > columns[edge.to]
            && !edges
                .iter()
                .any(|other| other.from == edge.to && other.to == edge.from)
    };
    for edge in edges {
        let min_columns = if crosses_clusters(edge) {
            columns[edge.from].abs_diff(columns[edge.to])
        } else {
            1
        };
        if is_reversed(edge) {
            graph.add_edge(edge.to, edge.from, min_columns, LABEL_SIZE);
        } else {
            graph.add_edge(edge.from, edge.to, min_columns, LABEL_SIZE);
        }
    }

    let graph = graph.lay_out()?;
    let route = |edge: &EdgeShape| -> Option<EdgeRoute> {
        if !is_reversed(edge) {
            return graph.route(edge.from, edge.to);
        }
        let mut route = graph.route(edge.to, edge.from)?;
        route.points.reverse();
        Some(route)
    };
    let mut layout = Layout {
        captions: true,
        ..Layout::default()
    };
    for (index, node) in nodes.iter().enumerate() {
        layout.nodes.insert(node.id.clone(), graph.bounds(index)?);
    }
    for (id, number) in box_numbers {
        layout.boxes.insert(id.into(), graph.bounds(number)?);
    }
    for edge in edges {
        if let Some(route) = route(edge) {
            layout.edges.insert(edge.id.clone(), route);
        }
    }
    Some(layout)
}

/// Adds each node to `graph` under its index, inside the boxes that are drawn. Returns the number
/// that each box has in `graph`, by the box's ID.
fn add_nodes_and_boxes<'a>(
    graph: &mut LayeredGraph,
    shape: &'a GraphShape,
) -> BTreeMap<&'a str, usize> {
    let mut box_numbers = BTreeMap::new();
    for (index, node) in shape.nodes.iter().enumerate() {
        let box_ids = [
            shape.boxes.clusters.then_some(node.cluster_id.as_str()),
            shape.boxes.namespaces.then_some(node.namespace_id.as_str()),
        ];
        let mut parent = None;
        for id in box_ids.into_iter().flatten() {
            let next_number = shape.nodes.len() + box_numbers.len();
            let number = box_numbers.entry(id).or_insert_with(|| {
                graph.add_node(next_number, Size::ZERO, parent);
                next_number
            });
            parent = Some(*number);
        }
        // The `true` makes room for the node's caption, which this layout always shows.
        graph.add_node(index, node.size(true), parent);
    }
    box_numbers
}

/// Returns the column number of each node, counted from the left, or `None` if dagre fails.
///
/// The local services are in the middle, ordered by the edges among them. A peer that mostly calls
/// the local cluster is on the left, and any other peer is on the right. Without this step, dagre
/// would give the peers the same columns as the local cluster, and stack the clusters vertically.
fn assign_columns(GraphShape { nodes, edges, .. }: &GraphShape) -> Option<Vec<usize>> {
    let mut local_graph = LayeredGraph::new();
    for index in 0..nodes.len() {
        local_graph.add_node(index, Size::POINT, None);
    }
    // For each peer, the number of edges from the peer minus the number of edges to it.
    let mut net_edges_from_peer = BTreeMap::<_, i32>::new();
    for edge in edges {
        let source = &nodes[edge.from];
        let destination = &nodes[edge.to];
        if !source.is_local {
            *net_edges_from_peer.entry(&source.cluster_id).or_default() += 1;
        } else if !destination.is_local {
            *net_edges_from_peer
                .entry(&destination.cluster_id)
                .or_default() -= 1;
        } else {
            local_graph.add_edge(edge.from, edge.to, 1, Size::ZERO);
        }
    }
    let local_graph = local_graph.lay_out()?;
    let x_positions: Vec<_> = (0..nodes.len())
        .map(|index| Some(local_graph.bounds(index)?.x as i64))
        .collect::<Option<_>>()?;
    let local_columns: BTreeSet<_> = x_positions.iter().copied().collect();
    let columns = nodes.iter().zip(x_positions).map(|(node, x)| {
        if node.is_local {
            1 + local_columns.range(..x).count()
        } else if net_edges_from_peer
            .get(&node.cluster_id)
            .is_some_and(|net| *net > 0)
        {
            0
        } else {
            1 + local_columns.len()
        }
    });
    Some(columns.collect())
}
