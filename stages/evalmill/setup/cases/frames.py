"""Readers of typed tables: Parquet files, Arrow tables and DataFrames."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from evalmill._util.input_files import open_seekable
from evalmill._util.input_limits import MB
from evalmill._util.spelt import stored_float
from evalmill.errors import UsageError
from evalmill.setup.cases.roles import Roles
from evalmill.setup.cases.rows import Rows
from evalmill.setup.cases.tables import refuse_repeats
from evalmill.setup.cases.values import json_data

_BATCH = 1024
Columns = list[list[Any]]


def read_parquet(path: Path, roles: Roles) -> Iterator[Rows]:
    yield Rows(str(path), "row", enumerate(_parquet_rows(path), 1), path)


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow.parquet import ParquetFile

    from evalmill.setup.cases.parquet_limits import LimitedReader

    with open_seekable(path) as file:
        try:
            # A buffer grows to whatever size a damaged page states, and only a large file needs one.
            buffer_size = MB if path.stat().st_size > 4 * MB or path.suffix.lower() == ".gz" else 0
            parquet = ParquetFile(file, buffer_size=buffer_size, pre_buffer=False)
            batches = LimitedReader(parquet, file, path).batches(_BATCH)
            yield from _rows(parquet.schema_arrow.names, _arrow_columns(batches), str(path))
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise UsageError(
                f"{path} is not a readable Parquet file ({error}). Write or download it again."
            ) from None


def read_frame(frame: Any) -> Rows | None:
    """Read a DataFrame or an Arrow stream. Returns None for what is no table, such as a single column."""
    if hasattr(frame, "itertuples"):
        # Not through Arrow, which refuses a column that mixes text and numbers.
        if any(name is not None and name not in frame.columns for name in frame.index.names):
            frame = frame.reset_index()
        names, columns = [json_data(str(name)) for name in frame.columns], _pandas_columns(frame)
    else:
        try:
            reader = pa.RecordBatchReader.from_stream(frame)
        except pa.ArrowInvalid:
            return None
        names, columns = reader.schema.names, _arrow_columns(reader)
    return Rows("the table", "row", enumerate(_rows(names, columns, "the table"), 1))


def _rows(names: list[str], batches: Iterable[Columns], place: str) -> Iterator[dict[str, Any]]:
    refuse_repeats(names, place)
    for columns in batches:
        for values in zip(*columns, strict=True):
            if values[0] is not None or any(value is not None for value in values):
                yield dict(zip(names, values))  # noqa: B905, since the keyword doubles its cost


def _arrow_columns(batches: Iterable[Any]) -> Iterator[Columns]:
    for batch in batches:
        for start in range(0, batch.num_rows, _BATCH):
            yield [_arrow_values(column) for column in batch.slice(start, _BATCH).columns]


def _arrow_values(column: Any) -> list[Any]:
    kind, types = column.type, pa.types
    if kind in (pa.string(), pa.large_string(), pa.bool_()) or types.is_integer(kind):
        return list(column.to_pylist())
    if types.is_floating(kind):  # through text, or 0.1 in 32 bits would gain digits
        return [text and stored_float(float(text)) for text in column.cast(pa.string()).to_pylist()]
    if types.is_timestamp(kind):  # Python's own type holds no nanoseconds
        column = column.cast(pa.timestamp("us", kind.tz), safe=False)
    return [json_data(value) for value in column.to_pylist(maps_as_pydicts="lossy")]


def _pandas_columns(frame: Any) -> Iterator[Columns]:
    for start in range(0, len(frame), _BATCH):
        columns = (column for _, column in frame.iloc[start : start + _BATCH].items())
        yield [[_pandas_value(value) for value in column.array] for column in columns]


def _pandas_value(value: Any) -> Any:
    value = json_data(value)
    return stored_float(value) if type(value) is float else value
