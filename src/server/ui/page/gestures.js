// Turns the movements of a mouse or of fingers into pans and pinches.

/** A press that moves less than this many pixels is a click, not a drag. */
const DRAG_THRESHOLD = 4;

/**
 * The midpoint of the pointers that are down, relative to the canvas, and their mean distance from it.
 * @typedef {{x: number, y: number, spread: number}} Grip
 */

/**
 * Calls `onMove` whenever the pointers that are down on `canvas` move. `canvas` has the class
 * `dragging` during such a gesture.
 * @param {SVGSVGElement} canvas
 * @param {(from: Grip, to: Grip) => void} onMove
 */
export function watchGestures(canvas, onMove) {
  /** @type {Map<number, PointerEvent>} */
  const pointers = new Map();

  /** @returns {Grip} */
  function grip() {
    const { left, top } = canvas.getBoundingClientRect();
    /** @param {(pointer: PointerEvent) => number} measure */
    const mean = (measure) => [...pointers.values()].reduce((sum, pointer) => sum + measure(pointer), 0) / pointers.size;
    const x = mean((pointer) => pointer.clientX);
    const y = mean((pointer) => pointer.clientY);
    return { x: x - left, y: y - top, spread: mean((pointer) => Math.hypot(pointer.clientX - x, pointer.clientY - y)) };
  }

  canvas.addEventListener("pointerdown", (event) => {
    // A primary pointer starts a new gesture, even if the end of the last one went unnoticed.
    if (event.isPrimary) pointers.clear();
    if (event.button === 0) pointers.set(event.pointerId, event);
  });
  window.addEventListener("pointermove", (event) => {
    const previous = pointers.get(event.pointerId);
    if (!previous) return;
    const distance = Math.hypot(event.clientX - previous.clientX, event.clientY - previous.clientY);
    if (distance <= DRAG_THRESHOLD && !canvas.classList.contains("dragging")) return;
    canvas.classList.add("dragging");
    const from = grip();
    pointers.set(event.pointerId, event);
    onMove(from, grip());
  });
  for (const eventType of /** @type {const} */ (["pointerup", "pointercancel"])) {
    window.addEventListener(eventType, (event) => {
      pointers.delete(event.pointerId);
      // A drag ends with a click event, which must not select anything. Keep the class until that
      // event has been handled.
      if (pointers.size === 0) setTimeout(() => canvas.classList.remove("dragging"));
    });
  }
}
