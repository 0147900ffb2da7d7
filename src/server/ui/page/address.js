// Keeps the page's state in its address, so that a reload or a shared link shows the same thing.

/** @import {View} from "./viewport.js" */

/** Browsers limit how often a page may change its address, and a drag changes the view constantly. */
const SAVE_DELAY_MS = 200;

const parameters = new URLSearchParams(location.search);
let saveTimer = 0;

/**
 * Returns the value of the query parameter `name`, or null.
 * @param {string} name
 */
export const setting = (name) => parameters.get(name);

/**
 * Stores `settings` in the address. A value of null removes the parameter.
 * @param {Record<string, ?string>} settings
 */
export function saveSettings(settings) {
  for (const [name, value] of Object.entries(settings)) {
    if (value === null) parameters.delete(name);
    else parameters.set(name, value);
  }
  saveTimer ||= setTimeout(() => {
    saveTimer = 0;
    // A query may contain these characters as they are, which keeps the address readable.
    const query = String(parameters).replace(/%2F|%2C|%3A/g, decodeURIComponent);
    history.replaceState(null, "", query ? `?${query}` : location.pathname);
  }, SAVE_DELAY_MS);
}

/**
 * Formats a view as "x,y,scale".
 * @param {?View} view
 */
export const formatView = (view) => view && `${Math.round(view.x)},${Math.round(view.y)},${Number(view.scale.toFixed(3))}`;

/**
 * Parses the output of `formatView`. Returns null for anything else.
 * @param {?string} text
 * @returns {?View}
 */
export function parseView(text) {
  const [x, y, scale] = (text ?? "").split(",").map(Number);
  return [x, y, scale].every(Number.isFinite) && scale > 0 ? { x, y, scale } : null;
}
