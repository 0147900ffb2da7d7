// The server's answer, and asking for it.

/**
 * @typedef {object} Summary
 * @property {number} Calls Requests, and the connections of edges that have none.
 * @property {number} Rate Calls a second.
 * @property {number} Connections
 * @property {number} Requests
 * @property {number} Errors
 * @property {number} Denials
 * @property {number} BytesSent
 * @property {number} BytesReceived
 * @property {?number} P50Seconds
 * @property {?number} P99Seconds
 *
 * @typedef {{Count: number, First: string[]}} Names
 *
 * @typedef {object} Peering
 * @property {string} State
 * @property {string} Datacenter
 * @property {?string} LastError
 * @property {Record<string, string>} Problems
 * @property {?number} DataAgeSeconds
 * @property {Names} Imports
 * @property {Names} Exports
 *
 * @typedef {{ID: string, Name: string, Parent: ?string, Inbound: Summary, Outbound: Summary, Within: Summary}} Group
 * @typedef {Group & {Home: boolean, Peering: ?Peering}} Cluster
 * @typedef {Group & {Place: string, Peer: ?string, Instances: number, Healthy: number}} Service
 * @typedef {"healthy" | "failing" | "denied" | "idle"} State
 *
 * @typedef {object} Edge
 * @property {string} ID
 * @property {string} Source
 * @property {string} Destination
 * @property {State} State
 * @property {Summary} Traffic
 * @property {{Allowed: ?boolean, Text: string}} Intention
 *
 * @typedef {{X: number, Y: number, Width: number, Height: number}} Rectangle
 * @typedef {[number, number]} Point
 *
 * @typedef {object} Layout
 * @property {boolean} Captions
 * @property {Record<string, Rectangle | undefined>} Nodes
 * @property {Record<string, Rectangle | undefined>} Boxes
 * @property {Record<string, {Points: Point[], Label: Point} | undefined>} Edges
 *
 * @typedef {object} Graph
 * @property {string} Partition
 * @property {number} Seconds
 * @property {Cluster[]} Clusters
 * @property {Group[]} Namespaces
 * @property {Service[]} Nodes
 * @property {Edge[]} Edges
 * @property {number} OmittedNodes
 * @property {number} OmittedEdges
 * @property {Layout} [Layout]
 */

const TOKEN_KEY = "meshpact-token";
const PATIENCE_MS = 30_000;

export class Refused extends Error {}

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY) ?? "",
  /** @param {string} secret */
  set: (secret) => sessionStorage.setItem(TOKEN_KEY, secret),
};

/**
 * @param {URLSearchParams} query
 * @returns {Promise<{graph: Graph, isCutOff: boolean}>}
 */
export async function fetchGraph(query) {
  if (/[^\x20-\x7e]/.test(token.get())) throw new Refused("That is not a token.");
  const response = await fetch(`../v1/meshpact/graph?${query}`, {
    headers: { "X-Consul-Token": token.get() },
    cache: "no-store",
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  if (!response.ok) throw new (response.status === 403 ? Refused : Error)(await response.text());
  return { graph: await response.json(), isCutOff: response.headers.get("X-Consul-KnownLeader") === "false" };
}

/**
 * Whether `id` is `outer`, or lies within it. An ID starts with its parent's.
 * @param {string} id
 * @param {string} outer
 */
export const isWithin = (id, outer) => id === outer || id.startsWith(`${outer}/`);

/** @param {Cluster} cluster */
export const isDown = (cluster) => cluster.Peering !== null && cluster.Peering.State !== "ACTIVE";
