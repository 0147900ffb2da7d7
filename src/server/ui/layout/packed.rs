//! A large graph: services in namespaces, those in clusters, and those on the page. At each level dagre says in
//! which order calls flow, and the parts fill columns in that order.

use std::collections::{BTreeMap, BTreeSet};

use super::{GraphShape, Layout, Rectangle, layers::Layers};

/// Between the columns and between the rows of clusters, of namespaces and of services.
const GAPS: [(f64, f64); 3] = [(44.0, 28.0), (22.0, 18.0), (26.0, 9.0)];
const PADDING: f64 = 14.0;
const TITLE: f64 = 20.0;
/// The width over the height that each level aims for.
const ASPECTS: [f64; 3] = [1.45, 1.2, 1.7];
/// dagre's time grows faster than its input, so it is shown no more of one level than this.
const MAX_LINKS: usize = 300;

/// Something of a known size, with what is inside it placed from its corner.
#[derive(Default)]
struct Block {
    size: (f64, f64),
    nodes: Vec<(usize, Rectangle)>,
    boxes: Vec<(String, Rectangle)>,
}

pub(super) fn arrange(shape: &GraphShape) -> Layout {
    let captions = !(shape.boxes.clusters && shape.boxes.namespaces);
    let Block { nodes, boxes, .. } =
        pack(shape, captions, &Vec::from_iter(0..shape.nodes.len()), 0);
    Layout {
        captions,
        nodes: nodes
            .into_iter()
            .map(|(number, place)| (shape.nodes[number].id.clone(), place))
            .collect(),
        boxes: boxes.into_iter().collect(),
        edges: BTreeMap::new(),
    }
}

fn pack(shape: &GraphShape, captions: bool, members: &[usize], level: usize) -> Block {
    let mut parts = BTreeMap::<_, Vec<_>>::new();
    for member in members {
        let node = &shape.nodes[*member];
        parts
            .entry(node.parents.get(level).unwrap_or(&node.id))
            .or_default()
            .push(*member);
    }
    let block = |(id, members): (&&String, &Vec<usize>)| match level {
        0 => pack(shape, captions, members, 1).framed(shape.boxes.clusters.then_some(id)),
        1 => pack(shape, captions, members, 2).framed(shape.boxes.namespaces.then_some(id)),
        _ => {
            let size @ (width, height) = shape.nodes[members[0]].size(captions);
            Block {
                size,
                nodes: vec![(
                    members[0],
                    Rectangle {
                        width,
                        height,
                        ..Rectangle::default()
                    },
                )],
                boxes: Vec::new(),
            }
        }
    };
    let mut blocks = Vec::from_iter(parts.iter().map(block));
    let order = flow(shape, &Vec::from_iter(parts.into_values()));
    let sizes = Vec::from_iter(order.iter().map(|part| blocks[*part].size));
    let (places, size) = best_columns(&sizes, level);
    let mut whole = Block {
        size,
        ..Block::default()
    };
    for (part, place) in order.into_iter().zip(places) {
        let mut block = std::mem::take(&mut blocks[part]);
        // Services of one column look tidier at one width.
        block
            .nodes
            .iter_mut()
            .filter(|_| level == 2)
            .for_each(|(_, node)| node.width = place.width);
        whole.take_in(block, place.x, place.y);
    }
    whole
}

/// The numbers of `parts`, callers first. Those without a link among them come last.
fn flow(shape: &GraphShape, parts: &[Vec<usize>]) -> Vec<usize> {
    let numbered = parts
        .iter()
        .enumerate()
        .flat_map(|(part, members)| members.iter().map(move |it| (*it, part)));
    let part_of = BTreeMap::from_iter(numbered);
    let links = shape
        .links
        .iter()
        .filter_map(|(_, from, to)| Some((*part_of.get(from)?, *part_of.get(to)?)));
    let links = BTreeSet::from_iter(links.filter(|(from, to)| from != to));
    let (mut layers, mut linked) = (Layers::new(), BTreeSet::new());
    for (from, to) in links.iter().step_by(links.len().div_ceil(MAX_LINKS).max(1)) {
        [*from, *to]
            .into_iter()
            .filter(|part| linked.insert(*part))
            .for_each(|part| layers.add(part, (1.0, 1.0), None));
        layers.link(*from, *to, 1, (0.0, 0.0));
    }
    let (layers, mut order) = (
        (!linked.is_empty()).then(|| layers.arranged()).flatten(),
        Vec::from_iter(0..parts.len()),
    );
    let place = |part: &usize| {
        layers
            .as_ref()?
            .place(*part)
            .map(|it| (it.x as i64, it.y as i64))
    };
    order.sort_by_cached_key(|part| place(part).unwrap_or((i64::MAX, 0)));
    order
}

/// Tries several heights, and keeps the one at which the whole can be shown largest.
fn best_columns(sizes: &[(f64, f64)], level: usize) -> (Vec<Rectangle>, (f64, f64)) {
    let gap = GAPS[level];
    let area: f64 = sizes
        .iter()
        .map(|(width, height)| (width + gap.0) * (height + gap.1))
        .sum();
    let ideal = (area / ASPECTS[level]).sqrt();
    let reach =
        |(width, height): (f64, f64)| width.max(height * ASPECTS[level]) + (width * height).sqrt();
    let tries = (6..=20).map(|tenths| columns(sizes, ideal * f64::from(tenths) / 10.0, gap));
    tries
        .min_by(|a, b| reach(a.1).total_cmp(&reach(b.1)))
        .unwrap_or_default()
}

/// Each place is as wide as its column.
fn columns(sizes: &[(f64, f64)], limit: f64, gap: (f64, f64)) -> (Vec<Rectangle>, (f64, f64)) {
    let (mut places, mut rest, mut whole) = (Vec::new(), sizes, (-gap.0, 0.0_f64));
    while !rest.is_empty() {
        let bottoms = rest.iter().scan(-gap.1, |bottom, (_, height)| {
            (*bottom += gap.1 + height, Some(*bottom)).1
        });
        let column;
        (column, rest) =
            rest.split_at(bottoms.take_while(|bottom| *bottom <= limit).count().max(1));
        let (x, width, mut y) = (
            whole.0 + gap.0,
            column.iter().map(|size| size.0).fold(0.0, f64::max),
            0.0,
        );
        for (_, height) in column {
            places.push(Rectangle {
                x,
                y,
                width,
                height: *height,
            });
            y += height + gap.1;
        }
        whole = (x + width, whole.1.max(y - gap.1));
    }
    (places, whole)
}

impl Block {
    fn framed(self, id: Option<&&String>) -> Self {
        let Some(id) = id else { return self };
        let size @ (width, height) = (
            self.size.0 + 2.0 * PADDING,
            self.size.1 + 2.0 * PADDING + TITLE,
        );
        let frame = (
            id.to_string(),
            Rectangle {
                width,
                height,
                ..Rectangle::default()
            },
        );
        let mut framed = Self {
            size,
            nodes: Vec::new(),
            boxes: vec![frame],
        };
        framed.take_in(self, PADDING, PADDING + TITLE);
        framed
    }

    fn take_in(&mut self, part: Self, x: f64, y: f64) {
        let moved = |place: Rectangle| Rectangle {
            x: place.x + x,
            y: place.y + y,
            ..place
        };
        self.nodes.extend(
            part.nodes
                .into_iter()
                .map(|(number, place)| (number, moved(place))),
        );
        self.boxes
            .extend(part.boxes.into_iter().map(|(id, place)| (id, moved(place))));
    }
}
