"""A server's JSON, as data that can be stored."""

import json
from typing import Any

from evalmill._util.jsonio import loads_exact, plain

NOT_JSON = object()
MAX_DEPTH = 100
OR_TOO_DEEP = f"or is nested more than {MAX_DEPTH} levels deep"


def decoded(text: str | bytes) -> Any:
    """The data in JSON text. NOT_JSON if it is not JSON, or is nested too deep to be stored."""
    try:
        data = loads_exact(text)  # an integer beyond 64 bits may be the answer
    except (ValueError, RecursionError):
        data = _leniently(text)
    return NOT_JSON if _is_too_deep(data, text) else data


def _leniently(text: str | bytes) -> Any:
    """Read JSON with NaN or lone surrogates, which Python servers write and only `json` accepts."""
    if isinstance(text, str) and not text.lstrip().startswith(("{", "[", '"')):
        return NOT_JSON
    try:
        return plain(json.loads(text))
    except (ValueError, RecursionError):
        return NOT_JSON


def _is_too_deep(data: Any, text: str | bytes) -> bool:
    opened = (
        text.count("[") + text.count("{") if isinstance(text, str) else text.count(b"[") + text.count(b"{")
    )
    if opened <= MAX_DEPTH:
        return False
    level: list[Any] = [[data]]
    for _ in range(MAX_DEPTH + 1):
        inside = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [item for items in inside for item in items if type(item) is dict or type(item) is list]
    return bool(level)
