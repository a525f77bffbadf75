// The task table and its filters.

import { h, marked } from "./dom.js";
import { badge, pager, searching, segments, taskRow } from "./parts.js";
import { MEASURES, RANGE } from "./plots.js";
import { cleared, filter, menu } from "./state.js";

export const FILTERS = ["variant", "category", "status", "cause", "search", ...RANGE];

const STATUSES = [[null, "All"], ["passed", "Passed"], ["failed", "Failed"], ["error", "Errors"]];

export function filters(names, now) {
  const choice = (key, label) => {
    const options = [[null, `Any ${key}`], ...names[key].map((name) => [name, name])];
    const isUseful = names[key].length > (key === "variant" ? 1 : 0) || now[key] != null;
    return isUseful && menu(label, options, now[key], (value) => filter({ [key]: value }));
  };
  const ends = [now.least != null && `≥ ${now.least}`, now.below != null && `< ${now.below}`].filter(Boolean);
  const range = `${MEASURES[now.measure ?? "score"]} ${ends.join(" and ")} ✕`;
  return [
    segments("Status", STATUSES, now.status, (status) => filter({ status })),
    choice("variant", "Variant"),
    choice("category", "Category"),
    choice("cause", "Cause"),
    ends.length > 0 && h("button.chip", { onclick: () => filter(cleared(...RANGE)) }, range),
    FILTERS.some((key) => now[key] != null) && h("button.quiet", { onclick: () => filter(cleared(...FILTERS)) }, "Clear"),
  ];
}

export function table(data, asked, { several, repeated, categorized, open }) {
  if (!data.total) {
    if (data.searched < 1) return h("p.empty", searching(data.searched));
    return h("p.empty", FILTERS.some((key) => asked[key] != null) ? "No result matches." : "No results yet.");
  }
  const text = (value) => marked(value, asked.search);
  const under = (value) => value && h("small", value);
  const columns = [
    ["status", "Status", (row) => badge(row.status)],
    ["task_id", "Task", (_, link) => link],
    several && ["variant", "Variant", (row) => row.variant],
    categorized && ["category", "Category", (row) => text(row.category)],
    ["input", "Input", (row) => text(row.input)],
    ["output", "Output", (row) => [row.output != null && h("div", text(row.output)), under(text(row.why))]],
    ["score", "Score", (row) => row.score],
    ["latency_s", "Latency", (row) => row.latency_s],
    ["output_tokens", "Tokens", (row) => row.output_tokens],
    ["cost_usd", "Cost", (row) => row.cost_usd],
  ].filter(Boolean);
  const line = (row) => {
    const opening = { task: row.task_id, of: several ? row.variant : null, try: row.repeat || null };
    const isOpen = open.task === row.task_id && open.variant === row.variant && Number(open.try ?? 0) === row.repeat;
    const name = [text(row.task_id), repeated && h("span.muted", ` #${row.repeat}`)];
    return taskRow(opening, name, isOpen, (link) => columns.map(([key, , cell]) => h(`td.${classes(key)}`, cell(row, link))));
  };
  return [
    h(
      "table.results",
      h("thead", h("tr", columns.map(([key, title]) => heading(key, title, asked)))),
      h("tbody", data.rows.map(line)),
    ),
    pager(data, "result"),
  ];
}

const classes = (key) => (key in MEASURES ? `of-${key}.figure` : `of-${key}`);

function heading(key, title, asked) {
  if (key === "input" || key === "output") return h(`th.${classes(key)}`, title);
  const isSorted = (asked.sort ?? "status") === key;
  const isDescending = isSorted && asked.descending === "true";
  // The slowest and the dearest are the ones worth seeing first.
  const descending = isSorted ? !isDescending : key in MEASURES && key !== "score";
  const onclick = () => filter({ sort: key, descending: descending || null });
  const order = isSorted && (isDescending ? "descending" : "ascending");
  return h(`th.${classes(key)}`, { "aria-sort": order }, h("button", { onclick, "data-key": key }, title));
}
