// Describes the health of a service, and renders its instances and sidecars with their checks.

/** @import {Check, Instance, Instances, Service} from "./api.js" */
/** @import {Child} from "./dom.js" */
import { html } from "./dom.js";
import { count } from "./format.js";

const MAX_LISTED_INSTANCES = 20;
/** The statuses of a check, worst first. */
const STATUSES = ["critical", "warning", "passing"];
const CLASS_BY_STATUS = { passing: "healthy", warning: "failing", critical: "denied" };
const SYMBOL_BY_STATUS = { passing: "●", warning: "▲", critical: "✕" };

/**
 * Returns the CSS class, the symbol and the description for a service's health. A service is only as
 * healthy as its sidecars, because callers reach it through them.
 * @param {Service} service
 */
export function serviceHealth({ Peer, Instances, Healthy, Sidecars, HealthySidecars, MissingPermission }) {
  if (Instances + Sidecars === 0) {
    return MissingPermission ? ["idle", "?", "instances hidden from this token"] : ["idle", "○", "no instance listed here"];
  }
  const counts = [Instances > 0 && `${Healthy} of ${Instances} instances healthy`, Sidecars > 0 && `${HealthySidecars} of ${Sidecars} sidecars healthy`];
  const description = counts.filter(Boolean).join(", ");
  if ((Instances > 0 && Healthy === 0) || (Sidecars > 0 && HealthySidecars === 0)) return ["denied", "✕", description];
  if (Healthy < Instances || HealthySidecars < Sidecars) return ["failing", "▲", description];
  if (MissingPermission && Sidecars === 0 && !Peer) return ["idle", "?", `${description}, sidecars hidden from this token`];
  return ["healthy", "●", description];
}

/**
 * Returns the panel's lists of a service's instances and sidecars.
 * @param {Service} service
 * @param {Instances | Error | undefined} loaded Undefined while the request is under way.
 * @returns {Child[]}
 */
export function instanceSections(service, loaded) {
  const heading = html("h3", {}, "Instances");
  if (!loaded) return [heading, html("p", { class: "muted" }, "Loading…")];
  if (loaded instanceof Error) return [heading, html("p", { class: "problem" }, `Cannot read the instances: ${loaded.message}`)];
  const { instances, sidecars } = loaded;
  const { Name, Peer, MissingPermission } = service;
  const note = (/** @type {string} */ text) => html("p", { class: "muted" }, text);
  const isOutsideMesh = !Peer && sidecars.length === 0 && instances.some((instance) => !instance.Service.Connect?.Native);
  return [
    heading,
    instanceList("instances", instances),
    MissingPermission && note(`Instances or sidecars may be hidden. ${MissingPermission}.`),
    !MissingPermission && instances.length === 0 && note(Peer ? `${Peer} lists no instance of ${Name}.` : `No instance of ${Name} is registered.`),
    Peer && instances.length > 0 && note(`Only ${Peer} has the output of these checks.`),
    (sidecars.length > 0 || (isOutsideMesh && !MissingPermission)) && html("h3", {}, "Sidecars"),
    isOutsideMesh && !MissingPermission && note("The catalog has no sidecar, so other services cannot call this one through the mesh."),
    instanceList("sidecars", sidecars),
  ];
}

/**
 * Lists `instances`, starting with the least healthy.
 * @param {string} id
 * @param {Instance[]} instances
 */
function instanceList(id, instances) {
  const sorted = instances.toSorted((a, b) => STATUSES.indexOf(worstStatus(a)) - STATUSES.indexOf(worstStatus(b)));
  const more = sorted.length > MAX_LISTED_INSTANCES && html("li", { class: "muted" }, `and ${count(sorted.length - MAX_LISTED_INSTANCES)} more`);
  return sorted.length > 0 && html("ul", { id, "data-key": id }, ...sorted.slice(0, MAX_LISTED_INSTANCES).map(instanceCard), more);
}

/**
 * Returns a card that expands to show the instance's checks. An unhealthy instance starts expanded.
 * @param {Instance} instance
 */
function instanceCard(instance) {
  const { Node, Service, Checks } = instance;
  const status = worstStatus(instance);
  const host = Service.Address || Node.Address;
  const address = Service.Port ? `${host.includes(":") ? `[${host}]` : host}:${Service.Port}` : `${host}, no port`;
  const title = html("span", { class: "row" }, html("strong", {}, Service.ID), html("span", { class: `badge ${CLASS_BY_STATUS[status]}` }, status));
  const summary = html("summary", {}, title, html("span", { class: "muted" }, `${address} on ${Node.Node}`));
  const checks = Checks.length > 0 ? worstFirst(Checks).map(checkItem) : [html("p", { class: "muted" }, "No health check.")];
  return html("li", { "data-key": `${Node.Node}/${Service.ID}/${status}` }, html("details", { class: "card", open: status !== "passing" && "open" }, summary, ...checks));
}

/** @param {Check} check */
function checkItem({ CheckID, Name, Status, Output, Notes }) {
  const mark = html("span", { class: "mark", title: Status }, SYMBOL_BY_STATUS[Status]);
  const output = Output || Notes;
  return html("div", { class: `check ${CLASS_BY_STATUS[Status]}` }, html("p", {}, mark, Name || CheckID), output && html("pre", {}, output));
}

/** @param {Check[]} checks */
const worstFirst = (checks) => checks.toSorted((a, b) => STATUSES.indexOf(a.Status) - STATUSES.indexOf(b.Status));

/** @param {Instance} instance */
const worstStatus = ({ Checks }) => worstFirst(Checks).at(0)?.Status ?? "passing";
