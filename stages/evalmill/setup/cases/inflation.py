"""How far a Parquet file may expand. It stores a repeated value once, so its own sizes do not tell."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from evalmill.errors import UsageError
from evalmill.setup.cases.rows import MAX_CASE_SIZE, MB, TOO_LARGE

ALWAYS_ALLOWED = 256 * MB
MAX_INFLATION = 2000
"""Higher than gzip's, since a long prompt that every row shares is ordinary here."""

_VALUE_SIZE = 32  # what a value counts for, besides its bytes


def bounded_batches(parquet: Any, file: IO[bytes], path: Path, most_rows: int) -> Iterator[Any]:
    """The file's rows, in batches that stay small however they are encoded."""
    allowed = max(ALWAYS_ALLOWED, MAX_INFLATION * path.stat().st_size)
    too_large = UsageError(
        f"{path} unpacks to more than {MAX_INFLATION:,} times its size. If that is right, save the cases "
        "as JSON Lines."
    )
    groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
    stated = list(map(_stated_size, groups))
    if sum(stated) > allowed:
        raise too_large
    for index, (group, size) in enumerate(zip(groups, stated, strict=True)):
        if size > MAX_CASE_SIZE * max(group.num_rows, 1):
            raise UsageError(f"{path}: {TOO_LARGE.partition('.')[0]}. Shorten it.")
        repeated = sum(_repeated_size(parquet, file, index, at) for at in range(group.num_columns))
        rows = min(most_rows, 1 + 16 * MB * max(group.num_rows, 0) // max(4 * size, repeated, 1))
        for batch in parquet.iter_batches(rows, [index], use_threads=False):
            allowed -= sum(map(_unpacked_size, batch.columns))
            if allowed < 0:
                raise too_large
            yield batch


def _stated_size(group: Any) -> int:
    chunks = map(group.column, range(group.num_columns))
    return sum(chunk.total_uncompressed_size + _VALUE_SIZE * chunk.num_values for chunk in chunks)


def _repeated_size(parquet: Any, file: IO[bytes], group: int, column: int) -> int:
    """The most that a column can come to: its dictionary's longest entry, for each of its values."""
    chunk = parquet.metadata.row_group(group).column(column)
    if not chunk.has_dictionary_page or chunk.physical_type != "BYTE_ARRAY":
        return 0
    if (most := int(chunk.total_uncompressed_size * chunk.num_values)) <= 16 * MB:
        return most
    packed = ParquetFile(
        file, metadata=parquet.metadata, read_dictionary=[column], buffer_size=MB, pre_buffer=False
    )
    # The first row comes with the whole dictionary.
    first = next(packed.reader.iter_batches(1, [group], [column], use_threads=False), None)
    lengths = [_lengths(each).to_pylist() for each in _dictionaries(first[0])] if first else []
    longest = max((length or 0 for each in lengths for length in each), default=0)
    return longest * int(chunk.num_values) or most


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
