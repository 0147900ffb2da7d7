// Computes the SVG paths of edges, and positions for the nodes that are not in the layout yet.

/** @import {Layout, Point, Rectangle} from "./api.js" */
/** @typedef {{path: string, label: Point}} Curve */

/** How far from the middle of a node's side an edge may attach, in pixels. */
const MAX_ANCHOR_OFFSET = 13;
/** The least horizontal distance between two waypoints of an edge, in pixels. */
const MIN_BEND_WIDTH = 48;
const NEW_NODE_SIZE = { Width: 170, Height: 44 };
const NEW_NODES_PER_ROW = 5;

/**
 * Returns a curve from the side of one node to the side of another, along the route that the server
 * computed. The curve is horizontal wherever the route passes a column of nodes.
 * @param {{Points: Point[], Label: Point}} route
 * @param {Rectangle} from
 * @param {Rectangle} to
 * @returns {Curve}
 */
export function routedCurve({ Points: points, Label: label }, from, to) {
  const innerPoints = points.slice(1, -1);
  const pointsRight = to.X > from.X;
  /** @type {(node: Rectangle, isRight: boolean, towards: Point) => Point} */
  const anchor = ({ X, Y, Width, Height }, isRight, [, y]) => {
    const centre = Y + Height / 2;
    return [isRight ? X + Width : X, centre + Math.max(Math.min((y - centre) / 6, MAX_ANCHOR_OFFSET), -MAX_ANCHOR_OFFSET)];
  };
  const start = anchor(from, pointsRight, innerPoints[0] ?? label);
  const end = anchor(to, !pointsRight, innerPoints.at(-1) ?? label);
  // Skip points that are close together. They only mark where the route crosses the border of a
  // box.
  const waypoints = [start];
  for (const point of innerPoints) {
    const isClear = [waypoints[waypoints.length - 1], label, end].every(([x]) => Math.abs(point[0] - x) > MIN_BEND_WIDTH);
    if (isClear || point[0] === label[0]) waypoints.push(point);
  }
  const bends = [...waypoints.slice(1), end].map(([x, y], previous) => {
    const halfway = (waypoints[previous][0] + x) / 2;
    return `C${halfway},${waypoints[previous][1]} ${halfway},${y} ${x},${y}`;
  });
  return { path: `M${start} ${bends.join(" ")}`, label };
}

/**
 * Returns a curve from the side of one node to the side of another, for an edge that has no route.
 * The curve may cross other nodes.
 * @param {Rectangle} from
 * @param {Rectangle} to
 * @returns {Curve}
 */
export function directCurve(from, to) {
  const pointsRight = to.X > from.X + from.Width;
  const pointsLeft = to.X + to.Width < from.X;
  const selfLoopOffset = from === to ? from.Height / 4 : 0;
  /** @type {Point[]} */
  const [start, end] = [
    [pointsLeft ? from.X : from.X + from.Width, from.Y + from.Height / 2 - selfLoopOffset],
    [pointsRight ? to.X : to.X + to.Width, to.Y + to.Height / 2 + selfLoopOffset],
  ];
  const controlOffset = pointsRight || pointsLeft ? Math.max(Math.abs(end[0] - start[0]) / 2, 18) : 26 + Math.abs(end[1] - start[1]) / 12;
  /** @type {Point[]} */
  const [startControl, endControl] = [
    [start[0] + (pointsLeft ? -controlOffset : controlOffset), start[1]],
    [end[0] + (pointsRight ? -controlOffset : controlOffset), end[1]],
  ];
  return { path: `M${start} C${startControl} ${endControl} ${end}`, label: midpoint(startControl, endControl) };
}

/**
 * Returns the smallest rectangle that contains all the given rectangles.
 * @param {(Rectangle | undefined)[]} rectangles
 * @returns {Rectangle}
 */
export function boundingBox(rectangles) {
  const all = rectangles.filter((rectangle) => rectangle !== undefined);
  if (all.length === 0) return { X: 0, Y: 0, Width: 0, Height: 0 };
  const [X, Y] = [Math.min(...all.map((rectangle) => rectangle.X)), Math.min(...all.map((rectangle) => rectangle.Y))];
  const [right, bottom] = [Math.max(...all.map((rectangle) => rectangle.X + rectangle.Width)), Math.max(...all.map((rectangle) => rectangle.Y + rectangle.Height))];
  return { X, Y, Width: right - X, Height: bottom - Y };
}

/**
 * Returns a position for a node that appeared after the layout was computed. Such nodes go in rows
 * under the graph, so that no other node has to move.
 * @param {Layout} layout
 * @param {number} index The number of new nodes that already have a position.
 * @returns {Rectangle}
 */
export function boundsForNewNode(layout, index) {
  const { X, Y, Height } = boundingBox([...Object.values(layout.Nodes), ...Object.values(layout.Boxes)]);
  const [column, row] = [index % NEW_NODES_PER_ROW, Math.floor(index / NEW_NODES_PER_ROW)];
  return { X: X + column * (NEW_NODE_SIZE.Width + 30), Y: Y + Height + 24 + row * (NEW_NODE_SIZE.Height + 12), ...NEW_NODE_SIZE };
}

/**
 * @param {Point} a
 * @param {Point} b
 * @returns {Point}
 */
const midpoint = (a, b) => [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2];
