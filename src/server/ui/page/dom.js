// Building and updating elements. Text only ever becomes text nodes.

/** @typedef {Record<string, string | number | false | null | undefined>} Attributes */
/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @param {string} namespace
 * @returns {(tag: string, attributes?: Attributes, ...children: Child[]) => Element}
 */
const maker = (namespace) => (tag, attributes = {}, ...children) => {
  const element = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value || value === 0) element.setAttribute(name, String(value));
  }
  element.append(...children.filter((child) => child !== false && child !== null && child !== undefined));
  return element;
};

export const html = maker("http://www.w3.org/1999/xhtml");
export const svg = maker("http://www.w3.org/2000/svg");

/** @param {...(string | false | null | undefined)} names */
export const classes = (...names) => names.filter(Boolean).join(" ");

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} kind
 * @returns {T}
 */
export function byId(id, kind) {
  const element = document.getElementById(id);
  if (element instanceof kind) return element;
  throw new Error(`the page lacks #${id}`);
}

/**
 * Makes the children of `parent` look like `wanted`, in place, so that focus, selected text and open lists survive.
 * @param {Element} parent
 * @param {Child[]} wanted
 */
export function patch(parent, wanted) {
  /** @param {Node} node */
  const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);
  const fresh = [...html("div", {}, ...wanted).childNodes];
  const keys = new Set(fresh.map(keyOf));
  for (const old of [...parent.childNodes]) {
    if (!keys.has(keyOf(old))) old.remove();
  }
  let old = parent.firstChild;
  for (const node of fresh) {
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
 * @param {Node} old
 * @param {Node} fresh
 */
function update(old, fresh) {
  if (!(old instanceof Element && fresh instanceof Element)) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value !== null) old.setAttribute(name, value);
    else if (name !== "open") old.removeAttribute(name);
  }
  patch(old, [...fresh.childNodes]);
}
