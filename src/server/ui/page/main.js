// The entry point. Holds the page's state, handles its controls, and polls the server.

/** @import {Graph} from "./api.js" */
/** @import {Findings} from "./panel.js" */
import { formatView, parseView, saveSettings, setting } from "./address.js";
import { AccessDenied, BadRequest, fetchGraph, token } from "./api.js";
import { clusterList, clusterName } from "./clusters.js";
import { byId, patch } from "./dom.js";
import { STATE_SYMBOLS, pluralize } from "./format.js";
import { Drawing } from "./graph.js";
import { dismissEmptyHint, explainEmptyGraph, graphNotice, showNotice } from "./notices.js";
import { details, fetchFindings } from "./panel.js";
import { READABLE_SCALE, Viewport } from "./viewport.js";

const REFRESH_MS = 2000;
/** How long a request may take before the page says that the server does not answer. */
const OVERDUE_MS = 3000;
const THEME_KEY = "meshpact-theme";

const canvas = byId("canvas", SVGSVGElement);
const search = byId("search", HTMLInputElement);
const timeWindow = byId("window", HTMLSelectElement);
const boxToggles = ["clusters", "namespaces"].map((id) => byId(id, HTMLInputElement));
const panel = byId("panel", HTMLElement);
const dialog = byId("token-dialog", HTMLDialogElement);
const tokenField = byId("token", HTMLInputElement);
const viewport = new Viewport(canvas, byId("scene", SVGGElement), {
  bounds: () => drawing?.bounds(),
  selection: () => locate(selected),
  start: () => locate((graph?.Edges.find((edge) => STATE_SYMBOLS[edge.State]) ?? graph?.Edges[0] ?? graph?.Nodes[0])?.ID),
  onChange: (view) => saveSettings({ view: formatView(view) }),
});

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
let selected = setting("select");
/**
 * The latest findings about the selected item, and whether newer ones are being fetched. Each
 * selection gets a new object, so that a late response cannot end up under another item.
 * @type {{findings: Findings, isLoading: boolean}}
 */
let inspection = { findings: {}, isLoading: false };
/** The view in the page's address, until the first layout has been shown with it. */
let linkedView = parseView(setting("view"));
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
/** When the latest successful response arrived. */
let answeredAt = new Date();

/** Fetches and renders the graph, and schedules the next refresh. */
async function refresh() {
  clearTimeout(refreshTimer);
  const requestNumber = ++latestRequestNumber;
  const query = { window: timeWindow.value, partition: setting("partition") ?? "", ...(needsLayout && { layout: boxKinds() }) };
  const overdueTimer = setTimeout(() => requestNumber === latestRequestNumber && showNoAnswer("still waiting"), OVERDUE_MS);
  const result = await fetchGraph(query).catch((/** @type {Error} */ error) => error);
  clearTimeout(overdueTimer);
  // Ignore this response if a newer request has been sent since.
  if (requestNumber !== latestRequestNumber) return;
  if (result instanceof AccessDenied) return askForToken(token.get() && result.message);
  refreshTimer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
  if (result instanceof BadRequest) return showNotice(`The server refuses this address: ${result.message}`, { isStale: true });
  if (result instanceof Error) return showNoAnswer(result.message);
  answeredAt = new Date();
  const wasEmpty = graph?.Edges.length === 0;
  graph = result.graph;
  showNotice(graphNotice(graph, result.hasNoLeader));
  if (graph.Layout) {
    drawing = new Drawing(graph.Layout);
    needsLayout = false;
  } else if (wasEmpty && graph.Edges.length > 0) {
    return rearrange();
  }
  render();
  inspect();
  if (!graph.Layout) return;
  if (linkedView) viewport.restore(linkedView);
  else viewport.reset();
  linkedView = null;
}

/** Fetches and shows the findings about the selected item, unless a request for them is under way. */
async function inspect() {
  const current = inspection;
  if (!graph || selected === null || current.isLoading) return;
  current.isLoading = true;
  current.findings = await fetchFindings(graph, selected);
  current.isLoading = false;
  if (current === inspection) renderPanel();
}

/** @param {string} reason */
function showNoAnswer(reason) {
  const age = graph ? `, so these figures are from ${answeredAt.toLocaleTimeString()}` : "";
  showNotice(`No answer from the server${age} (${reason})`, { isStale: true });
}

/**
 * Returns where the item `id` is drawn, or undefined.
 * @param {?string | undefined} id
 */
const locate = (id) => (graph && id ? drawing?.locate(graph, id) : undefined);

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
  patch(byId("matches", HTMLElement), [found && `${found.length} found`]);
  renderPanel();
  drawing.draw(graph, { selected, hovered, matches: found });

  const newNodeCount = graph.Nodes.filter((node) => !placed[node.ID]).length;
  const button = byId("rearrange", HTMLElement);
  button.hidden = newNodeCount === 0 && graph.Nodes.length === Object.keys(placed).length;
  button.textContent = newNodeCount > 0 ? `Rearrange for ${pluralize(newNodeCount, "new service")}` : "Rearrange";
  explainEmptyGraph(graph);
}

function renderPanel() {
  patch(byId("details", HTMLElement), graph && selected !== null ? details(graph, selected, inspection.findings) : []);
  panel.hidden = !graph || selected === null;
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
  if (id !== selected) {
    inspection = { findings: {}, isLoading: false };
    panel.scrollTop = 0;
  }
  selected = id;
  hovered = null;
  saveSettings({ select: id });
  render();
  inspect();
  if (id === null) return;
  viewport.showSelection();
  // In a narrow window the page scrolls, and the item may have been chosen in the list at its end.
  scrollTo(0, 0);
}

/**
 * Removes everything that the current token has been shown. The selection stays, so that a shared
 * link still leads to its item once a token has been entered.
 */
function clearData() {
  graph = undefined;
  drawing = undefined;
  inspection = { findings: {}, isLoading: false };
  needsLayout = true;
  renderPanel();
  explainEmptyGraph(undefined);
  for (const id of ["boxes", "edges", "nodes", "labels", "cluster-list", "matches"]) patch(byId(id, Element), []);
}

/**
 * Clears the page and opens the token dialog.
 * @param {string} problem The reason why the previous token was refused, or an empty string.
 */
function askForToken(problem) {
  clearData();
  showNotice("This cluster has ACLs. Click Token to enter an ACL token.");
  openTokenDialog(problem);
}

/** @param {string} problem */
function openTokenDialog(problem) {
  byId("token-problem", HTMLElement).textContent = problem;
  byId("sign-out", HTMLElement).hidden = token.get() === "";
  if (!dialog.open) dialog.showModal();
}

/** Closes the token dialog, and loads the page's data again with the token that is now stored. */
function applyToken() {
  dialog.close();
  clearData();
  refresh();
}

/** Returns the ticked kinds of box as a comma-separated list, such as "clusters,namespaces". */
const boxKinds = () => boxToggles.filter((toggle) => toggle.checked).map((toggle) => toggle.id).join();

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
    if (!isOnCanvas) panel.focus({ preventScroll: true });
  });
  canvas.addEventListener("keydown", (event) => {
    if (!["Enter", " "].includes(event.key) || !selectableIdAt(event)) return;
    event.preventDefault();
    select(selectableIdAt(event));
    panel.focus({ preventScroll: true });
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
  for (const toggle of boxToggles) toggle.addEventListener("change", () => (saveSettings({ boxes: boxKinds() }), rearrange()));
  timeWindow.addEventListener("change", () => (saveSettings({ window: timeWindow.value }), refresh()));
  search.addEventListener("input", () => (saveSettings({ search: search.value || null }), render()));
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
  document.addEventListener("visibilitychange", () => document.hidden || (!graph && dialog.open) || refresh());
  byId("token-form", HTMLElement).addEventListener("submit", (event) => {
    event.preventDefault();
    token.set(tokenField.value.trim());
    tokenField.value = "";
    applyToken();
  });
  dialog.addEventListener("close", () => dialog.open || (tokenField.value = ""));
  onClick("sign-in", () => openTokenDialog(""));
  onClick("cancel", () => dialog.close());
  onClick("sign-out", () => {
    token.clear();
    select(null);
    applyToken();
  });
  onClick("dismiss", dismissEmptyHint);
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
timeWindow.value = [...timeWindow.options].find((option) => option.value === setting("window"))?.value ?? "1m";
for (const toggle of boxToggles) toggle.checked = setting("boxes")?.split(",").includes(toggle.id) ?? toggle.defaultChecked;
search.value = setting("search") ?? "";
addGraphListeners();
addControlListeners();
refresh();
