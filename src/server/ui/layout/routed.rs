//! A small graph, with edges that go round the nodes and have room for their labels.

use std::collections::{BTreeMap, BTreeSet};

use super::{EdgeRoute, GraphShape, Layout, LayoutItem, layers::Layers};

const MAX_NODES: usize = 30;
const MAX_LINKS: usize = 45;
/// Nodes without an edge would all stand in one column.
const MAX_UNLINKED: usize = 8;
const LABEL: (f64, f64) = (64.0, 18.0);

/// `None` for a graph that is too large.
pub(super) fn arrange(
    shape @ GraphShape {
        boxes,
        nodes,
        links,
    }: &GraphShape,
) -> Option<Layout> {
    let linked = BTreeSet::from_iter(links.iter().flat_map(|(_, from, to)| [from, to])).len();
    if nodes.is_empty()
        || nodes.len() > MAX_NODES
        || links.len() > MAX_LINKS
        || nodes.len() - linked > MAX_UNLINKED
    {
        return None;
    }
    let (mut layers, mut numbers) = (Layers::new(), BTreeMap::new());
    for (number, node) in nodes.iter().enumerate() {
        let mut parent = None;
        for (id, _) in node
            .parents
            .iter()
            .zip([boxes.clusters, boxes.namespaces])
            .filter(|(_, is_drawn)| *is_drawn)
        {
            let next = nodes.len() + numbers.len();
            let add = || (layers.add(next, (0.0, 0.0), parent), next).1;
            parent = Some(*numbers.entry(id).or_insert_with(add));
        }
        layers.add(number, node.size(true), parent);
    }
    let columns = columns(shape)?;
    // Against the flow, a link between clusters is laid out backwards. One each way would then coincide.
    let is_backwards = |from: usize, to: usize| {
        nodes[from].is_home != nodes[to].is_home
            && columns[from] > columns[to]
            && !links.iter().any(|link| (link.1, link.2) == (to, from))
    };
    for (_, from, to) in links {
        let (first, second) = if is_backwards(*from, *to) {
            (*to, *from)
        } else {
            (*from, *to)
        };
        let is_across = nodes[first].is_home != nodes[second].is_home;
        layers.link(
            first,
            second,
            if is_across {
                columns[first].abs_diff(columns[second])
            } else {
                1
            },
            LABEL,
        );
    }
    let layers = layers.arranged()?;
    let place = |id: &String, number| Some((id.clone(), layers.place(number)?));
    let route = |from: usize, to: usize| match is_backwards(from, to) {
        true => layers.route(to, from).map(|route| EdgeRoute {
            points: route.points.into_iter().rev().collect(),
            ..route
        }),
        false => layers.route(from, to),
    };
    Some(Layout {
        captions: true,
        nodes: nodes
            .iter()
            .enumerate()
            .map(|(number, node)| place(&node.id, number))
            .collect::<Option<_>>()?,
        boxes: numbers
            .into_iter()
            .map(|(id, number)| place(id, number))
            .collect::<Option<_>>()?,
        edges: links
            .iter()
            .filter_map(|(id, from, to)| Some((id.clone(), route(*from, *to)?)))
            .collect(),
    })
}

/// A column for each node: home's as its own calls order them, with the peers that mostly call it before those and
/// the others after. Left to itself dagre gives peers the same columns, and so stacks the clusters.
fn columns(GraphShape { nodes, links, .. }: &GraphShape) -> Option<Vec<usize>> {
    let (mut home, mut calls_in) = (Layers::new(), BTreeMap::<_, i32>::new());
    (0..nodes.len()).for_each(|number| home.add(number, (1.0, 1.0), None));
    for (_, from, to) in links {
        match (nodes[*from].is_home, nodes[*to].is_home) {
            (true, true) => home.link(*from, *to, 1, (0.0, 0.0)),
            (true, false) => *calls_in.entry(&nodes[*to].parents[0]).or_default() -= 1,
            (false, _) => *calls_in.entry(&nodes[*from].parents[0]).or_default() += 1,
        }
    }
    let home = home.arranged()?;
    let offsets: Vec<_> = (0..nodes.len())
        .map(|number| Some(home.place(number)?.x as i64))
        .collect::<Option<_>>()?;
    let distinct = BTreeSet::from_iter(offsets.iter().copied());
    let column = |(node, offset): (&LayoutItem, &i64)| match calls_in.get(&node.parents[0]) {
        _ if node.is_home => 1 + distinct.range(..offset).count(),
        Some(1..) => 0,
        _ => 1 + distinct.len(),
    };
    Some(nodes.iter().zip(&offsets).map(column).collect())
}
