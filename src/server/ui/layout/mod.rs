//! Computes the positions of the service graph's nodes and edges, and of the boxes around clusters
//! and namespaces. The web UI's page then draws the graph in the browser. All lengths are in
//! pixels.
//!
//! The layouts use dagre, a library that arranges a directed graph in columns.
//!
//! - `routed` has dagre lay out a small graph as a whole, and route its edges.
//! - `packed` handles a large graph, for which the `routed` layout would be too sparse to read. It
//!   packs each box separately, and uses dagre only to order the contents.
//! - `layered` wraps dagre for both.

mod layered;
mod packed;
mod routed;

use std::{collections::BTreeMap, num::NonZeroUsize, str::FromStr, sync::Arc};

use lru::LruCache;
use serde::Serialize;
use tokio::sync::{Mutex, oneshot};

use super::graph::{Graph, GraphItem};
use crate::runtime::error::{Error, Quoted, Result, error};

const MAX_CACHED_LAYOUTS: NonZeroUsize = NonZeroUsize::new(8).unwrap();
/// The stack size of the layout thread. It is large because dagre recurses along the graph's paths.
const STACK_BYTES: usize = 64 << 20;
/// The approximate width of a character in a node's name, for the font in `page/graph.css`. The
/// page truncates text that does not fit.
const NAME_CHAR_WIDTH: f64 = 8.4;
/// The approximate width of a character in the caption under a node's name.
const CAPTION_CHAR_WIDTH: f64 = 6.0;
/// The width that a node needs in addition to its text, for its health symbol and margins.
const NODE_EXTRA_WIDTH: f64 = 38.0;
const MIN_NODE_WIDTH: f64 = 84.0;
const MAX_NODE_WIDTH: f64 = 220.0;

/// The kinds of group that are drawn with a box around them.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct BoxKinds {
    clusters: bool,
    namespaces: bool,
}

/// The positions of a graph's items. Each map is keyed by the ID of the item.
#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Layout {
    /// Whether each node has room under its name for a caption, which shows the node's cluster and
    /// namespace.
    captions: bool,
    nodes: BTreeMap<String, Rectangle>,
    boxes: BTreeMap<String, Rectangle>,
    /// The page draws an edge that is missing here directly from one node to the other.
    edges: BTreeMap<String, EdgeRoute>,
}

/// A rectangle, whose top left corner is at `x` and `y`.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Rectangle {
    x: f64,
    y: f64,
    width: f64,
    height: f64,
}

#[derive(Clone, Copy, Default)]
struct Size {
    width: f64,
    height: f64,
}

/// The path of an edge, as `[x, y]` points from its source to its destination.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct EdgeRoute {
    points: Vec<[f64; 2]>,
    /// The centre of the edge's label.
    label: [f64; 2],
}

/// Everything that a layout depends on. Traffic counts are left out, so that nothing moves on the
/// page when only those counts change.
#[derive(PartialEq, Eq, Hash)]
struct GraphShape {
    boxes: BoxKinds,
    nodes: Vec<NodeShape>,
    edges: Vec<EdgeShape>,
}

/// The properties of a service that affect its size and position.
#[derive(PartialEq, Eq, Hash)]
struct NodeShape {
    id: String,
    /// Whether the service is in the local cluster rather than in a peer.
    is_local: bool,
    cluster_id: String,
    namespace_id: String,
    name_chars: usize,
    caption_chars: usize,
}

/// An edge, whose ends are indexes into [`GraphShape::nodes`].
#[derive(PartialEq, Eq, Hash)]
struct EdgeShape {
    id: String,
    from: usize,
    to: usize,
}

/// A cache of recent layouts. The lock is held while a layout is computed, so that layouts never
/// use more than one CPU core.
pub(crate) struct Layouts(Arc<Mutex<LayoutCache>>);

type LayoutCache = LruCache<GraphShape, Arc<Layout>>;

impl Default for Layouts {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(LruCache::new(MAX_CACHED_LAYOUTS))))
    }
}

impl Layouts {
    /// Returns the layout of `graph` from the cache, or computes it on a separate thread.
    pub(crate) async fn get_or_compute(
        &self,
        graph: &Graph,
        boxes: BoxKinds,
    ) -> Result<Arc<Layout>> {
        let shape = GraphShape::new(graph, boxes);
        let mut cache = self.0.clone().lock_owned().await;
        if let Some(layout) = cache.get(&shape) {
            return Ok(layout.clone());
        }
        let (sender, receiver) = oneshot::channel();
        let compute = move || {
            let layout = routed::lay_out(&shape).unwrap_or_else(|| packed::lay_out(&shape));
            let layout = Arc::new(layout);
            cache.put(shape, layout.clone());
            _ = sender.send(layout);
        };
        std::thread::Builder::new()
            .name("meshpact-layout".into())
            .stack_size(STACK_BYTES)
            .spawn(compute)
            .map_err(|cause| error!(Unavailable, "cannot lay out the graph: {cause}"))?;
        receiver
            .await
            .map_err(|_| error!(Internal, "cannot lay out the graph"))
    }
}

impl GraphShape {
    /// Extracts the shape of `graph`. An edge from a service to itself is left out, because the
    /// page draws it without a route.
    fn new(graph: &Graph, boxes: BoxKinds) -> Self {
        let parent_id = |item: &GraphItem| item.parent.clone().unwrap_or_default();
        let cluster_by_namespace: BTreeMap<_, _> = graph
            .namespaces
            .iter()
            .map(|namespace| (&namespace.id, parent_id(namespace)))
            .collect();
        let mut nodes = Vec::new();
        let mut index_by_id = BTreeMap::new();
        for node in &graph.nodes {
            let namespace_id = parent_id(&node.item);
            index_by_id.insert(&node.item.id, nodes.len());
            nodes.push(NodeShape {
                id: node.item.id.clone(),
                is_local: node.peer.is_none(),
                cluster_id: cluster_by_namespace
                    .get(&namespace_id)
                    .cloned()
                    .unwrap_or_default(),
                namespace_id,
                name_chars: node.item.name.chars().count(),
                caption_chars: node.place.chars().count(),
            });
        }
        let edges = graph
            .edges
            .iter()
            .filter(|edge| edge.source != edge.destination)
            .filter_map(|edge| {
                Some(EdgeShape {
                    id: edge.id.clone(),
                    from: *index_by_id.get(&edge.source)?,
                    to: *index_by_id.get(&edge.destination)?,
                })
            })
            .collect();
        Self {
            boxes,
            nodes,
            edges,
        }
    }
}

impl NodeShape {
    /// Returns the size that the node needs for its name, and for its caption if it has one.
    fn size(&self, has_caption: bool) -> Size {
        let name_width = self.name_chars as f64 * NAME_CHAR_WIDTH;
        let caption_width = self.caption_chars as f64 * CAPTION_CHAR_WIDTH;
        let (text_width, height) = if has_caption {
            (name_width.max(caption_width), 44.0)
        } else {
            (name_width, 28.0)
        };
        let width = (text_width + NODE_EXTRA_WIDTH).clamp(MIN_NODE_WIDTH, MAX_NODE_WIDTH);
        Size::new(width.round(), height)
    }
}

impl Size {
    const ZERO: Self = Self::new(0.0, 0.0);
    /// The size of the nodes of a graph that is laid out only to find their order.
    const POINT: Self = Self::new(1.0, 1.0);

    const fn new(width: f64, height: f64) -> Self {
        Self { width, height }
    }

    /// Returns a rectangle of this size whose top left corner is at `x` and `y`.
    fn placed_at(self, x: f64, y: f64) -> Rectangle {
        Rectangle {
            x,
            y,
            width: self.width,
            height: self.height,
        }
    }
}

impl FromStr for BoxKinds {
    type Err = Error;

    /// Parses a comma-separated list of `clusters` and `namespaces`, which may be empty.
    fn from_str(text: &str) -> Result<Self> {
        let mut boxes = Self::default();
        for kind in text.split(',') {
            match kind {
                "" => {}
                "clusters" => boxes.clusters = true,
                "namespaces" => boxes.namespaces = true,
                _ => {
                    return Err(error!(
                        Invalid,
                        "{} is not a kind of box; give clusters, namespaces, both or nothing",
                        Quoted(kind)
                    ));
                }
            }
        }
        Ok(boxes)
    }
}
