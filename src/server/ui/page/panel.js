// Renders the side panel, which shows the details of the selected cluster, namespace, service or
// edge.

/** @import {Diagnosis, Edge, Graph, Group, Instances, Summary} from "./api.js" */
import { edgeEndpoints, fetchDiagnosis, fetchInstances, isWithin } from "./api.js";
import { clusterBadge, clusterName, peeringStatus } from "./clusters.js";
import { causeSection, intentionSection, problemShare, stepsSection } from "./diagnosis.js";
import { html } from "./dom.js";
import { STATE_SYMBOLS, bytes, count, pluralize, duration, rate } from "./format.js";
import { instanceSections, serviceHealth } from "./health.js";

/**
 * What the panel shows about a service or an edge, beyond the data in the graph.
 * @typedef {{instances?: Instances | Error, diagnosis?: Diagnosis | Error}} Findings
 */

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
 * Fetches the findings for the item with the given ID. A failure is returned as a finding.
 * @param {Graph} graph
 * @param {string} id
 * @returns {Promise<Findings>}
 */
export async function fetchFindings(graph, id) {
  const node = graph.Nodes.find((node) => node.ID === id);
  const edge = graph.Edges.find((edge) => edge.ID === id);
  const asFinding = (/** @type {Error} */ error) => error;
  if (node) return { instances: await fetchInstances(node).catch(asFinding) };
  return edge ? { diagnosis: await fetchDiagnosis(graph.Partition, edgeEndpoints(graph, edge)).catch(asFinding) } : {};
}

/**
 * Returns the contents of the panel for the item with the given ID.
 * @param {Graph} graph
 * @param {string} id
 * @param {Findings} findings
 * @returns {import("./dom.js").Child[]}
 */
export function details(graph, id, findings) {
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
    const [state, symbol, description] = serviceHealth(node);
    const health = html("p", { id: "health", class: `check ${state}` }, html("span", { class: "mark" }, symbol), description);
    const instances = html("div", { "data-key": id }, ...instanceSections(node, findings.instances));
    return [html("h2", {}, node.Name), html("p", { class: "muted" }, `Service in ${node.Place}`), health, instances, ...edgeList(graph, id), groupTrafficTable(graph, node)];
  }
  if (edge) return edgeDetails(graph, edge, findings.diagnosis);
  return [html("h2", {}, "Not in the graph"), html("p", { class: "muted" }, "The selected item is gone, or the token may not read it.")];
}

/**
 * @param {Graph} graph
 * @param {Edge} edge
 * @param {Findings["diagnosis"]} diagnosis
 */
function edgeDetails(graph, edge, diagnosis) {
  const ends = edgeEndpoints(graph, edge);
  const badge = html("span", { class: `badge ${edge.State}` }, STATE_SYMBOLS[edge.State] + edge.State);
  return [
    html("h2", {}, ends.map((end) => end.Name).join(" → ")),
    html("p", {}, badge, " ", html("span", { id: "share" }, problemShare(edge))),
    html("div", {}, ...causeSection(edge, ends, diagnosis)),
    html("div", {}, ...intentionSection(edge, ends[1], diagnosis)),
    html("div", {}, ...stepsSection(diagnosis)),
    html("h3", {}, "Between"),
    html("ul", {}, ...ends.map((end) => selectableRow(end.ID, end.Name, html("span", { class: "muted" }, end.Place)))),
    trafficTable(graph, [["Total", edge.Traffic]]),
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
 * Returns a list item that selects the item `id` when it is clicked.
 * @param {string} id
 * @param {string} name
 * @param {Element} annotation
 */
const selectableRow = (id, name, annotation) => html("li", {}, html("button", { class: "row", "data-select": id }, html("span", {}, name), annotation));
