//! A thin wrapper around dagre, which lays out a directed graph in columns.

use std::panic::{AssertUnwindSafe, catch_unwind};

use dagre::{
    EdgeLabel, LayoutOptions, NodeLabel, RankDir,
    graph::{Graph, GraphOptions},
    layout::types::LabelPos,
};

use super::{EdgeRoute, Rectangle, Size};

/// A graph for dagre to lay out.
///
/// Nodes are identified by number. A service's name could collide with the names that dagre gives
/// to its internal nodes, such as `_root`.
pub(super) struct LayeredGraph(Graph<NodeLabel, EdgeLabel>);

impl LayeredGraph {
    pub(super) fn new() -> Self {
        Self(Graph::with_options(GraphOptions {
            directed: true,
            multigraph: true,
            compound: true,
        }))
    }

    /// Adds a node. A node that is the `parent` of other nodes becomes a box around them.
    pub(super) fn add_node(&mut self, node: usize, size: Size, parent: Option<usize>) {
        let label = NodeLabel {
            width: size.width,
            height: size.height,
            ..NodeLabel::default()
        };
        self.0.set_node(node.to_string(), Some(label));
        if let Some(parent) = parent {
            self.0
                .set_parent(&node.to_string(), Some(&parent.to_string()));
        }
    }

    /// Adds an edge that puts `to` at least `min_columns` columns to the right of `from`.
    pub(super) fn add_edge(
        &mut self,
        from: usize,
        to: usize,
        min_columns: usize,
        label_size: Size,
    ) {
        let label = EdgeLabel {
            width: label_size.width,
            height: label_size.height,
            minlen: min_columns as i32,
            // dagre tries harder to keep a heavier edge short. Edges between adjacent columns
            // matter most.
            weight: if min_columns == 1 { 4 } else { 1 },
            labelpos: LabelPos::Center,
            ..EdgeLabel::default()
        };
        self.0
            .set_edge(from.to_string(), to.to_string(), Some(label), None);
    }

    /// Lays the graph out from left to right.
    ///
    /// Returns `None` if dagre panics. Peers and clients influence the graph, and must not be able
    /// to make this crate panic.
    pub(super) fn lay_out(mut self) -> Option<Self> {
        let options = LayoutOptions {
            rankdir: RankDir::LR,
            nodesep: 26.0,
            // The gap between edges is also the space that a box has for its title.
            edgesep: 30.0,
            ranksep: 26.0,
            ..Default::default()
        };
        catch_unwind(AssertUnwindSafe(|| {
            dagre::layout(&mut self.0, Some(options))
        }))
        .ok()?;
        Some(self)
    }

    /// Returns the position and size that the layout gave to `node`.
    pub(super) fn bounds(&self, node: usize) -> Option<Rectangle> {
        let NodeLabel {
            x,
            y,
            width,
            height,
            ..
        } = *self.0.node(&node.to_string())?;
        // dagre gives the position of the centre.
        let x = x? - width / 2.0;
        let y = y? - height / 2.0;
        (x + y).is_finite().then_some(Rectangle {
            x,
            y,
            width,
            height,
        })
    }

    /// Returns the route that the layout gave to the edge between two nodes.
    pub(super) fn route(&self, from: usize, to: usize) -> Option<EdgeRoute> {
        let edge = self.0.edge(&from.to_string(), &to.to_string(), None)?;
        Some(EdgeRoute {
            points: edge.points.iter().map(|point| [point.x, point.y]).collect(),
            label: [edge.x?, edge.y?],
        })
    }
}
