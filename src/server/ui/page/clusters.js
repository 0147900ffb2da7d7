// Renders the list of clusters: the local ("home") cluster, and its peers with their status.

/** @import {Cluster, Graph, Names, Peering} from "./api.js" */
import { isWithin } from "./api.js";
import { html } from "./dom.js";
import { count, pluralize, duration } from "./format.js";

/** @type {Record<string, string | undefined>} */
const CLASS_BY_PEERING_STATE = { ACTIVE: "healthy", PENDING: "idle", ESTABLISHING: "failing" };

/**
 * Returns the DOM children that show a cluster's name, with a star for the local cluster.
 * @param {Cluster} cluster
 */
export const clusterName = (cluster) => [cluster.Home && html("span", { class: "star", title: "Home" }, "★ "), cluster.Name];

/**
 * Returns a badge with the peering's state, or with "home" or "peer" if the response has no peering
 * for the cluster.
 * @param {Cluster} cluster
 */
export function clusterBadge({ Home, Peering }) {
  const [className, text] = Peering ? [CLASS_BY_PEERING_STATE[Peering.State] ?? "denied", Peering.State.toLowerCase()] : ["idle", Home ? "home" : "peer"];
  return html("span", { class: `badge ${className}` }, text);
}

/**
 * Returns one list item for each cluster.
 * @param {Graph} graph
 * @param {?string} selected The ID of the selected item.
 */
export function clusterList(graph, selected) {
  const items = graph.Clusters.map((cluster) => {
    const services = graph.Nodes.filter((node) => isWithin(node.ID, cluster.ID)).length;
    return html(
      "li",
      { "data-key": cluster.ID, class: cluster.ID === selected && "selected" },
      html("button", { class: "row", "data-select": cluster.ID }, html("span", {}, ...clusterName(cluster)), clusterBadge(cluster)),
      ...(cluster.Peering ? peeringStatus(cluster.Peering) : [html("p", { class: "muted" }, pluralize(services, "service"))]),
    );
  });
  if (!graph.MayReadPeerings) return [...items, html("li", { class: "muted" }, "Peers may be hidden, because the token lacks ", html("code", {}, "peering:read"), ".")];
  const hint = html("li", { class: "muted" }, "No peers to show. Add one with ", html("code", {}, "meshpact peering token NAME"));
  return items.length > 1 ? items : [...items, hint];
}

/**
 * Returns the elements that show a peering's data age, imports, exports, tunnels and current errors.
 * The last error outlives the outage that it describes, so it is left out while the peering is active.
 * @param {Peering} peering
 */
export function peeringStatus({ State, DataAgeSeconds: age, LastError, Problems, Imports, Exports, Tunnels }) {
  const problems = Object.entries(Problems).map(([subject, problem]) => html("p", { class: "problem" }, `${subject}: ${problem}`));
  return [
    html("p", { class: "muted" }, age === null ? "Never heard from" : `${State === "ACTIVE" ? "Heard" : "Last heard"} from ${duration(Math.max(Math.round(age), 1))} ago`),
    collapsibleList("import", Imports),
    collapsibleList("export", Exports),
    Tunnels.Count > 0 && collapsibleList("tunnel", Tunnels),
    State !== "ACTIVE" && LastError && html("p", { class: "problem" }, `Last error: ${LastError}`),
    ...problems,
  ];
}

/**
 * Returns a count, such as "3 imports", that expands to show the names.
 * @param {string} noun
 * @param {Names} names
 */
function collapsibleList(noun, { Count, First }) {
  const lines = [...First, ...(Count > First.length ? [`and ${count(Count - First.length)} more`] : [])];
  return html("details", {}, html("summary", {}, pluralize(Count, noun)), html("ul", {}, ...lines.map((line) => html("li", {}, line))));
}
