// Pans and zooms the graph, by pointer, by touch and by keyboard.

/** @import {Rectangle} from "./api.js" */
import { watchGestures } from "./gestures.js";

/**
 * The point of the graph that is in the middle of the canvas, and the zoom. A view does not depend
 * on the size of the canvas, so it can be shared.
 * @typedef {{x: number, y: number, scale: number}} View
 *
 * @typedef {object} Subject What a viewport shows.
 * @property {() => Rectangle | undefined} bounds Returns the bounding box of the whole graph.
 * @property {() => Rectangle | undefined} selection Returns the selected item.
 * @property {() => Rectangle | undefined} start Returns the item to show first, if the graph is too large to read.
 * @property {(view: ?View) => void} onChange Receives each new view, or null if the view is automatic.
 */

const MIN_SCALE = 0.05;
const MAX_SCALE = 3;
/** Fitting a small graph to the canvas does not enlarge it beyond this scale. */
const MAX_FITTED_SCALE = 1.3;
/** The space around a fitted graph, in pixels. */
const MARGIN = 22;
/** The space that the legend takes at the bottom of the canvas, in pixels. */
const LEGEND_HEIGHT = 44;
/** The smallest zoom at which the names of services are easy to read. */
export const READABLE_SCALE = 0.9;
/** A window that matches this query is too narrow to show a whole graph with readable names. */
const NARROW_WINDOW = matchMedia("(max-width: 860px)");
/** How far an arrow key pans, in pixels. */
const PAN_STEP = 60;
/** The factor by which one key press or button click changes the scale. */
const ZOOM_STEP = 1.3;

/**
 * Controls which part of the graph is visible, by setting the transform of the `scene` element
 * inside `canvas`.
 */
export class Viewport {
  #canvas;
  #scene;
  #subject;
  #view = { x: 0, y: 0, scale: 1 };
  /**
   * Until the user pans or zooms, this function chooses the view again whenever the canvas is resized.
   * @type {?() => void}
   */
  #automaticView = null;

  /**
   * @param {SVGSVGElement} canvas
   * @param {SVGGElement} scene
   * @param {Subject} subject
   */
  constructor(canvas, scene, subject) {
    this.#canvas = canvas;
    this.#scene = scene;
    this.#subject = subject;
    new ResizeObserver(() => (this.#automaticView ?? (() => this.showSelection()))()).observe(canvas);
    watchGestures(canvas, (from, to) => {
      this.#setView(this.#view.x + to.x - from.x, this.#view.y + to.y - from.y, this.#view.scale);
      if (from.spread > 0 && to.spread > 0) this.#zoomAt(to.spread / from.spread, to.x, to.y);
    });
    canvas.addEventListener("keydown", (event) => this.#handleKey(event));
    canvas.addEventListener("wheel", (event) => {
      const { left, top } = canvas.getBoundingClientRect();
      event.preventDefault();
      this.#zoomAt(Math.exp(-event.deltaY * (event.deltaMode ? 0.04 : 0.0018)), event.clientX - left, event.clientY - top);
    }, { passive: false });
  }

  /** Scales and centres the graph so that all of it is visible. */
  fit() {
    const bounds = this.#subject.bounds();
    const { width, height } = this.#canvas.getBoundingClientRect();
    if (!bounds) return;
    const scaleToFit = Math.min((width - 2 * MARGIN) / bounds.Width, (height - LEGEND_HEIGHT - 2 * MARGIN) / bounds.Height);
    this.#centre(bounds, Math.max(Math.min(scaleToFit, MAX_FITTED_SCALE), MIN_SCALE));
    this.#setAutomatic(() => this.fit());
  }

  /**
   * Shows a new layout: all of it, unless that makes the names unreadable in a narrow window.
   * @param {Rectangle | undefined} fallback What a narrow window shows while nothing is selected.
   */
  reset(fallback = this.#subject.start()) {
    this.fit();
    const bounds = this.#subject.bounds();
    const start = this.#subject.selection() ?? fallback;
    if (bounds && start && NARROW_WINDOW.matches && this.#view.scale < READABLE_SCALE) {
      this.#centre(start, READABLE_SCALE);
      this.#panIntoSight(bounds);
    }
    this.#setAutomatic(() => this.reset(start));
  }

  /** @param {View} view */
  restore({ x, y, scale }) {
    this.#centre({ X: x, Y: y, Width: 0, Height: 0 }, Math.max(Math.min(scale, MAX_SCALE), MIN_SCALE));
  }

  /** Pans as little as it takes to bring the selected item into sight. */
  showSelection() {
    if (!this.#subject.bounds()) return;
    if (this.#automaticView) return this.#automaticView();
    const target = this.#subject.selection();
    if (target) this.#panIntoSight(target);
    // A resize moves the middle of the canvas, and so changes the view that is reported.
    else this.#setView(this.#view.x, this.#view.y, this.#view.scale);
  }

  /**
   * Zooms in around the centre of the canvas.
   * @param {number} steps Negative to zoom out.
   */
  zoom(steps) {
    const { width, height } = this.#canvas.getBoundingClientRect();
    this.#zoomAt(ZOOM_STEP ** steps, width / 2, height / 2);
  }

  /**
   * Centres the view on `target`, but only if the top left corner of `target` is out of sight or
   * the scale is below `minScale`.
   * @param {Rectangle} target
   */
  reveal(target, minScale = 0) {
    const { x, y, scale } = this.#view;
    const { width, height } = this.#canvas.getBoundingClientRect();
    const [left, top] = [x + target.X * scale, y + target.Y * scale];
    if (scale < minScale || left < 0 || top < 0 || left > width - 80 || top > height - 80) {
      this.#centre(target, Math.max(scale, minScale));
    }
  }

  /** @param {Rectangle} target */
  #panIntoSight({ X, Y, Width, Height }) {
    const { x, y, scale } = this.#view;
    const { width, height } = this.#canvas.getBoundingClientRect();
    const dx = shiftIntoSight(x + X * scale, Width * scale, width);
    const dy = shiftIntoSight(y + Y * scale, Height * scale, height - LEGEND_HEIGHT);
    this.#setView(x + dx, y + dy, scale);
  }

  /** @param {() => void} chooseView */
  #setAutomatic(chooseView) {
    this.#automaticView = chooseView;
    this.#subject.onChange(null);
  }

  /** @param {KeyboardEvent} event */
  #handleKey(event) {
    const { x, y, scale } = this.#view;
    /** @type {Record<string, (() => void) | undefined>} */
    const actions = {
      ArrowLeft: () => this.#setView(x + PAN_STEP, y, scale),
      ArrowRight: () => this.#setView(x - PAN_STEP, y, scale),
      ArrowUp: () => this.#setView(x, y + PAN_STEP, scale),
      ArrowDown: () => this.#setView(x, y - PAN_STEP, scale),
      "+": () => this.zoom(1),
      "=": () => this.zoom(1),
      "-": () => this.zoom(-1),
      0: () => this.fit(),
    };
    const action = event.ctrlKey || event.metaKey || event.altKey ? undefined : actions[event.key];
    if (action) event.preventDefault();
    action?.();
  }

  /**
   * Zooms by `factor`, keeping the canvas point at `left` and `top` where it is.
   * @param {number} factor
   * @param {number} left
   * @param {number} top
   */
  #zoomAt(factor, left, top) {
    const { x, y, scale } = this.#view;
    const newScale = Math.max(Math.min(scale * factor, MAX_SCALE), MIN_SCALE);
    this.#setView(left - ((left - x) * newScale) / scale, top - ((top - y) * newScale) / scale, newScale);
  }

  /**
   * Puts `target` in the middle of the area above the legend, at the given scale.
   * @param {Rectangle} target
   * @param {number} scale
   */
  #centre({ X, Y, Width, Height }, scale) {
    const { width, height } = this.#canvas.getBoundingClientRect();
    this.#setView(width / 2 - (X + Width / 2) * scale, (height - LEGEND_HEIGHT) / 2 - (Y + Height / 2) * scale, scale);
  }

  /**
   * Moves the graph's origin to the canvas point at `x` and `y`, and sets the scale.
   * @param {number} x
   * @param {number} y
   * @param {number} scale
   */
  #setView(x, y, scale) {
    this.#view = { x, y, scale };
    this.#automaticView = null;
    this.#scene.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
    const { width, height } = this.#canvas.getBoundingClientRect();
    this.#subject.onChange({ x: (width / 2 - x) / scale, y: ((height - LEGEND_HEIGHT) / 2 - y) / scale, scale });
  }
}

/**
 * Returns how far an item must move along one axis to be in sight. An item that is larger than the
 * canvas only has to cover the canvas.
 * @param {number} start Where the item starts.
 * @param {number} size The item's size.
 * @param {number} available The size of the canvas.
 */
function shiftIntoSight(start, size, available) {
  const limits = [MARGIN - start, available - MARGIN - size - start];
  return Math.min(Math.max(0, Math.min(...limits)), Math.max(...limits));
}
