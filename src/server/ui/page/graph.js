// Draws the graph on a layout that it keeps until it is given another.

/** @import {Edge, Graph, Group, Layout, Rectangle, Service} from "./api.js" */
import { isDown, isWithin } from "./api.js";
import { byId, classes, patch, svg } from "./dom.js";
import { SIGNS, rate } from "./format.js";
import { along, around, between, forNewcomer } from "./geometry.js";

/** Beyond this many edges, labels are for those that are pointed at. */
const CROWD = 45;
const MAX_LABELS = 24;
const ruler = new OffscreenCanvas(1, 1).getContext("2d");

/** @typedef {{selected: ?string, pointed: ?string, matches: ?Service[]}} Attention */

export class Drawing {
  /** @type {Map<string, Rectangle>} */
  #newcomers = new Map();

  /** @param {Layout} layout */
  constructor(layout) {
    this.layout = layout;
  }

  /** @param {string} id */
  placeOf(id) {
    return this.layout.Nodes[id] ?? this.layout.Boxes[id] ?? this.#newcomers.get(id);
  }

  bounds() {
    const routes = Object.values(this.layout.Edges).flatMap((route) => route?.Points ?? []);
    const bends = routes.map(([X, Y]) => ({ X, Y, Width: 0, Height: 0 }));
    const { Nodes, Boxes } = this.layout;
    return around([...Object.values(Nodes), ...Object.values(Boxes), ...this.#newcomers.values(), ...bends]);
  }

  /**
   * @param {Graph} graph
   * @param {Attention} attention
   */
  draw(graph, attention) {
    for (const { ID } of graph.Nodes) {
      if (!this.placeOf(ID)) this.#newcomers.set(ID, forNewcomer(this.layout, this.#newcomers.size));
    }
    const lit = litBy(graph, attention);
    const litEdges = graph.Edges.filter((edge) => lit?.has(edge.ID)).length;
    /** @param {string} id */
    const marks = (id) => classes(id === attention.selected && "selected", lit?.has(id) && "lit");
    const down = graph.Clusters.filter(isDown).map((cluster) => cluster.ID);
    const matches = new Set(attention.matches);
    const canvas = byId("canvas", SVGSVGElement);
    canvas.classList.toggle("dense", graph.Edges.length > CROWD);
    canvas.classList.toggle("focused", lit !== null);

    const clusters = graph.Clusters.map((cluster) => {
      const state = isDown(cluster) && ` ✕ ${cluster.Peering?.State.toLowerCase()}`;
      const title = [cluster.Home && svg("tspan", { class: "star" }, "★ "), cluster.Name, state];
      return this.#box(cluster, "cluster", classes(cluster.Home && "home", state && "down", marks(cluster.ID)), title);
    });
    const namespaces = graph.Namespaces.map((it) => this.#box(it, "namespace", marks(it.ID), [it.Name]));
    patch(byId("boxes", SVGGElement), [...clusters, ...namespaces]);
    const nodes = graph.Nodes.map((node) => {
      const isAway = down.some((cluster) => isWithin(node.ID, cluster));
      return this.#node(node, isAway, classes(marks(node.ID), matches.has(node) && "match"));
    });
    patch(byId("nodes", SVGGElement), nodes);
    const edges = graph.Edges.map((edge) => this.#edge(edge, marks(edge.ID), litEdges <= MAX_LABELS));
    patch(byId("edges", SVGGElement), edges.map((edge) => edge?.line));
    patch(byId("labels", SVGGElement), edges.map((edge) => edge?.label));
  }

  /**
   * @param {Group} group
   * @param {string} kind
   * @param {string} marks
   * @param {import("./dom.js").Child[]} title
   */
  #box(group, kind, marks, title) {
    const place = this.layout.Boxes[group.ID];
    if (!place) return null;
    const text = svg("text", { x: 14, y: 16 }, ...title);
    return selectable(group.ID, place, classes("box", kind, marks), `${kind} ${group.Name}`, text);
  }

  /**
   * @param {Service} node
   * @param {boolean} isAway
   * @param {string} marks
   */
  #node(node, isAway, marks) {
    const [place, isNew] = [this.placeOf(node.ID), this.#newcomers.has(node.ID)];
    if (!place) return null;
    const [middle, room, hasCaption] = [place.Height / 2, place.Width - 32, this.layout.Captions || isNew];
    const [state, sign, words] = isAway ? ["idle", "?", "its cluster is down"] : healthOf(node);
    return selectable(
      node.ID,
      place,
      classes("node", state, isAway && "down", isNew && "unplaced", marks),
      `${node.Name} in ${node.Place}, ${words}`,
      svg("text", { class: "mark", x: 14, y: middle }, sign),
      svg("text", { class: "name", x: 26, y: middle - (hasCaption ? 7 : 0) }, fitted(node.Name, room, "600 13px")),
      hasCaption && svg("text", { class: "place", x: 26, y: middle + 10 }, fitted(node.Place, room, "11px")),
    );
  }

  /**
   * The keyboard reaches an edge through the panel of either end.
   * @param {Edge} edge
   * @param {string} marks
   * @param {boolean} mayLightLabel
   */
  #edge(edge, marks, mayLightLabel) {
    const [from, to, route] = [this.placeOf(edge.Source), this.placeOf(edge.Destination), this.layout.Edges[edge.ID]];
    if (!from || !to) return null;
    const { path, label: [x, y] } = route ? along(route, from, to) : between(from, to);
    const identity = { "data-key": edge.ID, "data-select": edge.ID, "aria-hidden": "true" };
    const text = SIGNS[edge.State] + rate(edge.Traffic.Rate);
    const width = widthOf(text, "600 11px") + 14;
    const line = svg(
      "g",
      { ...identity, class: classes("edge", edge.State, marks) },
      svg("path", { class: "reach", d: path }),
      svg("path", { class: "line", d: path }),
    );
    const label = svg(
      "g",
      { ...identity, class: classes("label", edge.State, mayLightLabel && marks), transform: `translate(${x} ${y})` },
      svg("rect", { x: -width / 2, y: -9, width, height: 18 }),
      svg("text", {}, text),
    );
    return { line, label: edge.State !== "idle" && label };
  }
}

/**
 * A class, a sign and words.
 * @param {Service} service
 */
export function healthOf({ Instances, Healthy }) {
  const words = `${Healthy} of ${Instances} healthy`;
  if (Instances === 0) return ["idle", "○", "no instance listed here"];
  if (Healthy === 0) return ["denied", "✕", words];
  return Healthy < Instances ? ["failing", "▲", words] : ["healthy", "●", words];
}

/**
 * The IDs of what stands out, or null if all is alike.
 * @param {Graph} graph
 * @param {Attention} attention
 */
function litBy(graph, { selected, pointed, matches }) {
  const subject = pointed ?? selected;
  if (subject === null) return matches && new Set(matches.map((node) => node.ID));
  const lit = new Set(graph.Nodes.map((node) => node.ID).filter((id) => isWithin(id, subject)));
  const edges = graph.Edges.filter((edge) => edge.ID === subject || lit.has(edge.Source) || lit.has(edge.Destination));
  for (const id of edges.flatMap((edge) => [edge.ID, edge.Source, edge.Destination])) lit.add(id);
  for (const node of matches ?? []) lit.add(node.ID);
  return lit.size > 0 ? lit : null;
}

/**
 * @param {string} id
 * @param {Rectangle} place
 * @param {string} kinds
 * @param {string} description
 * @param {...import("./dom.js").Child} content
 */
function selectable(id, { X, Y, Width, Height }, kinds, description, ...content) {
  return svg(
    "g",
    { "data-key": id, "data-select": id, class: kinds, transform: `translate(${X} ${Y})`, tabindex: 0, role: "button" },
    svg("title", {}, description),
    svg("rect", { width: Width, height: Height }),
    ...content,
  );
}

/**
 * @param {string} text
 * @param {string} font
 */
function widthOf(text, font) {
  if (!ruler) return text.length * 7;
  ruler.font = `${font} system-ui, sans-serif`;
  return ruler.measureText(text).width;
}

/**
 * @param {string} text
 * @param {number} room
 * @param {string} font
 */
function fitted(text, room, font) {
  if (widthOf(text, font) <= room) return text;
  const letters = [...text].slice(0, 40);
  while (letters.length > 1 && widthOf(`${letters.join("")}…`, font) > room) letters.pop();
  return `${letters.join("")}…`;
}
