// Builds elements. Text only ever becomes a text node, so nothing in a run can become markup.

const SVG = "http://www.w3.org/2000/svg";
const UNPRINTABLE = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

export const byId = (id) => document.getElementById(id);
export const count = (number) => number.toLocaleString("en-US");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** h("p.muted", {title, onclick}, ...children). A child that is null or false is left out. */
export const h = (name, ...rest) => build((tag) => document.createElement(tag), name, rest);
export const svg = (name, ...rest) => build((tag) => document.createElementNS(SVG, tag), name, rest);

function build(create, name, rest) {
  const [tag, ...classes] = name.split(".");
  const element = create(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key === "style") Object.entries(value).forEach((rule) => element.style.setProperty(...rule));
    else if (value != null && value !== false) element.setAttribute(key, value);
  }
  if (classes.length) element.classList.add(...classes);
  for (const node of nodes(rest)) element.append(node);
  return element;
}

function nodes(children) {
  const shown = children.flat(Infinity).filter((child) => child != null && child !== false);
  return shown.map((child) => (child instanceof Node ? child : String(child).replace(UNPRINTABLE, escaped)));
}

const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

/** Replaces a container's content. What has a `data-key` keeps its focus, scroll and openness. */
export function fill(container, ...children) {
  const keyed = () => [...container.querySelectorAll("[data-key]")];
  const before = new Map(
    keyed().map((old) => [old.dataset.key, [old === document.activeElement, old.scrollTop, old.open]]),
  );
  container.replaceChildren(...nodes(children));
  for (const element of keyed()) {
    const [focused, scrollTop, open] = before.get(element.dataset.key) ?? [];
    if (open !== undefined) element.open = open;
    if (scrollTop) element.scrollTop = scrollTop;
    if (focused) element.focus({ preventScroll: true });
  }
}

const drawnFrom = new WeakMap();

/** Fills a container only if what it shows has changed, so that a live update does not shut an open menu. */
export function fillFrom(container, inputs, draw) {
  const key = JSON.stringify(inputs);
  if (drawnFrom.get(container) !== key) fill(container, draw());
  drawnFrom.set(container, key);
}

/** The text, with each occurrence of the search marked. */
export function marked(text, search) {
  if (!text || !search) return text;
  const pattern = new RegExp(`(${search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "iu");
  return text.split(pattern).map((piece, at) => (at % 2 ? h("mark", piece) : piece));
}
