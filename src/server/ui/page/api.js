// Fetches the page's data from the server, and declares the types of the responses. `graph.rs`
// builds the graph, and the instances come from Consul's health API.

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
 * @property {Names} Tunnels
 *
 * @typedef {{ID: string, Name: string, Parent: ?string, Inbound: Summary, Outbound: Summary, Within: Summary}} Group
 * @typedef {Group & {Home: boolean, Peering: ?Peering}} Cluster
 *
 * @typedef {object} ServiceFields
 * @property {string} Place
 * @property {?string} Peer
 * @property {string} Partition
 * @property {string} Namespace
 * @property {number} Instances
 * @property {number} Healthy
 * @property {number} Sidecars
 * @property {number} HealthySidecars
 * @property {?string} MissingPermission Set if the token may be unable to see some instances or sidecars.
 *
 * @typedef {Group & ServiceFields} Service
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
 * @property {?string[]} OtherPartitions The partitions in use, if `Partition` does not seem to be one.
 * @property {boolean} MayReadPeerings
 * @property {number} Seconds
 * @property {Cluster[]} Clusters
 * @property {Group[]} Namespaces
 * @property {Service[]} Nodes
 * @property {Edge[]} Edges
 * @property {number} OmittedNodes
 * @property {number} OmittedEdges
 * @property {Layout} [Layout]
 *
 * @typedef {{CheckID: string, Name: string, Status: "passing" | "warning" | "critical", Output: string, Notes: string}} Check
 *
 * @typedef {object} Instance
 * @property {{Node: string, Address: string}} Node
 * @property {{ID: string, Kind?: string, Address?: string, Port?: number, Connect?: {Native?: boolean}}} Service
 * @property {Check[]} Checks
 *
 * @typedef {{instances: Instance[], sidecars: Instance[]}} Instances
 *
 * @typedef {{Peer: ?string, Command: string}} Remedy
 * @typedef {{Name: string, Finding: "ok" | "broken" | "unknown", Text: string, Remedies: Remedy[]}} Step
 * @typedef {{Methods?: string[], PathExact?: string, PathPrefix?: string, PathRegex?: string, Header?: {Name: string}[]}} HttpMatch
 * @typedef {{Action: string, HTTP: HttpMatch}} Permission
 *
 * @typedef {object} Diagnosis
 * @property {string} Source
 * @property {string} Destination
 * @property {Step[]} Steps
 * @property {?{Permissions: Permission[], Otherwise: string}} RequestRules
 */

const TOKEN_KEY = "meshpact-token";
const REQUEST_TIMEOUT_MS = 30_000;

/** The token is missing or invalid, or lacks a permission. */
export class AccessDenied extends Error {}

/** The server has answered that the request is wrong, for example in its partition's name. */
export class BadRequest extends Error {}

/** The ACL token, which is kept only for the lifetime of the browser tab. */
export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY) ?? "",
  /** @param {string} secret */
  set: (secret) => sessionStorage.setItem(TOKEN_KEY, secret),
  clear: () => sessionStorage.removeItem(TOKEN_KEY),
};

/**
 * Sends a GET request with the token, and throws unless it succeeds.
 * @param {string} path The path below `/v1/`.
 * @param {Record<string, string>} query
 */
async function get(path, query) {
  if (/[^\x20-\x7e]/.test(token.get())) throw new AccessDenied("That is not a token.");
  const response = await fetch(`../v1/${path}?${new URLSearchParams(query)}`, {
    headers: { "X-Consul-Token": token.get() },
    cache: "no-store",
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  });
  if (response.ok) return response;
  const message = await response.text();
  if (response.status === 403) throw new AccessDenied(message);
  throw response.status === 400 ? new BadRequest(message) : new Error(message);
}

/**
 * Fetches the graph. `hasNoLeader` is true if the server is cut off from the rest of its cluster.
 * @param {Record<string, string>} query
 * @returns {Promise<{graph: Graph, hasNoLeader: boolean}>}
 */
export async function fetchGraph(query) {
  const response = await get("meshpact/graph", query);
  return { graph: await response.json(), hasNoLeader: response.headers.get("X-Consul-KnownLeader") === "false" };
}

/**
 * Fetches the instances and the sidecars of a service, with their checks.
 * @param {Service} service
 * @returns {Promise<Instances>}
 */
export async function fetchInstances({ Name, Namespace, Partition, Peer }) {
  // With `stale`, a server that is cut off from the others still answers, as it does for the graph.
  const query = { partition: Partition, ns: Namespace, peer: Peer ?? "", stale: "" };
  /** @type {(route: string) => Promise<Instance[]>} */
  const list = async (route) => (await get(`health/${route}/${encodeURIComponent(Name)}`, query)).json();
  const [instances, inMesh] = await Promise.all([list("service"), Peer ? [] : list("connect")]);
  return { instances, sidecars: inMesh.filter((instance) => instance.Service.Kind === "connect-proxy") };
}

/**
 * Fetches the steps of `meshpact why` for the calls from one service to another.
 * @param {string} partition
 * @param {Service[]} ends The source and the destination.
 * @returns {Promise<Diagnosis>}
 */
export async function fetchDiagnosis(partition, ends) {
  if (ends.some((end) => ["(unknown)", "(other)"].includes(end.Name))) throw new Error("The reports do not name both services");
  const [source, destination] = ends.map(({ Partition, Namespace, Name, Peer }) => `${Partition}/${Namespace}/${Name}${Peer ? `@${Peer}` : ""}`);
  return (await get("meshpact/why", { partition, source, destination })).json();
}

/**
 * Returns the source and the destination service of `edge`.
 * @param {Graph} graph
 * @param {Edge} edge
 * @returns {Service[]}
 */
export const edgeEndpoints = (graph, edge) => [edge.Source, edge.Destination].flatMap((id) => graph.Nodes.find((node) => node.ID === id) ?? []);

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
