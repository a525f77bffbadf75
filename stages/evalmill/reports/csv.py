"""Every result as a row that a spreadsheet can open."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import pyarrow as pa

from evalmill.aggregate.layout import cell_text, printable
from evalmill.aggregate.parts import list_parts, read_batches
from evalmill.aggregate.run import Run
from evalmill.store.schemas import RESULTS

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")


def write(run: Run, file: BinaryIO) -> None:
    write_rows(RESULTS.names, read_batches(list_parts(run.path, "results"), RESULTS.names, 1024), file)


def write_rows(names: Sequence[str], batches: Iterable[pa.RecordBatch], file: BinaryIO) -> None:
    def put(rows: Iterable[Iterable[Any]]) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(rows)
        file.write((printable(text.getvalue()) if file.isatty() else text.getvalue()).encode())

    put([map(_cell, names)])
    for batch in batches:
        put(zip(*map(_cells, batch.columns), strict=True))


def _cells(column: pa.Array) -> Iterable[Any]:
    kind = column.type
    if pa.types.is_timestamp(kind) and kind.tz == "UTC":  # Arrow's own way imports pandas, and is slow.
        return [time and f"{time.isoformat()}+00:00" for time in column.cast(pa.timestamp("us")).to_pylist()]
    values: list[Any] = column.to_pylist()
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return values
    if pa.types.is_string(kind):
        return [_cell(text) if text and _FORMULA.match(text) else text for text in values]
    return map(_cell, values)


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = cell_text(value)
    # The apostrophe makes a spreadsheet show the text instead of running it.
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
