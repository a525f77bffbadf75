"""One pass over a run's tables in flat memory, which adds up all that a summary needs.

It is plain Python because every run ends with it: loading DuckDB takes 0.1 s and 45 MB, and Arrow's grouping more.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain, pairwise, repeat
from pathlib import Path
from typing import Any

import pyarrow as pa

from evalmill.aggregate.parts import list_parts, read_batches

_USAGE = ("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens", "cost_usd")
_OUTCOME = ("status", "error_stage", "error_kind", "error_message")
_CHECK_FIELDS = ("name", "score", "passed")
_RESULTS = (
    *("variant", "score", "category", "finish_reason", "latency_s", "judge_cost_usd", "served_model"),
    *_OUTCOME,
    *_USAGE,
    *(f"scores.list.element.{name}" for name in _CHECK_FIELDS),
)


class RowGroup:
    """Some or all of a batch's rows. A column becomes a Python list when it is first asked for."""

    def __init__(self, column: Callable[[str], list[Any]], places: list[int] | None = None) -> None:
        self._column, self._places = column, places

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> "RowGroup":
        return cls(cache(lambda name: batch[name].to_pylist()))

    def __getitem__(self, name: str) -> list[Any]:
        values = self._column(name)
        return values if self._places is None else [*map(values.__getitem__, self._places)]

    def having(self, name: str, wanted: object) -> "RowGroup":
        """The rows that have this value in a column."""
        values = self._column(name)
        places = range(len(values)) if self._places is None else self._places
        return RowGroup(self._column, [at for at in places if values[at] == wanted])

    def split(self, name: str) -> Iterator[tuple[Any, "RowGroup"]]:
        """Each value of a column, with the rows that have it."""
        values = self[name]
        if values and values.count(values[0]) == len(values):
            yield values[0], self
            return
        groups = defaultdict(list)
        for at, value in zip(self._places or range(len(values)), values, strict=True):
            groups[value].append(at)
        for value, places in groups.items():
            yield value, RowGroup(self._column, places)


class Sum:
    """The sum of a column's known values."""

    def __init__(self) -> None:
        self.value: Any = 0
        self.known = 0

    def add(self, values: Sequence[float | None]) -> None:
        self.value += sum(filter(None, values))
        self.known += len(values) - values.count(None)

    @property
    def mean(self) -> float | None:
        return self.value / self.known if self.known else None


class UsageTotals:
    """The tokens and cost of some rows."""

    def __init__(self, columns: Sequence[str] = _USAGE) -> None:
        self.rows = 0
        self.sums = {name: Sum() for name in columns}

    def add(self, rows: RowGroup) -> None:
        for name, total in self.sums.items():
            total.add(values := rows[name])
        self.rows += len(values)

    def whole(self, name: str) -> Any:
        """A column's sum, or None unless every row knows its part."""
        return self.sums[name].value if 0 < self.rows == self.sums[name].known else None


class VerdictCounts:
    """The verdicts of a group of rows. A task is held only until all its `tries` are in."""

    def __init__(self, tries: int) -> None:
        self.statuses: Counter[str] = Counter()
        self.scores = Sum()
        self._tries = tries
        self._open: dict[str, tuple[int, int, int]] = {}
        self._closed: Counter[tuple[int, int, int]] = Counter()

    def add(self, rows: RowGroup) -> None:
        statuses, scores = rows["status"], rows["score"]
        self.statuses.update(statuses)
        self.scores.add(scores)  # An error has none.
        for task, status in zip(rows["task_id"], statuses, strict=True) if self._tries > 1 else ():
            seen, verdicts, passes = self._open.pop(task, (0, 0, 0))
            counts = seen + 1, verdicts + (status != "error"), passes + (status == "passed")
            if counts[0] < self._tries:
                self._open[task] = counts
            else:
                self._closed[counts] += 1

    def tasks(self) -> Counter[tuple[int, int, int]]:
        """How many tasks there are with each (rows, verdicts, passes)."""
        if self._tries > 1:
            return self._closed + Counter(self._open.values())
        return Counter({(1, 1, 1): self.statuses["passed"], (1, 1, 0): self.statuses["failed"]})


class VariantTotals:
    """What one variant's rows add up to."""

    def __init__(self, tries: int) -> None:
        self.verdicts = VerdictCounts(tries)
        self.categories: dict[str | None, VerdictCounts] = defaultdict(lambda: VerdictCounts(tries))
        self.check_verdicts: dict[str | None, Counter[bool | None]] = defaultdict(Counter)
        self.check_scores: dict[str | None, Sum] = defaultdict(Sum)
        self.causes: Counter[tuple[str, str | None, str | None]] = Counter()
        """The rows with each status, stage and kind of error."""
        self.examples: dict[tuple[str, str | None, str | None], str] = {}
        self.cut_off = 0
        self.latencies_ms: Counter[float] = Counter()
        self.served_models: Counter[str] = Counter()
        self.answers, self.judging = UsageTotals(), UsageTotals(["judge_cost_usd"])
        self.calls: dict[str, UsageTotals] = defaultdict(UsageTotals)
        self.models: dict[str, set[str]] = defaultdict(set)
        """The models that each role called."""

    def add_results(self, rows: RowGroup) -> None:
        self.verdicts.add(rows)
        for category, own in rows.split("category"):
            self.categories[category].add(own)
        self.cut_off += rows["finish_reason"].count("length")
        # To the millisecond, so that there are few distinct values however many rows there are.
        self.latencies_ms.update([(it * 1000 + 0.5) // 1 for it in rows["latency_s"] if it is not None])
        self.served_models.update(filter(None, rows["served_model"]))
        self.answers.add(rows)
        self.judging.add(rows)
        if any(rows["error_kind"]) or "error" in rows["status"]:
            self._add_causes(rows)

    def _add_causes(self, rows: RowGroup) -> None:
        for status, stage, kind, message, *usage in zip(*(rows[it] for it in _OUTCOME + _USAGE), strict=True):
            if kind or status == "error":
                self.causes[cause := (status, stage, kind)] += 1
                if message:
                    self.examples[cause] = min(message, self.examples.get(cause, message))
            # A request that the provider refused brought no usage, and leaves that of the answers known.
            if status == "error" and stage != "judge" and usage.count(None) == len(usage):
                self.answers.rows -= 1

    def add_checks(self, scores: RowGroup) -> None:
        for name, own in scores.split("name"):
            self.check_verdicts[name].update(own["passed"])
            self.check_scores[name].add(own["score"])

    def add_calls(self, calls: RowGroup) -> None:
        for role, own in calls.split("role"):
            self.calls[role].add(own)
            self.models[role].update(filter(None, own["name"]))


def most_tries(parts: Sequence[Path]) -> int:
    """A bound on the rows that one task has. Recorded tries bring their own numbers, so no setting tells."""
    return len({number for batch in read_batches(parts, ["repeat"]) for number in batch[0].to_pylist()})


def add_up(folder: Path) -> dict[str, VariantTotals]:
    """The totals of each variant; empty ones for any other name."""
    results = list_parts(folder, "results")
    tries = most_tries(results)
    totals: dict[str, VariantTotals] = defaultdict(lambda: VariantTotals(tries))
    for batch in read_batches(results, (*_RESULTS, "task_id") if tries > 1 else _RESULTS):
        rows = RowGroup.of(batch)
        for variant, own in rows.split("variant"):
            totals[variant].add_results(own)
        for variant, own in _scores(batch["scores"], rows["variant"]).split("variant"):
            totals[variant].add_checks(own)
    for batch in read_batches(list_parts(folder, "traces"), ("variant", "kind", "role", "name", *_USAGE)):
        for variant, own in RowGroup.of(batch).having("kind", "model_call").split("variant"):
            totals[variant].add_calls(own)
    return totals


def _scores(lists: pa.ListArray, variants: list[str]) -> RowGroup:
    """A row for each check of each result."""
    offsets = lists.offsets.to_pylist()
    scores = lists.values[offsets[0] : offsets[-1]]
    columns = {name: scores.field(name).to_pylist() for name in _CHECK_FIELDS}
    lengths = [end - start for start, end in pairwise(offsets)]
    columns["variant"] = list(chain.from_iterable(map(repeat, variants, lengths)))
    return RowGroup(columns.__getitem__)
