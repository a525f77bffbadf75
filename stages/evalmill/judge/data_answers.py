"""Where the answer is in an agent's JSON data, for checks that would otherwise find it anywhere."""

from shlex import quote
from typing import Any

from evalmill._util.jsonio import encode
from evalmill.errors import Fault
from evalmill.judge.base import listed
from evalmill.models.decoding import decoded
from evalmill.records import ANSWER_KEYS, Task


def answer_within(text: str, task: Task) -> str:
    """The part of the data that is the answer. Raises Fault if several could be."""
    data, path = decoded(text), ""
    if not isinstance(data, dict | list) or any(map(_is_data, listed(task.expected))):
        return text
    while parts := _candidates(data, path):
        if not path and isinstance(data, list) and len(parts) == 1:  # Only a lone position counts from 1.
            parts = {"0": data[0]}
        (key, data), *others = parts.items()
        if any(other != data for _, other in others):
            raise Fault("no_evidence", _which(parts, path, task))
        path = f"{path}{key}."
    return data if isinstance(data, str) else encode(data).decode()


def _is_data(expected: str) -> bool:
    return isinstance(decoded(expected), dict | list)


def _candidates(data: Any, path: str) -> dict[str, Any]:
    """The parts that may be the answer. None, if it is one value or a list of plain ones."""
    if isinstance(data, dict):
        named = {key: data[key] for key in ANSWER_KEYS if key in data}
        stated = {key: value for key, value in named.items() if value is not None}
        return stated or named or data
    if isinstance(data, list) and any(isinstance(item, dict | list) for item in data):
        return {str(place): item for place, item in enumerate(data, 0 if path else 1)}  # (answer, passages)
    return {}


def _which(parts: dict[str, Any], path: str, task: Task) -> str:
    problem = f"The answer could be any of {', '.join([*parts][:10])} in the agent's data."
    if "reply" in task.recorded:
        return f"{problem} Give its whole path in the row, with --field output=PATH."
    likeliest = next((key for key, part in parts.items() if isinstance(part, str)), next(iter(parts)))
    example = quote(f"output={path}{likeliest}")
    return f"{problem} Say which, as in --field {example}, or take all of it with --field 'output=$'."
