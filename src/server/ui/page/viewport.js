// Pans and zooms the graph, by pointer and by keyboard.

/** @import {Rectangle} from "./api.js" */

const MIN_SCALE = 0.05;
const MAX_SCALE = 3;
/** Fitting a small graph to the canvas does not enlarge it beyond this scale. */
const MAX_FITTED_SCALE = 1.3;
/** The space around a fitted graph, in pixels. */
const MARGIN = 22;
/** The space that the legend takes at the bottom of the canvas, in pixels. */
const LEGEND_HEIGHT = 44;
/** A press that moves less than this many pixels is a click, not a drag. */
const DRAG_THRESHOLD = 4;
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
  #bounds;
  #view = { x: 0, y: 0, scale: 1 };
  /** Until the user pans or zooms, the graph is fitted again whenever the canvas is resized. */
  #isFitted = true;

  /**
   * @param {SVGSVGElement} canvas
   * @param {SVGGElement} scene
   * @param {() => Rectangle | undefined} bounds Returns the bounding box of the whole graph.
   */
  constructor(canvas, scene, bounds) {
    this.#canvas = canvas;
    this.#scene = scene;
    this.#bounds = bounds;
    new ResizeObserver(() => this.#isFitted && this.fit()).observe(canvas);
    canvas.addEventListener("pointerdown", (event) => event.button === 0 && this.#drag(event));
    canvas.addEventListener("keydown", (event) => this.#handleKey(event));
    canvas.addEventListener("wheel", (event) => {
      const { left, top } = canvas.getBoundingClientRect();
      event.preventDefault();
      this.#zoomAt(Math.exp(-event.deltaY * (event.deltaMode ? 0.04 : 0.0018)), event.clientX - left, event.clientY - top);
    }, { passive: false });
  }

  /** Scales and centres the graph so that all of it is visible. */
  fit() {
    const bounds = this.#bounds();
    const { width, height } = this.#canvas.getBoundingClientRect();
    if (!bounds) return;
    const scaleToFit = Math.min((width - 2 * MARGIN) / bounds.Width, (height - LEGEND_HEIGHT - 2 * MARGIN) / bounds.Height);
    this.#centre(bounds, Math.max(Math.min(scaleToFit, MAX_FITTED_SCALE), MIN_SCALE));
    this.#isFitted = true;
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

  /**
   * Pans with the pointer until it is released.
   * @param {PointerEvent} downEvent
   */
  #drag(downEvent) {
    const canvas = this.#canvas;
    const startView = this.#view;
    const dragging = new AbortController();
    const { signal } = dragging;
    window.addEventListener("pointermove", (moveEvent) => {
      const [dx, dy] = [moveEvent.clientX - downEvent.clientX, moveEvent.clientY - downEvent.clientY];
      if (moveEvent.pointerId !== downEvent.pointerId) return;
      if (Math.hypot(dx, dy) > DRAG_THRESHOLD) canvas.classList.add("dragging");
      if (canvas.classList.contains("dragging")) this.#setView(startView.x + dx, startView.y + dy, startView.scale);
    }, { signal });
    for (const eventType of ["pointerup", "pointercancel"]) {
      window.addEventListener(eventType, () => {
        dragging.abort();
        // A drag ends with a click event, which must not select anything. Keep the class until
        // that event has been handled.
        setTimeout(() => canvas.classList.remove("dragging"));
      }, { signal });
    }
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
    this.#isFitted = false;
    this.#scene.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  }
}
