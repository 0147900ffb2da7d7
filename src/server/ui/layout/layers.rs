//! dagre, behind the little that we need of it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use dagre::{
    EdgeLabel, LayoutOptions, NodeLabel, RankDir,
    graph::{Graph, GraphOptions},
    layout::types::LabelPos,
};

use super::{EdgeRoute, Rectangle};

/// Nodes are named by number, since dagre gives its own such names as `_root`.
pub(super) struct Layers(Graph<NodeLabel, EdgeLabel>);

impl Layers {
    pub(super) fn new() -> Self {
        Self(Graph::with_options(GraphOptions {
            directed: true,
            multigraph: true,
            compound: true,
        }))
    }

    pub(super) fn add(&mut self, node: usize, (width, height): (f64, f64), parent: Option<usize>) {
        self.0.set_node(
            node.to_string(),
            Some(NodeLabel {
                width,
                height,
                ..NodeLabel::default()
            }),
        );
        if let Some(parent) = parent {
            self.0
                .set_parent(&node.to_string(), Some(&parent.to_string()));
        }
    }

    /// `to` is put at least `span` columns after `from`. A short link is kept short before a long one is.
    pub(super) fn link(
        &mut self,
        from: usize,
        to: usize,
        span: usize,
        (width, height): (f64, f64),
    ) {
        let (minlen, weight) = (span as i32, if span == 1 { 4 } else { 1 });
        let label = EdgeLabel {
            width,
            height,
            minlen,
            weight,
            labelpos: LabelPos::Center,
            ..EdgeLabel::default()
        };
        self.0
            .set_edge(from.to_string(), to.to_string(), Some(label), None);
    }

    /// From left to right. `None` if dagre panics, which names that others choose must not pass on to us.
    pub(super) fn arranged(mut self) -> Option<Self> {
        // The gap between edges is also the room that a box has for its title.
        let options = LayoutOptions {
            rankdir: RankDir::LR,
            nodesep: 26.0,
            edgesep: 30.0,
            ranksep: 26.0,
            ..Default::default()
        };
        catch_unwind(AssertUnwindSafe(|| {
            dagre::layout(&mut self.0, Some(options))
        }))
        .ok()
        .map(|()| self)
    }

    pub(super) fn place(&self, node: usize) -> Option<Rectangle> {
        let NodeLabel {
            x,
            y,
            width,
            height,
            ..
        } = *self.0.node(&node.to_string())?;
        let (x, y) = (x? - width / 2.0, y? - height / 2.0);
        (x + y).is_finite().then_some(Rectangle {
            x,
            y,
            width,
            height,
        })
    }

    pub(super) fn route(&self, from: usize, to: usize) -> Option<EdgeRoute> {
        let edge = self.0.edge(&from.to_string(), &to.to_string(), None)?;
        Some(EdgeRoute {
            points: edge.points.iter().map(|point| [point.x, point.y]).collect(),
            label: [edge.x?, edge.y?],
        })
    }
}
