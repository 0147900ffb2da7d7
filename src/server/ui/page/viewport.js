// Panning and zooming, by pointer and by keyboard.

/** @import {Rectangle} from "./api.js" */

const [MIN_SCALE, MAX_SCALE, MAX_FITTED_SCALE] = [0.05, 3, 1.3];
/** In pixels. The legend is at the bottom. */
const [MARGIN, FOOTER] = [22, 44];
/** A press that moves less than this many pixels is a click. */
const SLOP = 4;
const [KEY_STEP, ZOOM_STEP] = [60, 1.3];

export class Viewport {
  #canvas;
  #scene;
  #bounds;
  #view = { x: 0, y: 0, scale: 1 };
  /** Until the user moves it, it is fitted again when the canvas changes size. */
  #isFitted = true;

  /**
   * @param {SVGSVGElement} canvas
   * @param {SVGGElement} scene
   * @param {() => Rectangle | undefined} bounds
   */
  constructor(canvas, scene, bounds) {
    this.#canvas = canvas;
    this.#scene = scene;
    this.#bounds = bounds;
    new ResizeObserver(() => this.#isFitted && this.fit()).observe(canvas);
    canvas.addEventListener("pointerdown", (event) => event.button === 0 && this.#drag(event));
    canvas.addEventListener("keydown", (event) => this.#press(event));
    canvas.addEventListener("wheel", (event) => {
      const { left, top } = canvas.getBoundingClientRect();
      event.preventDefault();
      this.#zoomAt(Math.exp(-event.deltaY * (event.deltaMode ? 0.04 : 0.0018)), event.clientX - left, event.clientY - top);
    }, { passive: false });
  }

  fit() {
    const [bounds, { width, height }] = [this.#bounds(), this.#canvas.getBoundingClientRect()];
    if (!bounds) return;
    const room = Math.min((width - 2 * MARGIN) / bounds.Width, (height - FOOTER - 2 * MARGIN) / bounds.Height);
    this.#centre(bounds, Math.max(Math.min(room, MAX_FITTED_SCALE), MIN_SCALE));
    this.#isFitted = true;
  }

  /** @param {number} steps Negative to zoom out. */
  zoom(steps) {
    const { width, height } = this.#canvas.getBoundingClientRect();
    this.#zoomAt(ZOOM_STEP ** steps, width / 2, height / 2);
  }

  /**
   * Moves only if the corner of `place` is out of sight, or the view is smaller than `leastScale`.
   * @param {Rectangle} place
   */
  reveal(place, leastScale = 0) {
    const [{ x, y, scale }, { width, height }] = [this.#view, this.#canvas.getBoundingClientRect()];
    const [left, top] = [x + place.X * scale, y + place.Y * scale];
    if (scale < leastScale || left < 0 || top < 0 || left > width - 80 || top > height - 80) {
      this.#centre(place, Math.max(scale, leastScale));
    }
  }

  /** @param {PointerEvent} down */
  #drag(down) {
    const [canvas, from, dragging] = [this.#canvas, this.#view, new AbortController()];
    const { signal } = dragging;
    window.addEventListener("pointermove", (move) => {
      const [across, along] = [move.clientX - down.clientX, move.clientY - down.clientY];
      if (move.pointerId !== down.pointerId) return;
      if (Math.hypot(across, along) > SLOP) canvas.classList.add("dragging");
      if (canvas.classList.contains("dragging")) this.#show(from.x + across, from.y + along, from.scale);
    }, { signal });
    for (const end of ["pointerup", "pointercancel"]) {
      window.addEventListener(end, () => {
        dragging.abort();
        // After the click that ends a drag, which must select nothing.
        setTimeout(() => canvas.classList.remove("dragging"));
      }, { signal });
    }
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const { x, y, scale } = this.#view;
    /** @type {Record<string, (() => void) | undefined>} */
    const actions = {
      ArrowLeft: () => this.#show(x + KEY_STEP, y, scale),
      ArrowRight: () => this.#show(x - KEY_STEP, y, scale),
      ArrowUp: () => this.#show(x, y + KEY_STEP, scale),
      ArrowDown: () => this.#show(x, y - KEY_STEP, scale),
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
   * @param {number} factor
   * @param {number} left
   * @param {number} top
   */
  #zoomAt(factor, left, top) {
    const { x, y, scale } = this.#view;
    const next = Math.max(Math.min(scale * factor, MAX_SCALE), MIN_SCALE);
    this.#show(left - ((left - x) * next) / scale, top - ((top - y) * next) / scale, next);
  }

  /**
   * @param {Rectangle} place
   * @param {number} scale
   */
  #centre({ X, Y, Width, Height }, scale) {
    const { width, height } = this.#canvas.getBoundingClientRect();
    this.#show(width / 2 - (X + Width / 2) * scale, (height - FOOTER) / 2 - (Y + Height / 2) * scale, scale);
  }

  /**
   * @param {number} x
   * @param {number} y
   * @param {number} scale
   */
  #show(x, y, scale) {
    this.#view = { x, y, scale };
    this.#isFitted = false;
    this.#scene.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  }
}
