// Formats numbers and traffic states for display.

/** @import {State} from "./api.js" */

/**
 * The prefix of an edge's label in each state. Only the states that are problems have one.
 * @type {Record<State, string>}
 */
export const STATE_SYMBOLS = { healthy: "", failing: "▲ ", denied: "✕ ", idle: "" };

/**
 * Formats a number with thousands separators.
 * @param {number} value
 */
export const count = (value) => value.toLocaleString("en");

/**
 * Formats a count with its noun, such as "1 edge" or "3 edges".
 * @param {number} value
 * @param {string} noun
 */
export const pluralize = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/**
 * Rounds to two significant digits, or to a whole number from 100 up.
 * @param {number} value
 */
const rounded = (value) => String(value >= 100 ? Math.round(value) : Number(value.toPrecision(2)));

/**
 * Formats a fraction, such as "27%". Only the whole is shown as "100%".
 * @param {number} fraction
 */
export const percentage = (fraction) => `${fraction < 1 ? Math.min(Number(rounded(fraction * 100)), 99) : 100}%`;

/**
 * Gives `text` a capital letter and a full stop.
 * @param {string} text
 */
export const sentence = (text) => `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;

/** @param {number} perSecond */
export function rate(perSecond) {
  if (perSecond >= 1000) return `${rounded(perSecond / 1000)}k/s`;
  return perSecond > 0 && perSecond < 0.01 ? "<0.01/s" : `${rounded(perSecond)}/s`;
}

/**
 * Formats a number of bytes in decimal units, such as "1.5 kB".
 * @param {number} value
 */
export function bytes(value) {
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), 5);
  return `${power ? rounded(value / 1000 ** power) : value} ${["B", "kB", "MB", "GB", "TB", "PB"][power]}`;
}

/** @param {?number} seconds */
export function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 1) return `${rounded(seconds * 1000)} ms`;
  if (seconds < 120) return `${rounded(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}
