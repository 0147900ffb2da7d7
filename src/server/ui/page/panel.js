// What the side panel says of a box, a node or an edge.

/** @import {Edge, Graph, Group, Service, Summary} from "./api.js" */
import { isWithin } from "./api.js";
import { badgeOf, nameOf, statusOf } from "./clusters.js";
import { html } from "./dom.js";
import { SIGNS, bytes, count, counted, duration, rate } from "./format.js";
import { healthOf } from "./graph.js";

const MAX_LISTED = 50;

/** @type {[string, (summary: Summary) => string, ((summary: Summary) => string | false)?][]} */
const ROWS = [
  ["Rate", (it) => rate(it.Rate)],
  ["Requests", (it) => count(it.Requests)],
  ["Connections", (it) => count(it.Connections)],
  ["Errors", (it) => count(it.Errors), (it) => it.Errors > 0 && "failing"],
  ["Denied", (it) => count(it.Denials), (it) => it.Denials > 0 && "denied"],
  ["Caller sent", (it) => bytes(it.BytesSent)],
  ["Caller got", (it) => bytes(it.BytesReceived)],
  ["Latency p50", (it) => duration(it.P50Seconds)],
  ["Latency p99", (it) => duration(it.P99Seconds)],
];

/**
 * @param {Graph} graph
 * @param {string} id
 * @returns {import("./dom.js").Child[]}
 */
export function details(graph, id) {
  /** @param {{ID: string}} item */
  const isIt = (item) => item.ID === id;
  const [cluster, namespace] = [graph.Clusters.find(isIt), graph.Namespaces.find(isIt)];
  const [node, edge] = [graph.Nodes.find(isIt), graph.Edges.find(isIt)];
  const services = counted(graph.Nodes.filter((it) => isWithin(it.ID, id)).length, "service");
  if (cluster) {
    const privacy = !cluster.Home && html("p", { class: "muted" }, "Traffic within a peer is its own, and is not shown.");
    const about = html("p", { class: "muted" }, `Cluster · ${services} `, badgeOf(cluster));
    const status = cluster.Peering ? [html("h3", {}, "Peering"), ...statusOf(cluster.Peering)] : [];
    return [html("h2", {}, ...nameOf(cluster)), about, privacy, tableOf(graph, cluster), ...status, ...callsOf(graph, id)];
  }
  if (namespace) {
    const owner = graph.Clusters.find((it) => it.ID === namespace.Parent)?.Name;
    const about = html("p", { class: "muted" }, `Namespace in ${owner} · ${services}`);
    return [html("h2", {}, namespace.Name), about, tableOf(graph, namespace), ...callsOf(graph, id)];
  }
  if (node) {
    const about = html("p", { class: "muted" }, `Service in ${node.Place} · ${healthOf(node)[2]}`);
    return [html("h2", {}, node.Name), about, tableOf(graph, node), ...callsOf(graph, id)];
  }
  return edge ? ofEdge(graph, edge) : [html("h2", {}, "Gone"), html("p", { class: "muted" }, "This is no longer in the graph.")];
}

/**
 * @param {Graph} graph
 * @param {Edge} edge
 */
function ofEdge(graph, edge) {
  const ends = endsOf(graph, edge);
  const { Allowed, Text } = edge.Intention;
  return [
    html("h2", {}, ends.map((end) => end.Name).join(" → ")),
    html("p", {}, html("span", { class: `badge ${edge.State}` }, SIGNS[edge.State] + edge.State)),
    table(graph, [["Total", edge.Traffic]]),
    html("h3", {}, "Intention"),
    html("p", { id: "intention", class: Allowed === false && "problem" }, `${Text[0].toUpperCase()}${Text.slice(1)}.`),
    html("h3", {}, "Between"),
    html("ul", {}, ...ends.map((end) => link(end.ID, end.Name, html("span", { class: "muted" }, end.Place)))),
  ];
}

/**
 * @param {Graph} graph
 * @param {Group} group
 */
function tableOf(graph, { ID, Inbound, Outbound, Within }) {
  const isOurs = graph.Clusters.some((cluster) => cluster.Home && isWithin(ID, cluster.ID));
  const hasInside = Within.Calls > 0 || (isOurs && !graph.Nodes.some((node) => node.ID === ID));
  return table(graph, Object.entries({ In: Inbound, Out: Outbound, ...(hasInside && { Within }) }));
}

/**
 * @param {Graph} graph
 * @param {[string, Summary][]} columns
 */
function table(graph, columns) {
  const heads = columns.map(([title]) => html("th", { scope: "col" }, title));
  const rows = ROWS.map(([title, show, tone]) => {
    const cells = columns.map(([, summary]) => html("td", { class: tone?.(summary) }, show(summary)));
    return html("tr", {}, html("th", { scope: "row" }, title), ...cells);
  });
  const head = html("tr", {}, html("th", { scope: "col" }, `Last ${duration(graph.Seconds)}`), ...heads);
  return html("table", {}, html("thead", {}, head), html("tbody", {}, ...rows));
}

/**
 * The edges that touch `id`, trouble first and then by rate.
 * @param {Graph} graph
 * @param {string} id
 */
function callsOf(graph, id) {
  const edges = graph.Edges.filter((edge) => isWithin(edge.Source, id) || isWithin(edge.Destination, id));
  // Rates in powers of ten, so that rows do not change places at every update.
  /** @param {Edge} edge */
  const weight = (edge) => (SIGNS[edge.State] ? 100 : 0) + Math.floor(Math.log10(edge.Traffic.Rate + 1e-6));
  const items = edges.sort((a, b) => weight(b) - weight(a)).slice(0, MAX_LISTED).map((edge) => {
    const names = endsOf(graph, edge).map((end) => (end.Peer ? `${end.Name}@${end.Peer}` : end.Name));
    const badge = html("span", { class: `badge ${edge.State}`, title: edge.State }, SIGNS[edge.State] + rate(edge.Traffic.Rate));
    return link(edge.ID, names.join(" → "), badge);
  });
  const more = edges.length > MAX_LISTED && html("li", { class: "muted" }, `and ${count(edges.length - MAX_LISTED)} more`);
  return edges.length > 0 ? [html("h3", {}, "Calls"), html("ul", {}, ...items, more)] : [];
}

/**
 * @param {Graph} graph
 * @param {Edge} edge
 * @returns {Service[]}
 */
const endsOf = (graph, edge) => [edge.Source, edge.Destination].flatMap((id) => graph.Nodes.find((node) => node.ID === id) ?? []);

/**
 * @param {string} id
 * @param {string} name
 * @param {Element} beside
 */
const link = (id, name, beside) => html("li", {}, html("button", { class: "row", "data-select": id }, html("span", {}, name), beside));
