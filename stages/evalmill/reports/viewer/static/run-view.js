// One run's page.

import { Feed } from "./api.js";
import { byId, fillFrom } from "./dom.js";
import { showTask } from "./drawer.js";
import { showCoverage } from "./header.js";
import { overview } from "./overview.js";
import { plots, RANGE } from "./plots.js";
import { bindSearch, picked, state } from "./state.js";
import { FILTERS, filters, table } from "./table.js";

/** Gives the function that brings the page in line with the URL and a run. */
export function runView(redraw) {
  const summary = new Feed("overview", byId("overview"), overview, redraw);
  const histograms = new Feed("plots", byId("plots"), plots);
  const rows = new Feed("rows", byId("rows"), table);
  bindSearch(byId("search"));

  return ({ name: run, stamp, variants }) => {
    const now = state();
    const group = picked("variant", "category");
    const open = { task: now.task, variant: now.of ?? variants[0], try: now.try };
    summary.show({ run }, stamp, { ...group, variants });
    const { categories = [], causes = [], repeated, coverage, stand_in } = summary.data ?? {};
    const look = { several: variants.length > 1, repeated, categorized: categories.length > 0, open };
    rows.show({ run, ...picked(...FILTERS, "sort", "descending", "page") }, stamp, look);
    histograms.show({ run, ...group }, stamp, picked(...RANGE));
    const names = { variant: variants, category: categories.map((each) => each.name).sort(), cause: causes };
    fillFrom(byId("filters"), [names, picked(...FILTERS)], () => filters(names, now));
    showCoverage(coverage ? [[null, coverage, stand_in]] : []);
    showTask([{ question: { run, variant: open.variant, repeat: now.try }, stamp }]);
    return [run];
  };
}
