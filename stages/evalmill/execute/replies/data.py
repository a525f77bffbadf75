"""Looking into JSON that follows no schema."""

from typing import Any

from evalmill._util.jsonio import encode

Data = dict[str, Any]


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
    """The first JSON object in what should be a list of them, or else an empty one."""
    return next(iter(objects(value)), {})
