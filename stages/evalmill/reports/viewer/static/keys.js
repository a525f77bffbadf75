// Keyboard shortcuts.

import { step } from "./drawer.js";

const inView = (selector) => document.querySelector(`main:not([hidden]) ${selector}`);
const ARROWS = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 };
const SHORTCUTS = {
  "/": () => inView("input[type=search]").focus(),
  j: () => step(1),
  k: () => step(-1),
  "[": () => inView("[aria-label='Previous page']")?.click(),
  "]": () => inView("[aria-label='Next page']")?.click(),
};

function actionFor({ key, target }) {
  if (target.matches("input")) return key === "ArrowDown" && (() => step(1));
  if (target.matches("select")) return null;
  if (key in ARROWS && target.matches(".task-link")) return () => step(ARROWS[key]);
  // A chart is one stop for Tab, and the arrows move within it.
  const links = [...(target.closest("[data-roving]")?.querySelectorAll("a") ?? [])];
  if (key in ARROWS && links.length) return () => links[links.indexOf(target) + ARROWS[key]]?.focus();
  return SHORTCUTS[key];
}

export function listenForKeys() {
  document.addEventListener("keydown", (event) => {
    const action = !(event.ctrlKey || event.metaKey || event.altKey) && actionFor(event);
    if (!action) return;
    event.preventDefault();
    action();
  });
}
