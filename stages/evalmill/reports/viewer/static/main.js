// Draws the view that the URL names, and again whenever a run changes.

import { ask, settled } from "./api.js";
import { compareView } from "./compare-view.js";
import { byId } from "./dom.js";
import { showLiveness, showNavigation } from "./header.js";
import { listenForKeys } from "./keys.js";
import { runView } from "./run-view.js";
import { onChange, state } from "./state.js";

const POLL_MS = 1000;
const PATIENCE_MS = 15_000;
const REST_PER_WORK = 3; // Refreshing a large run must not take the machine from the run itself.

const showRun = runView(draw);
const showComparison = compareView(draw);
let runs = [];
let isConnected = true;
let outages = 0;

function draw() {
  if (!runs.length) return showLiveness([], isConnected);
  const { run: name = runs[0].name, view } = state();
  const run = runs.find((each) => each.name === name) ?? { name, variants: [] };
  const comparing = view === "compare";
  byId("run-view").hidden = comparing;
  byId("compare-view").hidden = !comparing;
  showNavigation(runs, run, comparing);
  const shown = comparing ? showComparison(runs, run) : showRun(run);
  showLiveness(runs.filter((each) => shown.includes(each.name)), isConnected);
}

async function poll() {
  const began = performance.now();
  const listed = await ask("runs", {}, AbortSignal.timeout(PATIENCE_MS)).catch(() => null);
  isConnected = listed !== null;
  // Whatever failed during an outage is asked again after it.
  if (isConnected) runs = listed.map((run) => ({ ...run, stamp: `${run.stamp} ${outages}` }));
  else outages += 1;
  draw();
  await settled();
  return Math.max(POLL_MS, REST_PER_WORK * (performance.now() - began));
}

async function keepPolling() {
  for (;;) {
    const rest = document.hidden && runs.length ? POLL_MS : await poll();
    await new Promise((resolve) => setTimeout(resolve, rest));
  }
}

onChange(draw);
listenForKeys();
keepPolling();
