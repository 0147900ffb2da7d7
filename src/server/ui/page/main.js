// The page's state, its controls, and following the server.

/** @import {Graph} from "./api.js" */
import { Refused, fetchGraph, token } from "./api.js";
import { clusterList, nameOf } from "./clusters.js";
import { byId, patch } from "./dom.js";
import { counted } from "./format.js";
import { Drawing } from "./graph.js";
import { details } from "./panel.js";
import { Viewport } from "./viewport.js";

const REFRESH_MS = 2000;
const THEME_KEY = "meshpact-theme";
/** At which a name can be read. */
const READING_SCALE = 0.9;

const canvas = byId("canvas", SVGSVGElement);
const search = byId("search", HTMLInputElement);
const timeWindow = byId("window", HTMLSelectElement);
const switches = ["clusters", "namespaces"].map((id) => byId(id, HTMLInputElement));
const panel = byId("panel", HTMLElement);
const dialog = byId("token-dialog", HTMLDialogElement);
const viewport = new Viewport(canvas, byId("scene", SVGGElement), () => drawing?.bounds());
const settings = new URLSearchParams(location.search);

/** @type {Graph | undefined} */
let graph;
/** @type {Drawing | undefined} */
let drawing;
/** @type {?string} */
let selected = null;
/** @type {?string} */
let pointed = null;
/** Only a request by the user, or the first traffic, moves the layout. */
let wantsLayout = true;
let lastRequest = 0;
let timer = 0;

async function refresh() {
  clearTimeout(timer);
  const request = ++lastRequest;
  const query = new URLSearchParams({ window: timeWindow.value, partition: settings.get("partition") ?? "" });
  if (wantsLayout) query.set("layout", boxKinds());
  const answer = await fetchGraph(query).catch((/** @type {Error} */ error) => error);
  if (request !== lastRequest) return;
  if (answer instanceof Refused) return askForToken(token.get() && answer.message);
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
  if (answer instanceof Error) {
    return notify(`No answer from the server${graph ? ", so these figures are old" : ""}: ${answer.message}`);
  }
  const wasEmpty = graph?.Edges.length === 0;
  graph = answer.graph;
  const omitted = `${counted(graph.OmittedNodes, "quiet service")} and ${counted(graph.OmittedEdges, "edge")} do not fit`;
  notify(answer.isCutOff ? "This server is cut off from the others" : graph.OmittedNodes + graph.OmittedEdges > 0 ? omitted : "");
  if (graph.Layout) [drawing, wantsLayout] = [new Drawing(graph.Layout), false];
  else if (wasEmpty && graph.Edges.length > 0) return rearrange();
  render();
  if (graph.Layout) viewport.fit();
}

function rearrange() {
  wantsLayout = true;
  refresh();
}

function render() {
  if (!graph || !drawing) return;
  const [home, { Nodes: placed }, found] = [graph.Clusters[0], drawing.layout, matches()];
  const partition = graph.Partition === "default" ? "" : ` · ${graph.Partition}`;
  document.title = `★ ${home.Name}${partition} – meshpact`;
  patch(byId("home", HTMLElement), [...nameOf(home), partition]);
  patch(byId("cluster-list", HTMLElement), clusterList(graph, selected));
  patch(byId("details", HTMLElement), selected === null ? [] : details(graph, selected));
  patch(byId("matches", HTMLElement), [found && `${found.length} found`]);
  panel.hidden = selected === null;
  drawing.draw(graph, { selected, pointed, matches: found });

  const newcomers = graph.Nodes.filter((node) => !placed[node.ID]).length;
  const button = byId("rearrange", HTMLElement);
  button.hidden = newcomers === 0 && graph.Nodes.length === Object.keys(placed).length;
  button.textContent = newcomers > 0 ? `Rearrange for ${counted(newcomers, "new service")}` : "Rearrange";
  byId("empty", HTMLElement).hidden = graph.Edges.length > 0;
  byId("empty", HTMLElement).classList.toggle("beside", graph.Nodes.length > 0);
}

function matches() {
  const words = search.value.toLowerCase().split(/[\s/@]+/).filter(Boolean);
  if (!graph || words.length === 0) return null;
  return graph.Nodes.filter((node) => words.every((word) => `${node.Name} ${node.Place}`.toLowerCase().includes(word)));
}

/** @param {?string} id */
function select(id) {
  [selected, pointed] = [id, null];
  render();
}

/** @param {string} text */
function notify(text) {
  const notice = byId("notice", HTMLElement);
  patch(notice, [text]);
  notice.hidden = text === "";
}

/** What the last token could see must not stay on the page. @param {string} problem */
function askForToken(problem) {
  [graph, drawing, selected, wantsLayout, panel.hidden] = [undefined, undefined, null, true, true];
  for (const id of ["boxes", "edges", "nodes", "labels", "cluster-list", "details"]) patch(byId(id, Element), []);
  notify("This cluster has ACLs. Choose Token to give one.");
  byId("token-problem", HTMLElement).textContent = problem;
  if (!dialog.open) dialog.showModal();
}

const boxKinds = () => switches.filter((box) => box.checked).map((box) => box.id).join();

function saveSettings() {
  settings.set("window", timeWindow.value);
  settings.set("boxes", boxKinds());
  history.replaceState(null, "", `?${settings}`);
}

/** @param {Event} event */
const targetOf = ({ target }) => (target instanceof Element && target.closest("[data-select]")?.getAttribute("data-select")) || null;

/**
 * @param {string} id
 * @param {() => void} action
 */
const onClick = (id, action) => byId(id, HTMLElement).addEventListener("click", action);

function closePanel() {
  const was = [...canvas.querySelectorAll("[tabindex]")].find((it) => it.getAttribute("data-select") === selected);
  if (panel.contains(document.activeElement)) (was instanceof SVGElement ? was : canvas).focus();
  select(null);
}

function listenToTheGraph() {
  document.addEventListener("click", (event) => {
    const [id, isOnCanvas] = [targetOf(event), event.composedPath().includes(canvas)];
    if (canvas.classList.contains("dragging") || !(id || isOnCanvas)) return;
    select(id);
    if (!isOnCanvas) panel.focus();
  });
  canvas.addEventListener("keydown", (event) => {
    if (!["Enter", " "].includes(event.key) || !targetOf(event)) return;
    event.preventDefault();
    select(targetOf(event));
    panel.focus();
  });
  canvas.parentElement?.addEventListener("focusin", (event) => {
    const place = drawing?.placeOf(targetOf(event) ?? "");
    if (place && document.activeElement?.matches(":focus-visible")) viewport.reveal(place);
  });
  for (const kind of ["pointerover", "pointerleave"]) {
    canvas.addEventListener(kind, (event) => {
      const id = graph?.Nodes.find((node) => node.ID === targetOf(event))?.ID ?? null;
      if (id === pointed || canvas.classList.contains("dragging")) return;
      pointed = id;
      render();
    });
  }
}

function listenToTheControls() {
  for (const box of switches) box.addEventListener("change", () => (saveSettings(), rearrange()));
  timeWindow.addEventListener("change", () => (saveSettings(), refresh()));
  search.addEventListener("input", render);
  search.addEventListener("keydown", (event) => {
    const found = (event.key === "Enter" && matches()) || [];
    const next = found.at((found.findIndex((node) => node.ID === selected) + 1) % found.length);
    const place = next && drawing?.placeOf(next.ID);
    if (!place) return;
    select(next.ID);
    viewport.reveal(place, READING_SCALE);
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
for (const box of switches) box.checked = settings.get("boxes")?.split(",").includes(box.id) ?? box.defaultChecked;
listenToTheGraph();
listenToTheControls();
refresh();
