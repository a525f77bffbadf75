"""litellm's table of models, read one row at a time without importing litellm."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import orjson

from evalmill._util.jsonio import encode

Row = dict[str, Any]


def describe(provider: str, name: str) -> Row:
    """What the table says of a provider's model; empty if it is not there."""
    if row := lookup(f"{provider}/{name}"):
        return row
    # A bare key belongs to one provider, whose prices say nothing of a self-hosted namesake.
    row = lookup(name)
    return row if row.get("litellm_provider", "").startswith(provider) else {}


@lru_cache(maxsize=256)
def lookup(key: str) -> Row:
    """The row under this key. Parsing the whole file would take ten times as long as finding it."""
    opening = b"\n    " + encode(key) + b": {"
    with _table() as table:
        start = table.find(opening)
        if start < 0:
            return {}
        end = table.find(b"\n    }", start) + len(b"\n    }")
        row: Row = orjson.loads(table[start + len(opening) - 1 : end])
    return lookup(row["alias_of"]) if "alias_of" in row else row


@contextmanager
def _table() -> Iterator[mmap.mmap]:
    spec = find_spec("litellm")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("litellm is not installed.", name="litellm")
    path = Path(spec.origin).with_name("model_prices_and_context_window_backup.json")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as table:
        yield table
