// Helpers that build and update DOM elements. Strings always become text nodes, never markup.

/** @typedef {Record<string, string | number | false | null | undefined>} Attributes */
/** @typedef {Node | string | false | null | undefined} Child */

/**
 * Returns a function that creates elements in `namespace`. That function skips attributes and
 * children that are false, null or undefined.
 * @param {string} namespace
 * @returns {(tag: string, attributes?: Attributes, ...children: Child[]) => Element}
 */
const elementFactory = (namespace) => (tag, attributes = {}, ...children) => {
  const element = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value || value === 0) element.setAttribute(name, String(value));
  }
  element.append(...children.filter((child) => child !== false && child !== null && child !== undefined));
  return element;
};

export const html = elementFactory("http://www.w3.org/1999/xhtml");
export const svg = elementFactory("http://www.w3.org/2000/svg");

/**
 * Joins CSS class names, and skips the values that are empty, false, null or undefined.
 * @param {...(string | false | null | undefined)} names
 */
export const classes = (...names) => names.filter(Boolean).join(" ");

/**
 * Returns the element with the given ID, and throws unless it has the expected type.
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} elementType
 * @returns {T}
 */
export function byId(id, elementType) {
  const element = document.getElementById(id);
  if (element instanceof elementType) return element;
  throw new Error(`the page lacks #${id}`);
}

/**
 * Updates the children of `parent` to match `children`. Existing nodes are reused where their tag
 * and `data-key` match, so that the focus, selected text and expanded lists survive the update.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function patch(parent, children) {
  /** @param {Node} node */
  const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);
  const desired = [...html("div", {}, ...children).childNodes];
  const keys = new Set(desired.map(keyOf));
  for (const old of [...parent.childNodes]) {
    if (!keys.has(keyOf(old))) old.remove();
  }
  let old = parent.firstChild;
  for (const node of desired) {
    if (old?.nodeName === node.nodeName && keyOf(old) === keyOf(node)) {
      if (!old.isEqualNode(node)) update(old, node);
      old = old.nextSibling;
    } else {
      parent.insertBefore(node, old);
    }
  }
  while (old) {
    const next = old.nextSibling;
    old.remove();
    old = next;
  }
}

/**
 * Copies the attributes and contents of `desired` to `old`. Keeps the `open` attribute, which the
 * user changes by expanding or collapsing a `<details>` element.
 * @param {Node} old
 * @param {Node} desired
 */
function update(old, desired) {
  if (!(old instanceof Element && desired instanceof Element)) {
    old.nodeValue = desired.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...desired.getAttributeNames()])) {
    const value = desired.getAttribute(name);
    if (name === "open") continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patch(old, [...desired.childNodes]);
}
