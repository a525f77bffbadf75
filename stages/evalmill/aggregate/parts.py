"""Reading a run's Parquet parts in flat memory, also while they are being replaced."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from evalmill.errors import UsageError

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


def retry_if_parts_changed(folders: Sequence[Path], read: Callable[[], T]) -> T:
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
