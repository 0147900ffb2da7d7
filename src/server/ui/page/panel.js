// Renders the side panel, which shows the details of the selected cluster, namespace, service or
// edge.

/** @import {Edge, Graph, Group, Service, Summary} from "./api.js" */
import { isWithin } from "./api.js";
import { clusterBadge, clusterName, peeringStatus } from "./clusters.js";
import { html } from "./dom.js";
import { STATE_SYMBOLS, bytes, count, pluralize, duration, rate } from "./format.js";
import { serviceHealth } from "./graph.js";

const MAX_LISTED_EDGES = 50;

/**
 * The rows of the traffic table. Each has a title, a function that formats a cell, and optionally
 * a function that returns the cell's CSS class.
 * @type {[string, (summary: Summary) => string, ((summary: Summary) => string | false)?][]}
 */
const TRAFFIC_ROWS = [
  ["Rate", (summary) => rate(summary.Rate)],
  ["Requests", (summary) => count(summary.Requests)],
  ["Connections", (summary) => count(summary.Connections)],
  ["Errors", (summary) => count(summary.Errors), (summary) => summary.Errors > 0 && "failing"],
  ["Denied", (summary) => count(summary.Denials), (summary) => summary.Denials > 0 && "denied"],
  ["Caller sent", (summary) => bytes(summary.BytesSent)],
  ["Caller got", (summary) => bytes(summary.BytesReceived)],
  ["Latency p50", (summary) => duration(summary.P50Seconds)],
  ["Latency p99", (summary) => duration(summary.P99Seconds)],
];

/**
 * Returns the contents of the panel for the item with the given ID.
 * @param {Graph} graph
 * @param {string} id
 * @returns {import("./dom.js").Child[]}
 */
export function details(graph, id) {
  /** @param {{ID: string}} item */
  const hasId = (item) => item.ID === id;
  const cluster = graph.Clusters.find(hasId);
  const namespace = graph.Namespaces.find(hasId);
  const node = graph.Nodes.find(hasId);
  const edge = graph.Edges.find(hasId);
  const services = pluralize(graph.Nodes.filter((item) => isWithin(item.ID, id)).length, "service");
  if (cluster) {
    const privacyNote = !cluster.Home && html("p", { class: "muted" }, "Traffic within a peer is its own, and is not shown.");
    const subtitle = html("p", { class: "muted" }, `Cluster · ${services} `, clusterBadge(cluster));
    const status = cluster.Peering ? [html("h3", {}, "Peering"), ...peeringStatus(cluster.Peering)] : [];
    return [html("h2", {}, ...clusterName(cluster)), subtitle, privacyNote, groupTrafficTable(graph, cluster), ...status, ...edgeList(graph, id)];
  }
  if (namespace) {
    const clusterLabel = graph.Clusters.find((item) => item.ID === namespace.Parent)?.Name;
    const subtitle = html("p", { class: "muted" }, `Namespace in ${clusterLabel} · ${services}`);
    return [html("h2", {}, namespace.Name), subtitle, groupTrafficTable(graph, namespace), ...edgeList(graph, id)];
  }
  if (node) {
    const subtitle = html("p", { class: "muted" }, `Service in ${node.Place} · ${serviceHealth(node)[2]}`);
    return [html("h2", {}, node.Name), subtitle, groupTrafficTable(graph, node), ...edgeList(graph, id)];
  }
  return edge ? edgeDetails(graph, edge) : [html("h2", {}, "Gone"), html("p", { class: "muted" }, "This is no longer in the graph.")];
}

/**
 * @param {Graph} graph
 * @param {Edge} edge
 */
function edgeDetails(graph, edge) {
  const ends = edgeEndpoints(graph, edge);
  const { Allowed, Text } = edge.Intention;
  return [
    html("h2", {}, ends.map((end) => end.Name).join(" → ")),
    html("p", {}, html("span", { class: `badge ${edge.State}` }, STATE_SYMBOLS[edge.State] + edge.State)),
    trafficTable(graph, [["Total", edge.Traffic]]),
    html("h3", {}, "Intention"),
    html("p", { id: "intention", class: Allowed === false && "problem" }, `${Text[0].toUpperCase()}${Text.slice(1)}.`),
    html("h3", {}, "Between"),
    html("ul", {}, ...ends.map((end) => selectableRow(end.ID, end.Name, html("span", { class: "muted" }, end.Place)))),
  ];
}

/**
 * Returns the table of the traffic into, out of and within a cluster, namespace or service.
 * @param {Graph} graph
 * @param {Group} group
 */
function groupTrafficTable(graph, { ID, Inbound, Outbound, Within }) {
  const isLocal = graph.Clusters.some((cluster) => cluster.Home && isWithin(ID, cluster.ID));
  const showsWithin = Within.Calls > 0 || (isLocal && !graph.Nodes.some((node) => node.ID === ID));
  return trafficTable(graph, Object.entries({ In: Inbound, Out: Outbound, ...(showsWithin && { Within }) }));
}

/**
 * Returns a table that has one column for each pair of a title and a summary.
 * @param {Graph} graph
 * @param {[string, Summary][]} columns
 */
function trafficTable(graph, columns) {
  const headings = columns.map(([title]) => html("th", { scope: "col" }, title));
  const rows = TRAFFIC_ROWS.map(([title, format, classFor]) => {
    const cells = columns.map(([, summary]) => html("td", { class: classFor?.(summary) }, format(summary)));
    return html("tr", {}, html("th", { scope: "row" }, title), ...cells);
  });
  const head = html("tr", {}, html("th", { scope: "col" }, `Last ${duration(graph.Seconds)}`), ...headings);
  return html("table", {}, html("thead", {}, head), html("tbody", {}, ...rows));
}

/**
 * Lists the edges that start or end within `id`. Failing and denied edges come first, and then the
 * busiest edges.
 * @param {Graph} graph
 * @param {string} id
 */
function edgeList(graph, id) {
  const edges = graph.Edges.filter((edge) => isWithin(edge.Source, id) || isWithin(edge.Destination, id));
  // Compare rates only by their order of magnitude, so that rows do not swap at every update.
  /** @param {Edge} edge */
  const priority = (edge) => (STATE_SYMBOLS[edge.State] ? 100 : 0) + Math.floor(Math.log10(edge.Traffic.Rate + 1e-6));
  const items = edges.sort((a, b) => priority(b) - priority(a)).slice(0, MAX_LISTED_EDGES).map((edge) => {
    const names = edgeEndpoints(graph, edge).map((end) => (end.Peer ? `${end.Name}@${end.Peer}` : end.Name));
    const badge = html("span", { class: `badge ${edge.State}`, title: edge.State }, STATE_SYMBOLS[edge.State] + rate(edge.Traffic.Rate));
    return selectableRow(edge.ID, names.join(" → "), badge);
  });
  const more = edges.length > MAX_LISTED_EDGES && html("li", { class: "muted" }, `and ${count(edges.length - MAX_LISTED_EDGES)} more`);
  return edges.length > 0 ? [html("h3", {}, "Calls"), html("ul", {}, ...items, more)] : [];
}

/**
 * Returns the source and the destination service of `edge`.
 * @param {Graph} graph
 * @param {Edge} edge
 * @returns {Service[]}
 */
const edgeEndpoints = (graph, edge) => [edge.Source, edge.Destination].flatMap((id) => graph.Nodes.find((node) => node.ID === id) ?? []);

/**
 * Returns a list item that selects the item `id` when it is clicked.
 * @param {string} id
 * @param {string} name
 * @param {Element} annotation
 */
const selectableRow = (id, name, annotation) => html("li", {}, html("button", { class: "row", "data-select": id }, html("span", {}, name), annotation));
