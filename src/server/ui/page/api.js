// Fetches the service graph from the server, and declares the types of the response, which
// `graph.rs` builds.

/**
 * @typedef {object} Summary
 * @property {number} Calls Requests, or connections for an edge that has no requests.
 * @property {number} Rate Calls per second.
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
const REQUEST_TIMEOUT_MS = 30_000;

/** The token is missing or invalid, or may not read the graph. */
export class AccessDenied extends Error {}

/** The ACL token, which is kept only for the lifetime of the browser tab. */
export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY) ?? "",
  /** @param {string} secret */
  set: (secret) => sessionStorage.setItem(TOKEN_KEY, secret),
};

/**
 * Fetches the graph. `hasNoLeader` is true if the server is cut off from the rest of its cluster.
 * @param {URLSearchParams} query
 * @returns {Promise<{graph: Graph, hasNoLeader: boolean}>}
 */
export async function fetchGraph(query) {
  if (/[^\x20-\x7e]/.test(token.get())) throw new AccessDenied("That is not a token.");
  const response = await fetch(`../v1/meshpact/graph?${query}`, {
    headers: { "X-Consul-Token": token.get() },
    cache: "no-store",
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  });
  if (!response.ok) throw new (response.status === 403 ? AccessDenied : Error)(await response.text());
  return { graph: await response.json(), hasNoLeader: response.headers.get("X-Consul-KnownLeader") === "false" };
}

/**
 * Returns whether `id` is `ancestorId` or a descendant of it. Every ID starts with its parent's ID.
 * @param {string} id
 * @param {string} ancestorId
 */
export const isWithin = (id, ancestorId) => id === ancestorId || id.startsWith(`${ancestorId}/`);

/**
 * Returns whether `cluster` is a peer whose peering is not active.
 * @param {Cluster} cluster
 */
export const isDown = (cluster) => cluster.Peering !== null && cluster.Peering.State !== "ACTIVE";
