"""Reading and grouping a run's Parquet parts in flat memory."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

# Their public fronts cost more than a small run's whole summary: pyarrow.compute writes some 300
# docstrings as it is imported, and pyarrow.acero, like pa.scalar and pa.array, imports pandas.
from pyarrow import _acero, _compute

from evalmill.errors import UsageError
from evalmill_pipeline.columns import integers

T = TypeVar("T")

_BATCH_ROWS = 16_384
_ATTEMPTS = 8
_PART = re.compile(r"part-[0-9]{6}\.parquet")
_KEYS = ("variant", "task_id", "repeat")


def list_parts(folder: Path, table: str) -> list[Path]:
    parts = sorted(
        part for part in (folder / table).glob("*.parquet") if not part.name.startswith((".", "_"))
    )
    for part in parts:
        if not _PART.fullmatch(part.name):
            raise UsageError(
                f"{part} is not one of the run's own files, and its rows would be counted. "
                f"To move it away: {resume_command(folder)}"
            )
    return parts


def resume_command(folder: Path) -> str:
    return f"evalmill resume {shlex.quote(str(folder))}"


def refuse_copies(folder: Path) -> None:
    """A part only grows at its end, so a copy of any age starts with the same row."""
    parts, seen = list_parts(folder, "results"), dict[str, Path]()
    for part in parts if len(parts) > 1 else ():
        first = next(_read_part(part, _KEYS, 1), None)
        if first and (original := seen.setdefault(str(first.to_pylist()), part)) != part:
            raise UsageError(f"{part} repeats rows of {original.name}. Move the copy out of the folder.")


def count_pending(folder: Path, variant: str, total: int, rows: int) -> int:
    if rows > total:
        raise UsageError(
            f"{folder / 'results'} holds {rows:,} rows of {variant}, which should have {total:,} at most, so "
            f"no figure would be right. To move stray files away: {resume_command(folder)}"
        )
    return total - rows


def steadily(folders: Sequence[Path], read: Callable[[], T]) -> T:
    """Call `read`, and again if it failed because a running evalmill replaced a part under it."""
    for _ in range(_ATTEMPTS - 1):
        before = _stamps(folders)
        try:
            return read()
        except Exception:
            if _stamps(folders) == before:
                raise
    return read()


def _stamps(folders: Sequence[Path]) -> set[tuple[Path, int, int]]:
    stamps = set()
    for folder in folders:
        for part in (*list_parts(folder, "results"), *list_parts(folder, "traces")):
            with suppress(FileNotFoundError):
                stamps.add((part, (facts := part.stat()).st_size, facts.st_mtime_ns))
    return stamps


def read_batches(parts: Sequence[Path], columns: Sequence[str]) -> Iterator[pa.Table]:
    """The columns, in tables of a similar size however large or small the parts are."""
    held: list[pa.RecordBatch] = []
    rows = 0
    for part in parts:
        for batch in _read_part(part, columns):
            held.append(batch)
            rows += batch.num_rows
            if rows >= _BATCH_ROWS:
                yield pa.Table.from_batches(held)
                held, rows = [], 0
    if rows:
        yield pa.Table.from_batches(held)


def _read_part(part: Path, columns: Sequence[str], rows: int = _BATCH_ROWS) -> Iterator[pa.RecordBatch]:
    with opened(part) as file:
        yield from file.iter_batches(rows, columns=list(columns), use_threads=False)


@contextmanager
def opened(part: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pa.OSFile(str(part)) as source:
            yield pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UsageError(
            f"{part} cannot be read ({str(error).strip()}). To repair it: {resume_command(part.parent.parent)}"
        ) from error


def compute(function: str, *arguments: Any, **options: Any) -> Any:
    """Call one of Arrow's compute functions. Options are given as `OptionsClass=argument`."""
    built = [getattr(_compute, name)(value) for name, value in options.items()]
    operands = [integers([each])[0] if isinstance(each, int) else each for each in arguments]
    return _compute.call_function(function, operands, *built)


def where(table: pa.Table, mask: pa.ChunkedArray) -> pa.Table:
    return compute("filter", table, mask)


Measures = Mapping[str, tuple[str, str | None]]
"""By the name of its result: `count`, `sum`, `min` or `max`, and of which column. None counts rows."""


def group(table: pa.Table, keys: Sequence[str], measures: Measures) -> pa.Table:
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
        self._limit = _BATCH_ROWS

    def add(self, table: pa.Table) -> None:
        self._held.append(group(table, self._keys, self._measures))
        if sum(map(len, self._held)) > self._limit:
            kept = self._keep(self._merged())
            self._held, self._limit = [kept], max(_BATCH_ROWS, 2 * len(kept))

    def rows(self) -> list[dict[str, Any]]:
        return self._merged().to_pylist() if self._held else []

    def _merged(self) -> pa.Table:
        if len(self._held) == 1:
            return self._held[0]
        return group(pa.concat_tables(self._held), self._keys, self._merges)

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
