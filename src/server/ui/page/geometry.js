// The shapes of edges, and places for what the layout does not know yet.

/** @import {Layout, Point, Rectangle} from "./api.js" */
/** @typedef {{path: string, label: Point}} Curve */

/** In pixels: how far from the middle of a side an edge may end, and the least width of a bend. */
const [PORT_SPREAD, BEND_ROOM] = [13, 48];
const NEWCOMER = { Width: 170, Height: 44 };
const NEWCOMERS_IN_A_ROW = 5;

/**
 * From the side of one node to the side of another, level wherever the route passes a column.
 * @param {{Points: Point[], Label: Point}} route
 * @param {Rectangle} from
 * @param {Rectangle} to
 * @returns {Curve}
 */
export function along({ Points: points, Label: label }, from, to) {
  const [inner, isAhead] = [points.slice(1, -1), to.X > from.X];
  /** @type {(place: Rectangle, isRight: boolean, towards: Point) => Point} */
  const port = ({ X, Y, Width, Height }, isRight, [, y]) => {
    const centre = Y + Height / 2;
    return [isRight ? X + Width : X, centre + Math.max(Math.min((y - centre) / 6, PORT_SPREAD), -PORT_SPREAD)];
  };
  const [start, end] = [port(from, isAhead, inner[0] ?? label), port(to, !isAhead, inner.at(-1) ?? label)];
  // Points that stand close together are only where the route crosses the edges of boxes.
  const stops = [start];
  for (const point of inner) {
    const isClear = [stops[stops.length - 1], label, end].every(([x]) => Math.abs(point[0] - x) > BEND_ROOM);
    if (isClear || point[0] === label[0]) stops.push(point);
  }
  const bends = [...stops.slice(1), end].map(([x, y], before) => {
    const halfway = (stops[before][0] + x) / 2;
    return `C${halfway},${stops[before][1]} ${halfway},${y} ${x},${y}`;
  });
  return { path: `M${start} ${bends.join(" ")}`, label };
}

/**
 * From the side of one node to the side of another, over whatever lies between.
 * @param {Rectangle} from
 * @param {Rectangle} to
 * @returns {Curve}
 */
export function between(from, to) {
  const [isAhead, isBehind] = [to.X > from.X + from.Width, to.X + to.Width < from.X];
  const loop = from === to ? from.Height / 4 : 0;
  /** @type {Point[]} */
  const [start, end] = [
    [isBehind ? from.X : from.X + from.Width, from.Y + from.Height / 2 - loop],
    [isAhead ? to.X : to.X + to.Width, to.Y + to.Height / 2 + loop],
  ];
  const reach = isAhead || isBehind ? Math.max(Math.abs(end[0] - start[0]) / 2, 18) : 26 + Math.abs(end[1] - start[1]) / 12;
  /** @type {Point[]} */
  const [first, second] = [
    [start[0] + (isBehind ? -reach : reach), start[1]],
    [end[0] + (isAhead ? -reach : reach), end[1]],
  ];
  return { path: `M${start} C${first} ${second} ${end}`, label: middle(first, second) };
}

/**
 * @param {(Rectangle | undefined)[]} places
 * @returns {Rectangle}
 */
export function around(places) {
  const all = places.filter((place) => place !== undefined);
  if (all.length === 0) return { X: 0, Y: 0, Width: 0, Height: 0 };
  const [X, Y] = [Math.min(...all.map((it) => it.X)), Math.min(...all.map((it) => it.Y))];
  const [right, bottom] = [Math.max(...all.map((it) => it.X + it.Width)), Math.max(...all.map((it) => it.Y + it.Height))];
  return { X, Y, Width: right - X, Height: bottom - Y };
}

/**
 * In rows under the graph, so that nothing has to move for it.
 * @param {Layout} layout
 * @param {number} number How many came before it.
 * @returns {Rectangle}
 */
export function forNewcomer(layout, number) {
  const { X, Y, Height } = around([...Object.values(layout.Nodes), ...Object.values(layout.Boxes)]);
  const [column, row] = [number % NEWCOMERS_IN_A_ROW, Math.floor(number / NEWCOMERS_IN_A_ROW)];
  return { X: X + column * (NEWCOMER.Width + 30), Y: Y + Height + 24 + row * (NEWCOMER.Height + 12), ...NEWCOMER };
}

/**
 * @param {Point} a
 * @param {Point} b
 * @returns {Point}
 */
const middle = (a, b) => [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2];
