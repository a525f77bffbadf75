"""JSON from a server that follows no schema."""

import json
from typing import Any

import msgspec

from evalmill.jsonio import encode, plain

Data = dict[str, Any]

NOT_JSON = object()
MAX_DEPTH = 100
OR_TOO_DEEP = f"or is nested more than {MAX_DEPTH} levels deep"

# orjson would round an integer beyond 64 bits, and that may be the answer.
_decode = msgspec.json.Decoder().decode


def decoded(text: str | bytes) -> Any:
    """NOT_JSON also stands for data that is nested too deep to be stored."""
    try:
        data = _decode(text)
    except (ValueError, RecursionError):
        data = _leniently(text)
    return NOT_JSON if len(text) > 2 * MAX_DEPTH and _is_too_deep(data, text) else data


def _leniently(text: str | bytes) -> Any:
    """Python servers also write NaN and lone surrogates."""
    if isinstance(text, str) and not text.lstrip().startswith(("{", "[", '"')):
        return NOT_JSON
    try:
        return plain(json.loads(text))
    except (ValueError, RecursionError):
        return NOT_JSON


def _is_too_deep(data: Any, text: str | bytes) -> bool:
    opened = text.count("[") + text.count("{") if isinstance(text, str) else sum(map(text.count, b"[{"))
    if opened <= MAX_DEPTH:
        return False
    level: list[Any] = [[data]]
    for _ in range(MAX_DEPTH + 1):
        inside = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [item for items in inside for item in items if type(item) is dict or type(item) is list]
    return bool(level)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else encode(value).decode()


def first(mapping: Any, *keys: str) -> Any:
    """The value under the first of these keys that has one. An empty one counts only if no other does."""
    empty = None
    if isinstance(mapping, dict):
        for key in keys:
            if value := mapping.get(key):
                return value
            empty = value if empty is None else empty
    return empty


def objects(value: Any) -> list[Data]:
    """The JSON objects in what should be a list of them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def first_object(value: Any) -> Data:
    """Of what should be a list of them; empty if there is none."""
    for item in value if isinstance(value, list) else ():
        if isinstance(item, dict):
            return item
    return {}
