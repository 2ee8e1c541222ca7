// Making elements. Strings only ever become text, so no name can become markup.

/** @typedef {Node | string | null | false} Child */

/**
 * @param {Element} element
 * @param {Record<string, string | number>} attributes
 * @param {Child[]} children
 * @returns {Element}
 */
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    element.setAttribute(name, String(value));
  }
  element.append(...children.filter((child) => child !== null && child !== false));
  return element;
}

/** @type {(tag: string, attributes: Record<string, string | number>, ...children: Child[]) => Element} */
export const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

/** @type {typeof html} */
export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(tone: string, text: string) => Element} */
export const pill = (tone, text) => html("span", { class: `pill ${tone}` }, text);

/** @type {(text: string) => Element} */
export const faint = (text) => html("span", { class: "faint" }, text);

/**
 * @param {string} selector
 * @returns {HTMLElement}
 */
export function find(selector) {
  const element = document.querySelector(selector);
  if (!(element instanceof HTMLElement)) {
    throw new Error(`the page has no ${selector}`);
  }
  return element;
}

/**
 * Replaces what an element holds, unless that is unchanged or the user is selecting text in it.
 * @param {string} selector
 * @param {Child[]} children
 * @returns {void}
 */
export function show(selector, ...children) {
  const [target, selection] = [find(selector), getSelection()];
  const fresh = filled(/** @type {Element} */ (target.cloneNode()), {}, children);
  const isSelected = selection?.type === "Range" && target.contains(selection.anchorNode);
  if (!isSelected && !target.isEqualNode(fresh)) {
    target.replaceChildren(...fresh.childNodes);
  }
}

const COLOURS = 6;
/** @type {Map<string, string>} */
const colours = new Map();

/**
 * The class that gives a reader the same colour in every picture.
 * @param {string} name
 * @returns {string}
 */
export function colourOf(name) {
  const colour = colours.get(name) ?? `c${1 + (colours.size % (COLOURS - 1))}`;
  colours.set(name, colour);
  return colour;
}
