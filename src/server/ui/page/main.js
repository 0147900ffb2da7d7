// The entry point. Holds the page's state, handles its controls, and polls the server.

/** @import {Graph} from "./api.js" */
import { AccessDenied, fetchGraph, token } from "./api.js";
import { clusterList, clusterName } from "./clusters.js";
import { byId, patch } from "./dom.js";
import { pluralize } from "./format.js";
import { Drawing } from "./graph.js";
import { details } from "./panel.js";
import { Viewport } from "./viewport.js";

const REFRESH_MS = 2000;
const THEME_KEY = "meshpact-theme";
/** The smallest zoom at which the names of services are easy to read. */
const READABLE_SCALE = 0.9;

const canvas = byId("canvas", SVGSVGElement);
const search = byId("search", HTMLInputElement);
const timeWindow = byId("window", HTMLSelectElement);
const boxToggles = ["clusters", "namespaces"].map((id) => byId(id, HTMLInputElement));
const panel = byId("panel", HTMLElement);
const dialog = byId("token-dialog", HTMLDialogElement);
const viewport = new Viewport(canvas, byId("scene", SVGGElement), () => drawing?.bounds());
const settings = new URLSearchParams(location.search);

/**
 * The graph in the latest successful response.
 * @type {Graph | undefined}
 */
let graph;
/** @type {Drawing | undefined} */
let drawing;
/**
 * The ID of the selected cluster, namespace, service or edge.
 * @type {?string}
 */
let selected = null;
/**
 * The ID of the service under the pointer.
 * @type {?string}
 */
let hovered = null;
/**
 * Whether the next request asks for a new layout. Nodes move only when the user asks for that, or
 * when the first traffic appears.
 */
let needsLayout = true;
let latestRequestNumber = 0;
let refreshTimer = 0;

/** Fetches and renders the graph, and schedules the next refresh. */
async function refresh() {
  clearTimeout(refreshTimer);
  const requestNumber = ++latestRequestNumber;
  const query = new URLSearchParams({ window: timeWindow.value, partition: settings.get("partition") ?? "" });
  if (needsLayout) query.set("layout", boxKinds());
  const result = await fetchGraph(query).catch((/** @type {Error} */ error) => error);
  // Ignore this response if a newer request has been sent since.
  if (requestNumber !== latestRequestNumber) return;
  if (result instanceof AccessDenied) return askForToken(token.get() && result.message);
  refreshTimer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
  if (result instanceof Error) {
    return showNotice(`No answer from the server${graph ? ", so these figures are old" : ""}: ${result.message}`);
  }
  const wasEmpty = graph?.Edges.length === 0;
  graph = result.graph;
  const omitted = `${pluralize(graph.OmittedNodes, "quiet service")} and ${pluralize(graph.OmittedEdges, "edge")} do not fit`;
  showNotice(result.hasNoLeader ? "This server is cut off from the others" : graph.OmittedNodes + graph.OmittedEdges > 0 ? omitted : "");
  if (graph.Layout) {
    drawing = new Drawing(graph.Layout);
    needsLayout = false;
  } else if (wasEmpty && graph.Edges.length > 0) {
    return rearrange();
  }
  render();
  if (graph.Layout) viewport.fit();
}

/** Fetches the graph with a new layout, which may move the nodes. */
function rearrange() {
  needsLayout = true;
  refresh();
}

/** Updates the page from the current graph, selection and search text. */
function render() {
  if (!graph || !drawing) return;
  const home = graph.Clusters[0];
  const placed = drawing.layout.Nodes;
  const found = searchMatches();
  const partition = graph.Partition === "default" ? "" : ` · ${graph.Partition}`;
  document.title = `★ ${home.Name}${partition} – meshpact`;
  patch(byId("home", HTMLElement), [...clusterName(home), partition]);
  patch(byId("cluster-list", HTMLElement), clusterList(graph, selected));
  patch(byId("details", HTMLElement), selected === null ? [] : details(graph, selected));
  patch(byId("matches", HTMLElement), [found && `${found.length} found`]);
  panel.hidden = selected === null;
  drawing.draw(graph, { selected, hovered, matches: found });

  const newNodeCount = graph.Nodes.filter((node) => !placed[node.ID]).length;
  const button = byId("rearrange", HTMLElement);
  button.hidden = newNodeCount === 0 && graph.Nodes.length === Object.keys(placed).length;
  button.textContent = newNodeCount > 0 ? `Rearrange for ${pluralize(newNodeCount, "new service")}` : "Rearrange";
  byId("empty", HTMLElement).hidden = graph.Edges.length > 0;
  byId("empty", HTMLElement).classList.toggle("beside", graph.Nodes.length > 0);
}

/** Returns the services that match the search field, or null if the field is empty. */
function searchMatches() {
  const words = search.value.toLowerCase().split(/[\s/@]+/).filter(Boolean);
  if (!graph || words.length === 0) return null;
  return graph.Nodes.filter((node) => words.every((word) => `${node.Name} ${node.Place}`.toLowerCase().includes(word)));
}

/**
 * Selects the item `id` and shows it in the side panel. Null clears the selection.
 * @param {?string} id
 */
function select(id) {
  selected = id;
  hovered = null;
  render();
}

/**
 * Shows `text` as a notice over the graph. An empty string hides the notice.
 * @param {string} text
 */
function showNotice(text) {
  const notice = byId("notice", HTMLElement);
  patch(notice, [text]);
  notice.hidden = text === "";
}

/**
 * Clears the page and opens the token dialog. What the previous token could see must not remain
 * visible.
 * @param {string} problem The reason why the previous token was refused, or an empty string.
 */
function askForToken(problem) {
  graph = undefined;
  drawing = undefined;
  selected = null;
  needsLayout = true;
  panel.hidden = true;
  for (const id of ["boxes", "edges", "nodes", "labels", "cluster-list", "details"]) patch(byId(id, Element), []);
  showNotice("This cluster has ACLs. Click Token to enter an ACL token.");
  byId("token-problem", HTMLElement).textContent = problem;
  if (!dialog.open) dialog.showModal();
}

/** Returns the ticked kinds of box as a comma-separated list, such as "clusters,namespaces". */
const boxKinds = () => boxToggles.filter((toggle) => toggle.checked).map((toggle) => toggle.id).join();

/** Stores the settings in the URL, so that they survive a reload. */
function saveSettings() {
  settings.set("window", timeWindow.value);
  settings.set("boxes", boxKinds());
  history.replaceState(null, "", `?${settings}`);
}

/**
 * Returns the ID of the node, box or edge that an event happened on, or null.
 * @param {Event} event
 */
const selectableIdAt = ({ target }) => (target instanceof Element && target.closest("[data-select]")?.getAttribute("data-select")) || null;

/**
 * @param {string} id
 * @param {() => void} action
 */
const onClick = (id, action) => byId(id, HTMLElement).addEventListener("click", action);

/** Closes the side panel. If the panel had the focus, returns the focus to the graph. */
function closePanel() {
  const selectedElement = [...canvas.querySelectorAll("[tabindex]")].find((element) => element.getAttribute("data-select") === selected);
  if (panel.contains(document.activeElement)) (selectedElement instanceof SVGElement ? selectedElement : canvas).focus();
  select(null);
}

function addGraphListeners() {
  document.addEventListener("click", (event) => {
    const id = selectableIdAt(event);
    const isOnCanvas = event.composedPath().includes(canvas);
    if (canvas.classList.contains("dragging") || !(id || isOnCanvas)) return;
    select(id);
    if (!isOnCanvas) panel.focus();
  });
  canvas.addEventListener("keydown", (event) => {
    if (!["Enter", " "].includes(event.key) || !selectableIdAt(event)) return;
    event.preventDefault();
    select(selectableIdAt(event));
    panel.focus();
  });
  canvas.parentElement?.addEventListener("focusin", (event) => {
    const bounds = drawing?.boundsOf(selectableIdAt(event) ?? "");
    if (bounds && document.activeElement?.matches(":focus-visible")) viewport.reveal(bounds);
  });
  for (const kind of ["pointerover", "pointerleave"]) {
    canvas.addEventListener(kind, (event) => {
      const id = graph?.Nodes.find((node) => node.ID === selectableIdAt(event))?.ID ?? null;
      if (id === hovered || canvas.classList.contains("dragging")) return;
      hovered = id;
      render();
    });
  }
}

function addControlListeners() {
  for (const toggle of boxToggles) toggle.addEventListener("change", () => (saveSettings(), rearrange()));
  timeWindow.addEventListener("change", () => (saveSettings(), refresh()));
  search.addEventListener("input", render);
  search.addEventListener("keydown", (event) => {
    const found = (event.key === "Enter" && searchMatches()) || [];
    const next = found.at((found.findIndex((node) => node.ID === selected) + 1) % found.length);
    const bounds = next && drawing?.boundsOf(next.ID);
    if (!bounds) return;
    select(next.ID);
    viewport.reveal(bounds, READABLE_SCALE);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !dialog.open) closePanel();
    if (event.key !== "/" || (event.target instanceof HTMLInputElement && event.target.type !== "checkbox")) return;
    event.preventDefault();
    search.focus();
  });
  document.addEventListener("visibilitychange", () => document.hidden || dialog.open || refresh());
  byId("token-form", HTMLElement).addEventListener("submit", (event) => {
    const field = byId("token", HTMLInputElement);
    event.preventDefault();
    token.set(field.value.trim());
    field.value = "";
    dialog.close();
    rearrange();
  });
  onClick("sign-in", () => dialog.showModal());
  onClick("close", closePanel);
  onClick("rearrange", rearrange);
  onClick("fit", () => viewport.fit());
  onClick("zoom-in", () => viewport.zoom(1));
  onClick("zoom-out", () => viewport.zoom(-1));
  onClick("theme", () => {
    const { dataset } = document.documentElement;
    const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    localStorage.setItem(THEME_KEY, (dataset.theme = isDark ? "light" : "dark"));
  });
}

document.documentElement.dataset.theme = localStorage.getItem(THEME_KEY) ?? "";
timeWindow.value = [...timeWindow.options].find((option) => option.value === settings.get("window"))?.value ?? "1m";
for (const toggle of boxToggles) toggle.checked = settings.get("boxes")?.split(",").includes(toggle.id) ?? toggle.defaultChecked;
addGraphListeners();
addControlListeners();
refresh();
