// The histograms, whose bars filter the table.

import { histogram } from "./charts.js";
import { count, h } from "./dom.js";
import { cleared, linkTo } from "./state.js";

export const MEASURES = { score: "Score", latency_s: "Latency", cost_usd: "Agent cost", output_tokens: "Tokens out" };
export const RANGE = ["measure", "least", "below"];

export function plots(all, group, range) {
  const scope = [group.variant, group.category].filter(Boolean).join(", ");
  return all.map((plot) => panel(plot, scope, range));
}

function panel({ measure, bars, unknown, median }, scope, range) {
  const same = (text, number) => (text == null ? null : Number(text)) === number;
  const isChosen = (bar) => range.measure === measure && same(range.least, bar.least) && same(range.below, bar.below);
  const link = (bar) => ({
    ...linkTo({ ...(isChosen(bar) ? cleared(...RANGE) : { measure, least: bar.least, below: bar.below }), page: null }),
    "data-key": `${measure} ${bar.label}`,
  });
  const empty = h("p.empty", unknown ? "Unknown for every result" : "No results yet");
  const notes = [scope, unknown > 0 && `${count(unknown)} ${measure === "score" ? "unscored" : "unknown"}, not drawn`];
  return h(
    "section.panel.plot",
    { "data-measure": measure },
    h("h2", MEASURES[measure], median != null && h("small", `median ${median}`)),
    bars.length ? histogram(bars, link, isChosen) : empty,
    bars.length > 0 && notes.some(Boolean) && h("p.muted.note", notes.filter(Boolean).join(" · ")),
  );
}
