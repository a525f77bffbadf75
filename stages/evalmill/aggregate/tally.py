"""One pass over a run's tables, which counts all that a summary needs. It reads no input or output."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from evalmill.aggregate.folds import Fold, TaskFold, compute, where
from evalmill.aggregate.parts import list_parts
from evalmill.aggregate.parts import read_batches as _batches

Row = dict[str, Any]

USAGE = ("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens", "cost_usd")

_OUTCOME = ("variant", "status", "error_stage", "error_kind", "finish_reason")
_CHECKS = tuple(f"scores.list.element.{name}" for name in ("name", "score", "passed"))
_RESULTS = (*_OUTCOME, *USAGE, *_CHECKS, "score", "category", "error_message", "latency_s", "judge_cost_usd")


def read_batches(parts: Sequence[Path], columns: Sequence[str]) -> Iterable[pa.Table]:
    return (pa.Table.from_batches([batch]) for batch in _batches(parts, columns))


@dataclass
class Counts:
    """The verdicts of one variant, or of one group of its rows."""

    statuses: Counter[str] = field(default_factory=Counter)
    score_sum: float = 0.0
    scores: int = 0
    tries: Counter[tuple[int, int]] = field(default_factory=Counter)
    most_rows: int = 1


@dataclass
class Tally:
    """What one variant's rows add up to."""

    counts: Counts = field(default_factory=Counts)
    categories: dict[str | None, Counts] = field(default_factory=dict)
    outcomes: list[Row] = field(default_factory=list)
    checks: list[Row] = field(default_factory=list)
    roles: list[Row] = field(default_factory=list)
    latencies: dict[float, int] = field(default_factory=dict)


class Counting:
    """Counts verdicts by some keys, and by task too where tasks have several tries."""

    def __init__(self, keys: Sequence[str], tries: int) -> None:
        self._keys = keys
        self._rows = Fold([*keys, "status"], rows=("count", None), **_summed("score"))
        self._tasks = TaskFold(keys, tries) if tries > 1 else None

    def add(self, table: pa.Table) -> None:
        self._rows.add(table)
        if self._tasks:
            self._tasks.add(table)

    def counts(self) -> dict[tuple[Any, ...], Counts]:
        found: dict[tuple[Any, ...], Counts] = defaultdict(Counts)
        for row in self._rows.rows():
            counts = found[tuple(row[key] for key in self._keys)]
            counts.statuses[row["status"]] += row["rows"]
            if row["status"] != "error":
                counts.score_sum += row["score"] or 0.0
                counts.scores += row["score_known"]
                if not self._tasks:
                    counts.tries[1, int(row["status"] == "passed")] += row["rows"]
        for row in self._tasks.rows() if self._tasks else ():
            counts = found[tuple(row[key] for key in self._keys)]
            counts.tries[row["rows"] - row["errors"], row["passes"]] += row["tasks"]
            counts.most_rows = max(counts.most_rows, row["rows"])
        return found


def most_tries(parts: Sequence[Path]) -> int:
    """A bound on the rows that one task has. Recorded tries bring their own numbers, so no setting tells."""
    ends = [compute("min_max", table["repeat"]).as_py() for table in read_batches(parts, ["repeat"])]
    return int(max(end["max"] for end in ends) - min(end["min"] for end in ends) + 1) if ends else 1


def tally_run(folder: Path) -> dict[str, Tally]:
    """A tally for each variant; an empty one for any other name."""
    tallies: dict[str, Tally] = defaultdict(Tally)
    _tally_results(list_parts(folder, "results"), tallies)
    for row in _usage_by_role(list_parts(folder, "traces")):
        tallies[row["variant"]].roles.append(row)
    return tallies


def _tally_results(parts: Sequence[Path], tallies: dict[str, Tally]) -> None:
    tries = most_tries(parts)
    overall, categories = Counting(["variant"], tries), Counting(["variant", "category"], tries)
    outcomes = Fold(
        _OUTCOME, rows=("count", None), example=("min", "error_message"), **_summed(*USAGE, "judge_cost_usd")
    )
    checks = Fold(["variant", "name", "passed"], rows=("count", None), **_summed("score"))
    latencies = Fold(["variant", "latency_s"], rows=("count", None))
    for table in read_batches(parts, (*_RESULTS, "task_id") if tries > 1 else _RESULTS):
        overall.add(table)
        categories.add(table)
        outcomes.add(table)
        checks.add(_check_rows(table))
        latencies.add(_latency_rows(table))
    for (variant,), counts in overall.counts().items():
        tallies[variant].counts = counts
    for (variant, category), counts in categories.counts().items():
        tallies[variant].categories[category] = counts
    for row in outcomes.rows():
        tallies[row["variant"]].outcomes.append(row)
    for row in checks.rows():
        tallies[row["variant"]].checks.append(row)
    for row in latencies.rows():
        if row["latency_s"] is not None:
            tallies[row["variant"]].latencies[row["latency_s"]] = row["rows"]


def _check_rows(table: pa.Table) -> pa.Table:
    lists = pa.concat_arrays(table["scores"].chunks)
    scores = compute("list_flatten", lists)
    variants = compute("take", table["variant"], compute("list_parent_indices", lists))
    return pa.Table.from_struct_array(scores).append_column("variant", variants)


def _latency_rows(table: pa.Table) -> pa.Table:
    # To the millisecond, so that there are few distinct values however many rows there are.
    rounded = compute("round", table["latency_s"], RoundOptions=3)
    return pa.Table.from_arrays([table["variant"], rounded], names=["variant", "latency_s"])


def _usage_by_role(parts: Sequence[Path]) -> Iterable[Row]:
    roles = Fold(["variant", "role", "name"], rows=("count", None), **_summed(*USAGE))
    for table in read_batches(parts, ("variant", "kind", "role", "name", *USAGE)):
        roles.add(where(table, compute("starts_with", table["kind"], MatchSubstringOptions="model_call")))
    return roles.rows()


def _summed(*columns: str) -> dict[str, tuple[str, str | None]]:
    """Each column's sum, and in how many rows it is known."""
    sums = {column: ("sum", column) for column in columns}
    return {**sums, **{f"{column}_known": ("count", column) for column in columns}}
