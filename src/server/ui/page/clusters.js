// The home cluster and its peers.

/** @import {Cluster, Graph, Names, Peering} from "./api.js" */
import { isWithin } from "./api.js";
import { html } from "./dom.js";
import { count, counted, duration } from "./format.js";

/** @type {Record<string, string | undefined>} */
const TONES = { ACTIVE: "healthy", PENDING: "idle", ESTABLISHING: "failing" };

/** @param {Cluster} cluster */
export const nameOf = (cluster) => [cluster.Home && html("span", { class: "star", title: "Home" }, "★ "), cluster.Name];

/** @param {Cluster} cluster */
export function badgeOf({ Home, Peering }) {
  const [tone, word] = Peering ? [TONES[Peering.State] ?? "denied", Peering.State.toLowerCase()] : ["idle", Home ? "home" : "peer"];
  return html("span", { class: `badge ${tone}` }, word);
}

/**
 * @param {Graph} graph
 * @param {?string} selected
 */
export function clusterList(graph, selected) {
  const items = graph.Clusters.map((cluster) => {
    const services = graph.Nodes.filter((node) => isWithin(node.ID, cluster.ID)).length;
    return html(
      "li",
      { "data-key": cluster.ID, class: cluster.ID === selected && "selected" },
      html("button", { class: "row", "data-select": cluster.ID }, html("span", {}, ...nameOf(cluster)), badgeOf(cluster)),
      ...(cluster.Peering ? statusOf(cluster.Peering) : [html("p", { class: "muted" }, counted(services, "service"))]),
    );
  });
  const hint = html("li", { class: "muted" }, "No peers to show. Add one with ", html("code", {}, "meshpact peering token NAME"));
  return items.length > 1 ? items : [...items, hint];
}

/** @param {Peering} peering */
export function statusOf({ State, DataAgeSeconds: age, LastError, Problems, Imports, Exports }) {
  const problems = Object.entries(Problems).map(([subject, problem]) => html("p", { class: "problem" }, `${subject}: ${problem}`));
  return [
    html("p", { class: "muted" }, age === null ? "Never heard from" : `Heard from ${duration(Math.max(Math.round(age), 1))} ago`),
    listOf("import", Imports),
    listOf("export", Exports),
    LastError && html("p", { class: State === "ACTIVE" ? "muted" : "problem" }, `Last error: ${LastError}`),
    ...problems,
  ];
}

/**
 * @param {string} noun
 * @param {Names} names
 */
function listOf(noun, { Count, First }) {
  const lines = [...First, ...(Count > First.length ? [`and ${count(Count - First.length)} more`] : [])];
  return html("details", {}, html("summary", {}, counted(Count, noun)), html("ul", {}, ...lines.map((line) => html("li", {}, line))));
}
