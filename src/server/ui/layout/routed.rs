//! A small graph, with edges that go round the nodes and have room for their labels.

use std::collections::{BTreeMap, BTreeSet};

use super::{Layout, Shape, layers::Layers};

const MAX_NODES: usize = 30;
const MAX_LINKS: usize = 45;
/// Nodes without an edge would all stand in one column.
const MAX_UNLINKED: usize = 8;
const LABEL: (f64, f64) = (64.0, 18.0);

/// `None` for a graph that is too large.
pub(super) fn arrange(Shape { boxes, nodes, links }: &Shape) -> Option<Layout> {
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
        for (id, _) in
            node.parents.iter().zip([boxes.clusters, boxes.namespaces]).filter(|(_, is_drawn)| *is_drawn)
        {
            let next = nodes.len() + numbers.len();
            let add = || (layers.add(next, (0.0, 0.0), parent), next).1;
            parent = Some(*numbers.entry(id).or_insert_with(add));
        }
        layers.add(number, node.size(true), parent);
    }
    links.iter().for_each(|(_, from, to)| layers.link(*from, *to, LABEL));
    let layers = layers.arranged()?;
    let place = |id: &String, number| Some((id.clone(), layers.place(number)?));
    Some(Layout {
        captions: true,
        nodes: nodes
            .iter()
            .enumerate()
            .map(|(number, node)| place(&node.id, number))
            .collect::<Option<_>>()?,
        boxes: numbers.into_iter().map(|(id, number)| place(id, number)).collect::<Option<_>>()?,
        edges: links
            .iter()
            .filter_map(|(id, from, to)| Some((id.clone(), layers.route(*from, *to)?)))
            .collect(),
    })
}
