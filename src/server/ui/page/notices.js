// Shows the messages about the graph as a whole: that it is old, incomplete or empty.

/** @import {Graph} from "./api.js" */
import { byId, html, patch } from "./dom.js";
import { pluralize } from "./format.js";

const DISMISSED_KEY = "meshpact-hint-dismissed";

/**
 * Shows `text` as a notice over the graph. An empty string hides the notice.
 * @param {string} text
 * @param {{isStale?: boolean}} options `isStale` greys out the data, which may no longer be true.
 */
export function showNotice(text, { isStale = false } = {}) {
  const notice = byId("notice", HTMLElement);
  patch(notice, [text]);
  notice.hidden = text === "";
  document.body.classList.toggle("stale", isStale);
}

/**
 * Returns the notice for a successful response, or an empty string if it needs none.
 * @param {Graph} graph
 * @param {boolean} hasNoLeader
 */
export function graphNotice({ OmittedNodes, OmittedEdges }, hasNoLeader) {
  if (hasNoLeader) return "This server is cut off from the others";
  return OmittedNodes + OmittedEdges > 0 ? `${pluralize(OmittedNodes, "quiet service")} and ${pluralize(OmittedEdges, "edge")} do not fit` : "";
}

/**
 * Explains why `graph` has no edges, or hides that explanation if it has some.
 * @param {Graph | undefined} graph
 */
export function explainEmptyGraph(graph) {
  const others = graph?.OtherPartitions;
  const hint = byId("empty", HTMLElement);
  hint.hidden = !graph || graph.Edges.length > 0 || Boolean(others) || sessionStorage.getItem(DISMISSED_KEY) !== null;
  hint.classList.toggle("banner", Boolean(graph?.Nodes.length));
  byId("unknown-partition", HTMLElement).hidden = !others;
  if (!others) return;
  patch(byId("partition-name", HTMLElement), [graph.Partition]);
  const links = others.map((partition) => html("li", {}, html("a", { href: `?${new URLSearchParams({ partition })}` }, partition)));
  patch(byId("partitions", HTMLElement), links);
}

/** Hides the hint about traffic for the lifetime of the browser tab. */
export function dismissEmptyHint() {
  sessionStorage.setItem(DISMISSED_KEY, "yes");
  byId("empty", HTMLElement).hidden = true;
}
