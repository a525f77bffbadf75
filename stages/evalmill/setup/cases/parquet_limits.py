"""The limit on what a Parquet file may expand to.

Parquet stores a repeated value once, so the sizes that it states are no bound. Nor is counting what has been
read enough: one row of a 500-byte file can unpack to gigabytes.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from evalmill._util.input_limits import MAX_CASE_SIZE, MB
from evalmill.errors import UsageError

ALWAYS_ALLOWED = 256 * MB
MAX_EXPANSION = 2000
"""How many times its size a file may unpack to. Above gzip's, since rows often share a long prompt."""

_VALUE_SIZE = 32  # what a value counts for, besides its bytes
_REPEATING = frozenset({"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"})


class LimitedReader:
    """Reads a Parquet file in small batches, and refuses it once it expands too far."""

    def __init__(self, parquet: Any, file: IO[bytes], path: Path) -> None:
        self._parquet, self._file, self._path = parquet, file, path
        self._left = max(ALWAYS_ALLOWED, MAX_EXPANSION * path.stat().st_size)

    def batches(self, max_rows: int) -> Iterator[Any]:
        """The file's rows, in batches that stay small however they are encoded."""
        parquet = self._parquet
        stated = list(map(self._stated_size, range(parquet.num_row_groups)))
        self._check(sum(stated))
        for index, size in enumerate(stated):
            group = parquet.metadata.row_group(index)
            count = max(group.num_rows, 1)
            if size > MAX_CASE_SIZE * count:
                raise UsageError(f"{self._path}: a case is larger than {MAX_CASE_SIZE // MB} MB. Shorten it.")
            repeated = sum(self._repeated_size(index, at) for at in range(group.num_columns))
            rows = min(max_rows, 1 + 16 * MB * count // max(4 * size, repeated, 1))
            for batch in parquet.iter_batches(rows, [index], use_threads=False):
                self._left -= self._check(sum(map(_unpacked_size, batch.columns)))
                yield batch

    def _check(self, size: int) -> int:
        if size > self._left:
            raise UsageError(
                f"{self._path} unpacks to more than {MAX_EXPANSION:,} times its size. If that is right, save "
                "the cases as JSON Lines."
            )
        return size

    def _stated_size(self, index: int) -> int:
        # `column` aborts the process on damaged metadata, whereas reading no rows raises.
        next(self._parquet.reader.iter_batches(0, [index], use_threads=False), None)
        group = self._parquet.metadata.row_group(index)
        if group.num_columns != self._parquet.metadata.num_columns:
            raise ValueError("a row group's columns differ from its schema")
        chunks = map(group.column, range(group.num_columns))
        return sum(max(chunk.total_uncompressed_size + _VALUE_SIZE * chunk.num_values, 0) for chunk in chunks)

    def _repeated_size(self, index: int, column: int) -> int:
        """Return an upper bound on the bytes that a column of repeated texts unpacks to."""
        metadata = self._parquet.metadata
        group = metadata.row_group(index)
        chunk = group.column(column)
        if chunk.physical_type != "BYTE_ARRAY" or _REPEATING.isdisjoint(chunk.encodings):
            return 0
        bound = int(chunk.total_uncompressed_size * chunk.num_values)
        if bound <= 16 * MB or "DELTA_BYTE_ARRAY" in chunk.encodings:
            return bound
        packed = ParquetFile(
            self._file, metadata=metadata, read_dictionary=[column], buffer_size=MB, pre_buffer=False
        )
        read = partial(
            packed.reader.iter_batches, row_groups=[index], column_indices=[column], use_threads=False
        )
        first = next(read(1), None)  # It comes with the whole dictionary.
        lengths = [_lengths(each).to_pylist() for each in _dictionaries(first[0])] if first else []
        bound = (
            max((length or 0 for each in lengths for length in each), default=0) * chunk.num_values or bound
        )
        if bound > self._left and chunk.num_values > group.num_rows:  # One row's list may hold it all.
            self._check(sum(_unpacked_size(batch[0]) for batch in read(group.num_rows)))
        return bound


def _unpacked_size(array: Any) -> int:
    repeats = (_lengths(each).take(each.indices).sum().as_py() or 0 for each in _dictionaries(array))
    return int(array.nbytes + sum(repeats))


def _lengths(array: Any) -> Any:
    import pyarrow.compute as pc

    return pc.binary_length(array.dictionary)


def _dictionaries(array: Any) -> Iterator[Any]:
    """The dictionary-encoded texts and bytes within an array."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        if kind.value_type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
            yield array
    elif pa.types.is_struct(kind):
        for index in range(kind.num_fields):
            yield from _dictionaries(array.field(index))
    elif pa.types.is_nested(kind):
        yield from _dictionaries(array.values)
