// Renders what the panel says about an edge's problems: their share of the calls, their cause, the
// remedy, and the rules that decide the calls.

/** @import {Diagnosis, Edge, Permission, Remedy, Service, Step} from "./api.js" */
/** @import {Child} from "./dom.js" */
import { html } from "./dom.js";
import { count, percentage, pluralize, sentence } from "./format.js";

const CLASS_BY_FINDING = { ok: "healthy", broken: "denied", unknown: "idle" };
const SYMBOL_BY_FINDING = { ok: "✓", broken: "✕", unknown: "?" };

/**
 * Says what share of the edge's calls have failed or were denied.
 * @param {Edge} edge
 */
export function problemShare({ Traffic: { Calls, Errors, Denials } }) {
  /** @type {(problems: number, outcome: string) => string | false} */
  const share = (problems, outcome) => problems > 0 && `${percentage(problems / Math.max(Calls, problems))} ${outcome} (${count(problems)} of ${pluralize(Math.max(Calls, problems), "call")})`;
  return [share(Errors, "failed"), share(Denials, "denied")].filter(Boolean).join(", ");
}

/**
 * Returns the section that names the cause of an edge's problems and the commands that fix it. The
 * section is empty if the edge has no problem.
 * @param {Edge} edge
 * @param {Service[]} ends
 * @param {Diagnosis | Error | undefined} diagnosis Undefined while the request is under way.
 * @returns {Child[]}
 */
export function causeSection(edge, ends, diagnosis) {
  const hasProblem = edge.State === "failing" || edge.State === "denied";
  /** @type {(className: string, text: string, remedies?: Remedy[]) => Child[]} */
  const section = (className, text, remedies = []) => [
    html("h3", {}, hasProblem ? "Cause" : "Problem"),
    html("div", { id: "cause", class: `card ${className}` }, html("p", {}, text), ...remedies.map(remedyItem)),
  ];
  if (!diagnosis) return hasProblem ? section("idle", "Loading…") : [];
  if (diagnosis instanceof Error) return hasProblem ? section("idle", sentence(`not known. ${diagnosis.message}`)) : [];
  const broken = diagnosis.Steps.find((step) => step.Finding === "broken");
  if (broken) return section("denied", endSentence(`The ${broken.Name} step is broken: ${broken.Text}`), broken.Remedies);
  if (!hasProblem) return [];
  const [source, destination] = ends;
  if (edge.State === "failing") {
    // An unknown result about these two steps means that only some of the instances are at fault.
    const partial = diagnosis.Steps.find((step) => step.Finding === "unknown" && (step.Name === "instances" || (step.Name === "caller" && source.Sidecars > 0)) && step.Remedies.length > 0);
    if (partial) return section("failing", endSentence(`The ${partial.Name} step is partly broken: ${partial.Text}`), partial.Remedies);
    const text = `This cluster finds no broken step now. Either ${destination.Name} itself answers with errors, or the network drops the calls, or the fault is over.`;
    const askPeer = diagnosis.Steps.filter((step) => step.Finding === "unknown").flatMap((step) => step.Remedies).filter((remedy) => remedy.Peer);
    const partitionFlag = source.Partition === "default" ? "" : `--partition ${source.Partition} `;
    const call = { Peer: null, Command: `meshpact ${partitionFlag}why ${shellWord(diagnosis.Source)} ${shellWord(diagnosis.Destination)} --call` };
    return section("failing", text, [...(source.Peer ? [] : [call]), ...askPeer.slice(0, 1)]);
  }
  if (diagnosis.RequestRules) return section("denied", "The intention decides each request, and its rules below deny some of them.");
  if (!destination.Peer) return section("idle", `The intentions allow these calls now. Either they have changed, or ${destination.Name} closes TCP connections without an answer, which a caller counts as denials.`);
  const intention = diagnosis.Steps.find((step) => step.Name === "intention");
  return section("denied", `${destination.Peer} denies these calls, and only that cluster knows by which intention.`, intention?.Remedies);
}

/**
 * Returns the section that names the deciding intention, with its rules for requests if it has any.
 * @param {Edge} edge
 * @param {Service} destination
 * @param {Diagnosis | Error | undefined} diagnosis
 * @returns {Child[]}
 */
export function intentionSection({ Intention, Traffic }, destination, diagnosis) {
  const { Peer, Instances, Sidecars, MissingPermission } = destination;
  const isMissing = !Peer && !MissingPermission && Instances + Sidecars === 0 && Traffic.Errors > 0 && Traffic.Denials === 0;
  const text = isMissing ? `No intention is checked, because ${destination.Name} has no instance to receive the calls.` : sentence(Intention.Text);
  const rules = diagnosis instanceof Error ? null : diagnosis?.RequestRules;
  /** @type {(action: string, requests: string) => Element} */
  const rule = (action, requests) => html("li", {}, html("span", { class: `badge ${action === "allow" ? "healthy" : "denied"}` }, action), " ", requests);
  return [
    html("h3", {}, "Intention"),
    html("p", { id: "intention", class: Intention.Allowed === false && !isMissing && "problem" }, text),
    rules && html("ol", { id: "rules" }, ...rules.Permissions.map((permission) => rule(permission.Action, describeRequests(permission))), rule(rules.Otherwise, "any other request")),
  ];
}

/**
 * Returns the list of the steps that `meshpact why` has checked.
 * @param {Diagnosis | Error | undefined} diagnosis
 * @returns {Child[]}
 */
export function stepsSection(diagnosis) {
  if (!diagnosis || diagnosis instanceof Error) return [];
  /** @param {Step} step */
  const item = ({ Name, Finding, Text }) => {
    const mark = html("span", { class: "mark", title: Finding }, SYMBOL_BY_FINDING[Finding]);
    return html("li", { class: `check ${CLASS_BY_FINDING[Finding]}` }, html("p", {}, mark, html("strong", {}, Name), " ", html("span", { class: "muted" }, Text)));
  };
  return [html("h3", {}, "Steps of the call"), html("ul", { id: "steps" }, ...diagnosis.Steps.map(item))];
}

/** @param {Remedy} remedy */
const remedyItem = ({ Peer, Command }) => html("div", { class: "remedy" }, Peer && html("span", { class: "muted" }, `In ${Peer}:`), html("pre", {}, Command));

/**
 * Adds a full stop to `text`, unless it ends with a question.
 * @param {string} text
 */
const endSentence = (text) => (text.endsWith("?") ? text : `${text}.`);

/**
 * Quotes `text`, if necessary, so that a POSIX shell reads it as one word.
 * @param {string} text
 */
const shellWord = (text) => (/^[\w.:/@-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

/**
 * Describes the requests that `permission` matches, such as "GET /v1*, header x-role exact admin".
 * @param {Permission} permission
 */
function describeRequests({ HTTP: { Methods, PathExact, PathPrefix, PathRegex, Header = [] } }) {
  const path = PathExact ?? (PathPrefix && `${PathPrefix}*`) ?? (PathRegex && `a path that matches ${PathRegex}`) ?? "any path";
  const headers = Header.map(({ Name, ...criteria }) => {
    const words = Object.entries(criteria).map(([name, value]) => (value === true ? name.toLowerCase() : `${name.toLowerCase()} ${value}`));
    return `header ${Name} ${words.join(" ")}`;
  });
  return [Methods ? `${Methods.join(" or ")} ${path}` : path, ...headers].join(", ");
}
