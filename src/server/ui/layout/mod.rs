//! Where nodes, boxes and edges go. A small graph is `routed` by dagre as a whole. That is too sparse to read for a
//! large one, which is `packed` box by box in dagre's order.

mod layers;
mod packed;
mod routed;

use std::{
    collections::{BTreeMap, VecDeque},
    str::FromStr,
    sync::Arc,
};

use serde::Serialize;
use tokio::sync::{Mutex, oneshot};

use super::graph::{Graph, GraphItem};
use crate::runtime::error::{Error, Quoted, Result, error};

const MAX_REMEMBERED: usize = 8;
/// dagre recurses along paths.
const STACK_BYTES: usize = 64 << 20;
/// Roughly, in pixels, as `page/graph.css` has them. The page cuts short a name that does not fit.
const LETTER_WIDTHS: (f64, f64) = (8.4, 6.0);
const NODE_WIDTHS: (f64, f64) = (84.0, 220.0);

/// Which kinds are drawn.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Boxes {
    clusters: bool,
    namespaces: bool,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Layout {
    /// Whether nodes have room for their place under their name.
    captions: bool,
    /// By ID.
    nodes: BTreeMap<String, Rectangle>,
    boxes: BTreeMap<String, Rectangle>,
    /// The page draws any others straight.
    edges: BTreeMap<String, EdgeRoute>,
}

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Rectangle {
    x: f64,
    y: f64,
    width: f64,
    height: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct EdgeRoute {
    points: Vec<[f64; 2]>,
    label: [f64; 2],
}

/// All that a layout depends on. Figures are no part of it, so that traffic alone moves nothing.
#[derive(PartialEq)]
struct GraphShape {
    boxes: Boxes,
    nodes: Vec<LayoutItem>,
    /// Each with its ID and the numbers of its ends.
    links: Vec<(String, usize, usize)>,
}

#[derive(PartialEq)]
struct LayoutItem {
    id: String,
    is_home: bool,
    /// The IDs of its cluster and of its namespace.
    parents: [String; 2],
    /// The lengths of its name and of its place.
    letters: (usize, usize),
}

/// The last few. The lock is held while one is worked out, so that they take one processor at most.
#[derive(Default)]
pub(crate) struct Layouts(Arc<Mutex<VecDeque<Known>>>);

type Known = (GraphShape, Arc<Layout>);

impl Layouts {
    pub(crate) async fn of(&self, graph: &Graph, boxes: Boxes) -> Result<Arc<Layout>> {
        let (shape, mut known) = (
            GraphShape::of(graph, boxes),
            self.0.clone().lock_owned().await,
        );
        if let Some((_, layout)) = known.iter().find(|(other, _)| *other == shape) {
            return Ok(layout.clone());
        }
        let (done, layout) = oneshot::channel();
        let work = move || {
            let layout =
                Arc::new(routed::arrange(&shape).unwrap_or_else(|| packed::arrange(&shape)));
            known.truncate(MAX_REMEMBERED - 1);
            known.push_front((shape, layout.clone()));
            _ = done.send(layout);
        };
        let thread = std::thread::Builder::new()
            .name("meshpact-layout".into())
            .stack_size(STACK_BYTES)
            .spawn(work);
        thread.map_err(|cause| error!(Unavailable, "cannot lay out the graph: {cause}"))?;
        layout
            .await
            .map_err(|_| error!(Internal, "cannot lay out the graph"))
    }
}

impl GraphShape {
    fn of(graph: &Graph, boxes: Boxes) -> Self {
        let parent = |group: &GraphItem| group.parent.clone().unwrap_or_default();
        let clusters = BTreeMap::from_iter(graph.namespaces.iter().map(|it| (&it.id, parent(it))));
        let nodes = Vec::from_iter(graph.nodes.iter().map(|node| {
            LayoutItem {
                id: node.group.id.clone(),
                is_home: node.peer.is_none(),
                parents: [
                    clusters
                        .get(&parent(&node.group))
                        .cloned()
                        .unwrap_or_default(),
                    parent(&node.group),
                ],
                letters: (node.group.name.chars().count(), node.place.chars().count()),
            }
        }));
        let numbers = BTreeMap::from_iter(
            nodes
                .iter()
                .enumerate()
                .map(|(number, node)| (&node.id, number)),
        );
        let links = graph
            .edges
            .iter()
            .filter(|edge| edge.source != edge.destination)
            .filter_map(|edge| {
                Some((
                    edge.id.clone(),
                    *numbers.get(&edge.source)?,
                    *numbers.get(&edge.destination)?,
                ))
            });
        Self {
            boxes,
            links: links.collect(),
            nodes,
        }
    }
}

impl LayoutItem {
    fn size(&self, captions: bool) -> (f64, f64) {
        let (name, place) = (
            self.letters.0 as f64 * LETTER_WIDTHS.0,
            self.letters.1 as f64 * LETTER_WIDTHS.1,
        );
        let (text, height) = if captions {
            (name.max(place), 44.0)
        } else {
            (name, 28.0)
        };
        (
            (text + 38.0).clamp(NODE_WIDTHS.0, NODE_WIDTHS.1).round(),
            height,
        )
    }
}

impl FromStr for Boxes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.split(',')
            .try_fold(Self::default(), |boxes, word| match word {
                "" => Ok(boxes),
                "clusters" => Ok(Self {
                    clusters: true,
                    ..boxes
                }),
                "namespaces" => Ok(Self {
                    namespaces: true,
                    ..boxes
                }),
                _ => Err(error!(
                    Invalid,
                    "{} is no kind of box; give clusters, namespaces, both or nothing",
                    Quoted(word)
                )),
            })
    }
}
