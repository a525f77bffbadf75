// The panel that shows the open task: one transcript, or two side by side.

import { Feed } from "./api.js";
import { byId, fill } from "./dom.js";
import { cleared, go, state } from "./state.js";
import { transcript } from "./transcript.js";

const drawer = byId("drawer");
const feeds = ["a", "b"].map((side) => new Feed("task", byId(`transcript-${side}`), transcript));
const close = () => go(cleared("task", "of", "try", "a_try", "b_try"));
let shown = null;

export const taskLinks = () => [...document.querySelectorAll("main:not([hidden]) .task-link")];

/** Each of `tries` has the `question` for its transcript, its run's `stamp`, and its `side` if there are two. */
export function showTask(tries) {
  const { task } = state();
  if (task == null) {
    shown = null;
    return drawer.close();
  }
  drawer.classList.toggle("double", tries.length > 1);
  feeds.forEach((feed, at) => (feed.container.hidden = at >= tries.length));
  tries.forEach(({ question, stamp, side }, at) => feeds[at].show({ ...question, task }, stamp, side));
  if (!drawer.open) drawer.showModal();
  if (task !== shown) {
    fill(byId("drawer-title"), task);
    byId("transcripts").scrollTop = 0;
  }
  shown = task;
}

/** Moves to the next or previous task of the table: the open one, or else the one in focus. */
export function step(by) {
  const links = taskLinks();
  const isCurrent = (link) => (drawer.open ? link.closest("[aria-current]") : link === document.activeElement);
  const next = links[Math.max(0, links.findIndex(isCurrent) + by)];
  if (next && drawer.open) go(next.opening, { replace: true });
  else next?.focus();
}

function dismiss() {
  const key = taskLinks().find((link) => link.closest("[aria-current]"))?.dataset.key;
  close();
  taskLinks().find((link) => link.dataset.key === key)?.focus();
}

drawer.addEventListener("cancel", (event) => {
  event.preventDefault();
  dismiss();
});
drawer.addEventListener("close", () => !drawer.open && "task" in state() && close());
drawer.addEventListener("mousedown", (event) => event.target === drawer && dismiss());
byId("close-task").addEventListener("click", dismiss);
byId("next-task").addEventListener("click", () => step(1));
byId("previous-task").addEventListener("click", () => step(-1));
