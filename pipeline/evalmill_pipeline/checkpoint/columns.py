"""Arrow columns built straight from bytes: `pyarrow.array` holds the GIL, and imports pandas if it can."""

from array import array
from collections.abc import Iterable
from itertools import accumulate

import pyarrow as pa
import pyarrow.json

_LONGEST_LINE = 900_000
"""Arrow's JSON parser refuses a line of over a million bytes."""


def integers(values: Iterable[int]) -> pa.Array:
    packed = values if isinstance(values, array) else array("q", values)
    return pa.Array.from_buffers(pa.int64(), len(packed), [None, pa.py_buffer(packed)])


def blobs(values: list[bytes]) -> pa.Array:
    offsets = array("q", accumulate(map(len, values), initial=0))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers)


def from_json_lines(lines: bytes, schema: pa.Schema) -> pa.Table:
    """The lines as a table. A missing key is a null, a time is a whole number, and a wrong type is an error."""
    as_read = pa.schema([it.with_type(pa.int64()) if pa.types.is_timestamp(it.type) else it for it in schema])
    if _has_long_line(lines):
        import json

        return pa.Table.from_pylist([json.loads(line) for line in lines.splitlines()], schema)
    table = pyarrow.json.read_json(
        pa.BufferReader(lines),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
        pyarrow.json.ParseOptions(explicit_schema=as_read, unexpected_field_behavior="error"),
    )
    typed = [[chunk.view(it.type) for chunk in table[it.name].chunks] for it in schema]
    return pa.Table.from_arrays([pa.chunked_array(chunks) for chunks in typed], schema=schema)


def _has_long_line(lines: bytes) -> bool:
    start = 0
    while len(lines) - start > _LONGEST_LINE:
        if not (start := lines.rfind(b"\n", start, start + _LONGEST_LINE) + 1):
            return True
    return False
