//! Lays out a large graph by packing services into namespaces, namespaces into clusters, and
//! clusters onto the page.
//!
//! At each level, the graph layout library dagre orders the groups in the direction of the traffic,
//! and the groups then fill columns in that order.

use std::collections::{BTreeMap, BTreeSet};

use super::{GraphShape, Layout, NodeShape, Rectangle, Size, layered::LayeredGraph};

/// The space between a box and its contents.
const BOX_PADDING: f64 = 14.0;
const BOX_TITLE_HEIGHT: f64 = 20.0;
/// The most edges that dagre is given to order the groups by. Its running time grows faster than
/// its input, so a larger set of edges is sampled.
const MAX_ORDERING_EDGES: usize = 300;

/// The kind of group that one step of the packing arranges.
#[derive(Clone, Copy, PartialEq)]
enum Level {
    Clusters,
    Namespaces,
    Services,
}

/// A part of the layout. Its contents are positioned relative to its top left corner.
#[derive(Default)]
struct Block {
    size: Size,
    /// Each node's index in the graph, and its bounds.
    nodes: Vec<(usize, Rectangle)>,
    /// Each box's ID, and its bounds.
    boxes: Vec<(String, Rectangle)>,
}

/// Blocks that have been arranged in columns.
#[derive(Default)]
struct Columns {
    /// The space for each block, which is as wide as the block's column.
    cells: Vec<Rectangle>,
    size: Size,
}

/// Lays out a graph of any size. The layout has no edge routes, so the page draws each edge
/// directly.
pub(super) fn lay_out(shape: &GraphShape) -> Layout {
    // A caption names a node's cluster and namespace, so it is redundant if both have boxes.
    let captions = !(shape.boxes.clusters && shape.boxes.namespaces);
    let all_nodes: Vec<_> = (0..shape.nodes.len()).collect();
    let Block { nodes, boxes, .. } = pack(shape, captions, &all_nodes, Level::Clusters);
    Layout {
        captions,
        nodes: nodes
            .into_iter()
            .map(|(index, bounds)| (shape.nodes[index].id.clone(), bounds))
            .collect(),
        boxes: boxes.into_iter().collect(),
        edges: BTreeMap::new(),
    }
}

/// Splits the nodes at the indexes `members` into the groups of `level`, packs each group
/// recursively, and arranges the groups in columns.
fn pack(shape: &GraphShape, captions: bool, members: &[usize], level: Level) -> Block {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &index in members {
        groups
            .entry(level.group_id(&shape.nodes[index]))
            .or_default()
            .push(index);
    }
    let mut blocks: Vec<_> = groups
        .iter()
        .map(|(id, members)| pack_group(shape, captions, id, members, level))
        .collect();
    let groups: Vec<_> = groups.into_values().collect();
    let order = order_by_traffic(shape, &groups);
    let sizes: Vec<_> = order.iter().map(|&group| blocks[group].size).collect();
    let columns = best_columns(&sizes, level);
    let mut packed = Block {
        size: columns.size,
        ..Block::default()
    };
    for (group, cell) in order.into_iter().zip(columns.cells) {
        let mut block = std::mem::take(&mut blocks[group]);
        // The services in a column look tidier if they all have the same width.
        if level == Level::Services {
            for (_, bounds) in &mut block.nodes {
                bounds.width = cell.width;
            }
        }
        packed.insert(block, cell.x, cell.y);
    }
    packed
}

/// Returns the block for one cluster, namespace or service.
fn pack_group(
    shape: &GraphShape,
    captions: bool,
    id: &str,
    members: &[usize],
    level: Level,
) -> Block {
    let (inner_level, has_box) = match level {
        Level::Clusters => (Level::Namespaces, shape.boxes.clusters),
        Level::Namespaces => (Level::Services, shape.boxes.namespaces),
        Level::Services => {
            let size = shape.nodes[members[0]].size(captions);
            return Block {
                size,
                nodes: vec![(members[0], size.placed_at(0.0, 0.0))],
                boxes: Vec::new(),
            };
        }
    };
    let contents = pack(shape, captions, members, inner_level);
    if has_box {
        contents.in_box(id)
    } else {
        contents
    }
}

/// Returns the indexes of `groups`, with callers before the groups that they call. Groups that have
/// no edge to or from another group come last.
fn order_by_traffic(shape: &GraphShape, groups: &[Vec<usize>]) -> Vec<usize> {
    let group_by_node: BTreeMap<_, _> = groups
        .iter()
        .enumerate()
        .flat_map(|(group, members)| members.iter().map(move |&node| (node, group)))
        .collect();
    let edges: BTreeSet<_> = shape
        .edges
        .iter()
        .filter_map(|edge| {
            Some((
                *group_by_node.get(&edge.from)?,
                *group_by_node.get(&edge.to)?,
            ))
        })
        .filter(|(from, to)| from != to)
        .collect();
    let mut order: Vec<_> = (0..groups.len()).collect();
    if edges.is_empty() {
        return order;
    }
    let mut graph = LayeredGraph::new();
    let mut added_groups = BTreeSet::new();
    for &(from, to) in edges
        .iter()
        .step_by(edges.len().div_ceil(MAX_ORDERING_EDGES))
    {
        for group in [from, to] {
            if added_groups.insert(group) {
                graph.add_node(group, Size::POINT, None);
            }
        }
        graph.add_edge(from, to, 1, Size::ZERO);
    }
    if let Some(graph) = graph.lay_out() {
        order.sort_by_cached_key(|&group| match graph.bounds(group) {
            Some(bounds) => (bounds.x as i64, bounds.y as i64),
            None => (i64::MAX, 0),
        });
    }
    order
}

/// Arranges blocks of the given `sizes` in columns. Tries column heights from 0.6 to 2 times the
/// ideal height, which is the height at which the blocks would exactly fill the level's aspect
/// ratio. Returns the arrangement that can be displayed at the largest scale.
fn best_columns(sizes: &[Size], level: Level) -> Columns {
    let gap = level.gap();
    let aspect_ratio = level.aspect_ratio();
    let area: f64 = sizes
        .iter()
        .map(|size| (size.width + gap.width) * (size.height + gap.height))
        .sum();
    let ideal_height = (area / aspect_ratio).sqrt();
    // The first term is the width of the smallest frame of the desired shape that holds the
    // columns. The second term favours a small area.
    let cost = |columns: &Columns| {
        let Size { width, height } = columns.size;
        width.max(height * aspect_ratio) + (width * height).sqrt()
    };
    (6..=20)
        .map(|tenths| fill_columns(sizes, ideal_height * f64::from(tenths) / 10.0, gap))
        .min_by(|a, b| cost(a).total_cmp(&cost(b)))
        .unwrap_or_default()
}

/// Stacks blocks of the given `sizes` in order, and starts a new column whenever the next block
/// would make the column taller than `max_height`. Every column gets at least one block.
fn fill_columns(sizes: &[Size], max_height: f64, gap: Size) -> Columns {
    let mut columns = Columns::default();
    let mut remaining = sizes;
    let mut x = 0.0;
    while !remaining.is_empty() {
        let mut bottom = -gap.height;
        let fitting = remaining.iter().take_while(|size| {
            bottom += gap.height + size.height;
            bottom <= max_height
        });
        let (column, rest) = remaining.split_at(fitting.count().max(1));
        remaining = rest;
        let width = column.iter().map(|size| size.width).fold(0.0, f64::max);
        let mut y = 0.0;
        for size in column {
            columns
                .cells
                .push(Size::new(width, size.height).placed_at(x, y));
            y += size.height + gap.height;
        }
        columns.size = Size::new(x + width, columns.size.height.max(y - gap.height));
        x += width + gap.width;
    }
    columns
}

impl Level {
    /// Returns the ID of the group that `node` belongs to at this level.
    fn group_id(self, node: &NodeShape) -> &str {
        match self {
            Self::Clusters => &node.cluster_id,
            Self::Namespaces => &node.namespace_id,
            Self::Services => &node.id,
        }
    }

    /// Returns the gap between columns as the width, and the gap between rows as the height.
    fn gap(self) -> Size {
        match self {
            Self::Clusters => Size::new(44.0, 28.0),
            Self::Namespaces => Size::new(22.0, 18.0),
            Self::Services => Size::new(26.0, 9.0),
        }
    }

    /// Returns the ratio of width to height that the columns should come close to.
    fn aspect_ratio(self) -> f64 {
        match self {
            Self::Clusters => 1.45,
            Self::Namespaces => 1.2,
            Self::Services => 1.7,
        }
    }
}

impl Block {
    /// Puts the box `id` around this block.
    fn in_box(self, id: &str) -> Self {
        let size = Size::new(
            self.size.width + 2.0 * BOX_PADDING,
            self.size.height + 2.0 * BOX_PADDING + BOX_TITLE_HEIGHT,
        );
        let mut outer = Self {
            size,
            nodes: Vec::new(),
            boxes: vec![(id.into(), size.placed_at(0.0, 0.0))],
        };
        outer.insert(self, BOX_PADDING, BOX_PADDING + BOX_TITLE_HEIGHT);
        outer
    }

    /// Adds the contents of `inner`, with the top left corner of `inner` at `x` and `y`.
    fn insert(&mut self, inner: Self, x: f64, y: f64) {
        let translate = |bounds: Rectangle| Rectangle {
            x: bounds.x + x,
            y: bounds.y + y,
            ..bounds
        };
        for (index, bounds) in inner.nodes {
            self.nodes.push((index, translate(bounds)));
        }
        for (id, bounds) in inner.boxes {
            self.boxes.push((id, translate(bounds)));
        }
    }
}
