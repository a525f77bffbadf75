// All that the page shows is in its URL, so any view can be reloaded or shared.

import { h } from "./dom.js";

const listeners = [];
const announce = () => listeners.forEach((listener) => listener());
addEventListener("popstate", announce);

export const onChange = (listener) => listeners.push(listener);
export const state = () => Object.fromEntries(new URLSearchParams(location.search));
export const cleared = (...keys) => Object.fromEntries(keys.map((key) => [key, null]));
export const picked = (...keys) => Object.fromEntries(keys.map((key) => [key, state()[key]]));

export function queryOf(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => value != null)).toString();
}

function addressWith(changes) {
  const query = queryOf({ ...state(), ...changes });
  return location.pathname + (query && `?${query}`);
}

/** A null removes its key. */
export function go(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", addressWith(changes));
  announce();
}

export const filter = (changes, options) => go({ ...changes, page: null }, options);
export const only = (values) => ({ ...cleared(...Object.keys(state())), ...values });

/** Attributes for a real link, which also opens in a new tab. `changes` may be a function, asked on use. */
export function linkTo(changes, after = () => {}) {
  const current = typeof changes === "function" ? changes : () => changes;
  const freshen = (event) => event.currentTarget.setAttribute("href", addressWith(current()));
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(current());
    after();
  };
  return { href: addressWith(current()), onclick, onpointerdown: freshen, onfocus: freshen };
}

/** A menu of [value, text] options. Values stay out of the markup, since they may be null or any text. */
export function menu(label, options, chosen, choose) {
  const at = options.findIndex(([value]) => JSON.stringify(value ?? null) === JSON.stringify(chosen ?? null));
  const all = at < 0 ? [...options, [chosen, String(chosen)]] : options;
  const onchange = (event) => choose(all[event.target.selectedIndex][0]);
  const items = all.map(([, text]) => h("option", text));
  const select = h("select", { "aria-label": label, "data-key": label, onchange }, items);
  select.selectedIndex = at < 0 ? options.length : at;
  return select;
}

/** Keeps a search box and the URL in step, asking only when the typing pauses. */
export function bindSearch(input) {
  let timer = null;
  const submit = () => {
    clearTimeout(timer);
    timer = null;
    filter({ search: input.value || null }, { replace: "search" in state() });
  };
  const show = () => timer === null && (input.value = state().search ?? "");
  input.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(submit, 200);
  });
  input.addEventListener("keydown", (event) => event.key === "Enter" && submit());
  onChange(show);
  show();
}
