"""Filtering and grouping a stream of Arrow tables in flat memory. The one user of pyarrow's private modules."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

# Their public fronts re-export these very objects, as a test holds, but cost more than a small run's whole
# summary: pyarrow.compute writes some 300 docstrings as it is imported, and pyarrow.acero imports pandas.
from pyarrow import _acero, _compute

from evalmill_pipeline.checkpoint.columns import integers

_GROUPS_HELD = 16_384


def compute(function: str, *arguments: Any, **options: Any) -> Any:
    """Call one of Arrow's compute functions. Options are given as `OptionsClass=argument`."""
    built = [getattr(_compute, name)(value) for name, value in options.items()]
    operands = [integers([each])[0] if isinstance(each, int) else each for each in arguments]
    return _compute.call_function(function, operands, *built)


def where(table: pa.Table, mask: pa.ChunkedArray) -> pa.Table:
    return compute("filter", table, mask)


Measures = Mapping[str, tuple[str, str | None]]
"""By the name of its result: `count`, `sum`, `min` or `max`, and of which column. None counts rows."""


def _group(table: pa.Table, keys: Sequence[str], measures: Measures) -> pa.Table:
    aggregates = [
        ([column], f"hash_{function}", None, name) if column else ([], "hash_count_all", None, name)
        for name, (function, column) in measures.items()
    ]
    plan = [
        _acero.Declaration("table_source", _acero.TableSourceNodeOptions(table)),
        _acero.Declaration("aggregate", _acero.AggregateNodeOptions(aggregates, keys=list(keys))),
    ]
    return _acero.Declaration.from_sequence(plan).to_table(use_threads=False)


class Fold:
    """A GROUP BY over a stream of tables, which holds the groups and never the rows."""

    def __init__(self, keys: Sequence[str], **measures: tuple[str, str | None]) -> None:
        self._keys = keys
        self._measures = measures
        self._merges = {name: ("sum" if how == "count" else how, name) for name, (how, _) in measures.items()}
        self._held: list[pa.Table] = []
        self._limit = _GROUPS_HELD

    def add(self, table: pa.Table) -> None:
        self._held.append(_group(table, self._keys, self._measures))
        if sum(map(len, self._held)) > self._limit:
            kept = self._keep(self._merged())
            self._held, self._limit = [kept], max(_GROUPS_HELD, 2 * len(kept))

    def rows(self) -> list[dict[str, Any]]:
        return self._merged().to_pylist() if self._held else []

    def _merged(self) -> pa.Table:
        if len(self._held) == 1:
            return self._held[0]
        return _group(pa.concat_tables(self._held), self._keys, self._merges)

    def _keep(self, groups: pa.Table) -> pa.Table:
        return groups


class TaskFold(Fold):
    """Counts the tasks that have each number of rows, verdicts and passes.

    A task is let go once all its `tries` are in, so only those still open are held.
    """

    def __init__(self, keys: Sequence[str], tries: int) -> None:
        super().__init__(
            [*keys, "task_id"], rows=("count", None), errors=("sum", "is_error"), passes=("sum", "is_pass")
        )
        self._tries = tries
        self._tasks = Fold([*keys, "rows", "errors", "passes"], tasks=("count", None))

    def add(self, table: pa.Table) -> None:
        for name, status in (("is_error", "error"), ("is_pass", "passed")):
            table = table.append_column(
                name, compute("starts_with", table["status"], MatchSubstringOptions=status)
            )
        super().add(table)

    def rows(self) -> list[dict[str, Any]]:
        if self._held:
            self._tasks.add(self._merged())
            self._held = []
        return self._tasks.rows()

    def _keep(self, groups: pa.Table) -> pa.Table:
        whole = compute("greater_equal", groups["rows"], self._tries)
        self._tasks.add(where(groups, whole))
        return where(groups, compute("invert", whole))
