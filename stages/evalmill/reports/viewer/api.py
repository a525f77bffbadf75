"""The routes that the page calls, and their answers as JSON data."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from evalmill.aggregate.compare import compare
from evalmill.aggregate.parts import retry_if_parts_changed
from evalmill.aggregate.sql import Connection
from evalmill.aggregate.types import Comparison
from evalmill.aggregate.variant_ref import VariantRef
from evalmill.errors import UsageError
from evalmill.reports.viewer import changes
from evalmill.reports.viewer.cells import Row
from evalmill.reports.viewer.overview import overview
from evalmill.reports.viewer.plots import plots
from evalmill.reports.viewer.queries import (
    ApiQuery,
    ChangesQuery,
    GroupQuery,
    PairQuery,
    RowsQuery,
    RunQuery,
    TaskQuery,
)
from evalmill.reports.viewer.runs import ServedRuns, UnknownResource, stamp
from evalmill.reports.viewer.table import TaskTable
from evalmill.reports.viewer.transcript import transcript


class ViewerApi:
    """Validates a request's parameters and answers it, from a cache while the run is unchanged."""

    def __init__(self, runs: ServedRuns, db: Connection) -> None:
        self._runs = runs
        self._table = TaskTable(db)
        self._routes: dict[str, tuple[type[ApiQuery], Callable[[Any], object]]] = {
            "runs": (ApiQuery, lambda _: runs.listing()),
            "overview": (RunQuery, self._overview),
            "plots": (GroupQuery, self._plots),
            "rows": (RowsQuery, self._rows),
            "task": (TaskQuery, self._task),
            "comparison": (PairQuery, self._comparison),
            "changes": (ChangesQuery, self._changes),
        }

    def answer(self, route: str, parameters: Mapping[str, str]) -> object:
        if route not in self._routes:
            raise UnknownResource("There is nothing at this address.")
        kind, answer = self._routes[route]
        try:
            asked = msgspec.convert(parameters, kind, strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"The address is not valid: {error}.") from None
        return answer(asked)

    def prepare(self) -> None:
        """Read the first run, so that a damaged one is refused now and the first screen need not wait."""
        first = {"run": next(iter(self._runs.folders))}
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda route: self.answer(route, first), ("overview", "plots")))

    def _overview(self, asked: RunQuery) -> Row:
        folder = self._runs.folder(asked.run)
        return _overview_at(folder, stamp(folder))

    def _plots(self, asked: GroupQuery) -> list[Row]:
        folder = self._runs.folder(asked.run)
        return _plots_at(folder, asked, stamp(folder))

    def _rows(self, asked: RowsQuery) -> Row:
        folder = self._runs.folder(asked.run)
        return retry_if_parts_changed([folder], lambda: self._table.page(folder, asked))

    def _task(self, asked: TaskQuery) -> Row:
        side = self._runs.side(asked.run, asked.variant)
        return retry_if_parts_changed([side.folder], lambda: transcript(side, asked.task, asked.repeat))

    def _comparison(self, asked: PairQuery) -> Row:
        return changes.verdict(self._compared(asked)[2])

    def _changes(self, asked: ChangesQuery) -> Row:
        a, b, found = self._compared(asked)
        return retry_if_parts_changed([a.folder, b.folder], lambda: changes.changed_tasks(a, b, found, asked))

    def _compared(self, asked: PairQuery) -> tuple[VariantRef, VariantRef, Comparison]:
        a, b = self._runs.side(asked.a, asked.a_variant), self._runs.side(asked.b, asked.b_variant)
        with _one_comparison:
            return a, b, _comparison_at(a, b, stamp(a.folder), stamp(b.folder))


# The page asks for a verdict and its tasks at once. The second request waits, and finds the first's answer.
_one_comparison = threading.Lock()


@lru_cache(maxsize=32)
def _overview_at(folder: Path, _stamp: str) -> Row:
    return overview(folder)


@lru_cache(maxsize=128)
def _plots_at(folder: Path, group: GroupQuery, _stamp: str) -> list[Row]:
    return retry_if_parts_changed([folder], lambda: plots(folder, group))


@lru_cache(maxsize=2)
def _comparison_at(a: VariantRef, b: VariantRef, *_stamps: str) -> Comparison:
    return compare(a, b)
