// Draws the service graph as SVG.

/** @import {Edge, Graph, Group, Layout, Rectangle, Service} from "./api.js" */
import { isDown, isWithin } from "./api.js";
import { byId, classes, patch, svg } from "./dom.js";
import { STATE_SYMBOLS, rate } from "./format.js";
import { routedCurve, boundingBox, directCurve, boundsForNewNode } from "./geometry.js";
import { serviceHealth } from "./health.js";

/** In a graph with more edges than this, only the highlighted edges have labels. */
const DENSE_GRAPH_EDGES = 45;
/** If more edges than this are highlighted, their labels are not highlighted with them. */
const MAX_HIGHLIGHTED_LABELS = 24;
/** Room for an edge's label, in pixels. */
const LABEL_SIZE = { Width: 80, Height: 24 };
const textMeasurer = new OffscreenCanvas(1, 1).getContext("2d");

/**
 * What the user has selected, is hovering over, or has searched for.
 * @typedef {{selected: ?string, hovered: ?string, matches: ?Service[]}} Focus
 */

/** Draws each update of the graph on the same layout, so that the nodes stay where they are. */
export class Drawing {
  /**
   * The positions of the nodes that appeared after the layout was computed.
   * @type {Map<string, Rectangle>}
   */
  #newNodes = new Map();

  /** @param {Layout} layout */
  constructor(layout) {
    this.layout = layout;
  }

  /**
   * Returns the rectangle of the node or box `id`, or undefined if it has no position.
   * @param {string} id
   */
  boundsOf(id) {
    return this.layout.Nodes[id] ?? this.layout.Boxes[id] ?? this.#newNodes.get(id);
  }

  /**
   * Returns the rectangle of the node or box `id`, or that of the label if `id` is an edge.
   * @param {Graph} graph
   * @param {string} id
   * @returns {Rectangle | undefined}
   */
  locate(graph, id) {
    const edge = graph.Edges.find((edge) => edge.ID === id);
    if (!edge) return this.boundsOf(id);
    const label = this.#curve(edge)?.label;
    return label && { X: label[0] - LABEL_SIZE.Width / 2, Y: label[1] - LABEL_SIZE.Height / 2, ...LABEL_SIZE };
  }

  /**
   * Returns the course of `edge`, or undefined if one of its ends has no position.
   * @param {Edge} edge
   */
  #curve(edge) {
    const from = this.boundsOf(edge.Source);
    const to = this.boundsOf(edge.Destination);
    const route = this.layout.Edges[edge.ID];
    return from && to && (route ? routedCurve(route, from, to) : directCurve(from, to));
  }

  /** Returns the bounding box of the whole drawing. */
  bounds() {
    const routes = Object.values(this.layout.Edges).flatMap((route) => route?.Points ?? []);
    const bends = routes.map(([X, Y]) => ({ X, Y, Width: 0, Height: 0 }));
    const { Nodes, Boxes } = this.layout;
    return boundingBox([...Object.values(Nodes), ...Object.values(Boxes), ...this.#newNodes.values(), ...bends]);
  }

  /**
   * Updates the SVG to show `graph`, with the items in `focus` highlighted.
   * @param {Graph} graph
   * @param {Focus} focus
   */
  draw(graph, focus) {
    for (const { ID } of graph.Nodes) {
      if (!this.boundsOf(ID)) this.#newNodes.set(ID, boundsForNewNode(this.layout, this.#newNodes.size));
    }
    const highlighted = highlightedIds(graph, focus);
    const highlightedEdges = graph.Edges.filter((edge) => highlighted?.has(edge.ID)).length;
    /** @param {string} id */
    const stateClasses = (id) => classes(id === focus.selected && "selected", highlighted?.has(id) && "lit");
    const downClusterIds = graph.Clusters.filter(isDown).map((cluster) => cluster.ID);
    const matches = new Set(focus.matches);
    const canvas = byId("canvas", SVGSVGElement);
    canvas.classList.toggle("dense", graph.Edges.length > DENSE_GRAPH_EDGES);
    canvas.classList.toggle("focused", highlighted !== null);

    const clusters = graph.Clusters.map((cluster) => {
      const state = isDown(cluster) && ` ✕ ${cluster.Peering?.State.toLowerCase()}`;
      const title = [cluster.Home && svg("tspan", { class: "star" }, "★ "), cluster.Name, state];
      return this.#box(cluster, "cluster", classes(cluster.Home && "home", state && "down", stateClasses(cluster.ID)), title);
    });
    const namespaces = graph.Namespaces.map((namespace) => this.#box(namespace, "namespace", stateClasses(namespace.ID), [namespace.Name]));
    patch(byId("boxes", SVGGElement), [...clusters, ...namespaces]);
    const nodes = graph.Nodes.map((node) => {
      const isClusterDown = downClusterIds.some((cluster) => isWithin(node.ID, cluster));
      return this.#node(node, isClusterDown, classes(stateClasses(node.ID), matches.has(node) && "match"));
    });
    patch(byId("nodes", SVGGElement), nodes);
    const edges = graph.Edges.map((edge) => this.#edge(edge, stateClasses(edge.ID), highlightedEdges <= MAX_HIGHLIGHTED_LABELS));
    patch(byId("edges", SVGGElement), edges.map((edge) => edge?.line));
    patch(byId("labels", SVGGElement), edges.map((edge) => edge?.label));
  }

  /**
   * Returns the box around a cluster or a namespace, or null if the layout has no such box.
   * @param {Group} group
   * @param {string} kind
   * @param {string} stateClasses
   * @param {import("./dom.js").Child[]} title
   */
  #box(group, kind, stateClasses, title) {
    const bounds = this.layout.Boxes[group.ID];
    if (!bounds) return null;
    const text = svg("text", { x: 14, y: 16 }, ...title);
    return selectable(group.ID, bounds, classes("box", kind, stateClasses), `${kind} ${group.Name}`, text);
  }

  /**
   * @param {Service} node
   * @param {boolean} isClusterDown
   * @param {string} stateClasses
   */
  #node(node, isClusterDown, stateClasses) {
    const bounds = this.boundsOf(node.ID);
    const isNew = this.#newNodes.has(node.ID);
    if (!bounds) return null;
    const middle = bounds.Height / 2;
    const maxWidth = bounds.Width - 32;
    const hasCaption = this.layout.Captions || isNew;
    const [state, symbol, description] = isClusterDown ? ["idle", "?", "its cluster is down"] : serviceHealth(node);
    return selectable(
      node.ID,
      bounds,
      classes("node", state, isClusterDown && "down", isNew && "unplaced", stateClasses),
      `${node.Name} in ${node.Place}, ${description}`,
      svg("text", { class: "mark", x: 14, y: middle }, symbol),
      svg("text", { class: "name", x: 26, y: middle - (hasCaption ? 7 : 0) }, truncateToFit(node.Name, maxWidth, "600 13px")),
      hasCaption && svg("text", { class: "place", x: 26, y: middle + 10 }, truncateToFit(node.Place, maxWidth, "11px")),
    );
  }

  /**
   * Returns the line and the label of an edge. Neither can be focused: a keyboard user selects an
   * edge in the side panel of its source or destination.
   * @param {Edge} edge
   * @param {string} stateClasses
   * @param {boolean} canHighlightLabel
   */
  #edge(edge, stateClasses, canHighlightLabel) {
    const curve = this.#curve(edge);
    if (!curve) return null;
    const { path, label: [x, y] } = curve;
    const attributes = { "data-key": edge.ID, "data-select": edge.ID, "aria-hidden": "true" };
    const text = STATE_SYMBOLS[edge.State] + rate(edge.Traffic.Rate);
    const width = textWidth(text, "600 11px") + 14;
    const line = svg(
      "g",
      { ...attributes, class: classes("edge", edge.State, stateClasses) },
      svg("path", { class: "reach", d: path }),
      svg("path", { class: "line", d: path }),
    );
    const label = svg(
      "g",
      { ...attributes, class: classes("label", edge.State, canHighlightLabel && stateClasses), transform: `translate(${x} ${y})` },
      svg("rect", { x: -width / 2, y: -9, width, height: 18 }),
      svg("text", {}, text),
    );
    return { line, label: edge.State !== "idle" && label };
  }
}

/**
 * Returns the IDs of the nodes and edges to highlight, or null if nothing is highlighted.
 * @param {Graph} graph
 * @param {Focus} focus
 */
function highlightedIds(graph, { selected, hovered, matches }) {
  const focusedId = hovered ?? selected;
  if (focusedId === null) return matches && new Set(matches.map((node) => node.ID));
  const highlighted = new Set(graph.Nodes.map((node) => node.ID).filter((id) => isWithin(id, focusedId)));
  const edges = graph.Edges.filter((edge) => edge.ID === focusedId || highlighted.has(edge.Source) || highlighted.has(edge.Destination));
  for (const id of edges.flatMap((edge) => [edge.ID, edge.Source, edge.Destination])) highlighted.add(id);
  for (const node of matches ?? []) highlighted.add(node.ID);
  return highlighted.size > 0 ? highlighted : null;
}

/**
 * Returns a rectangle that the user can focus and select, for a node or a box.
 * @param {string} id
 * @param {Rectangle} bounds
 * @param {string} classNames
 * @param {string} description
 * @param {...import("./dom.js").Child} content
 */
function selectable(id, { X, Y, Width, Height }, classNames, description, ...content) {
  return svg(
    "g",
    { "data-key": id, "data-select": id, class: classNames, transform: `translate(${X} ${Y})`, tabindex: 0, role: "button" },
    svg("title", {}, description),
    svg("rect", { width: Width, height: Height }),
    ...content,
  );
}

/**
 * Returns the width of `text` in pixels. `font` is a CSS font without the family.
 * @param {string} text
 * @param {string} font
 */
function textWidth(text, font) {
  if (!textMeasurer) return text.length * 7;
  textMeasurer.font = `${font} system-ui, sans-serif`;
  return textMeasurer.measureText(text).width;
}

/**
 * Shortens `text` with an ellipsis until it is at most `maxWidth` pixels wide.
 * @param {string} text
 * @param {number} maxWidth
 * @param {string} font
 */
function truncateToFit(text, maxWidth, font) {
  if (textWidth(text, font) <= maxWidth) return text;
  const characters = [...text].slice(0, 40);
  while (characters.length > 1 && textWidth(`${characters.join("")}…`, font) > maxWidth) characters.pop();
  return `${characters.join("")}…`;
}
