"""JSON inside a model's prose."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from math import inf
from typing import Any

_OPENING = r'\{\s*+["}]|\[\s*+\{'
_FENCED = r"(?s)```(?i:json)?(.*)```"
MAX_DEPTH = 100
_TOO_DEEP = f"It is nested more than {MAX_DEPTH} levels deep"
_MAX_FALSE_STARTS = 100  # Each costs a pass over the text.

_BLANK = r"(?:\s++|(?://|\#)[^\n}]{0,300}+|/\*[^*]{0,300}+\*/){0,9}+"
_KEY = r"""["'][\w ]{1,40}["']\s*+:"""
# A string ends at the quote before the next key, or at the text's last one.
_MEMBER = rf"""(?sx)
    {_BLANK} ["'](?P<key>[\w ]{{1,40}})["']\s*+: {_BLANK}
    (?: (?P<quote>["'])(?P<text>.*?)(?P=quote) (?={_BLANK} (?:,{_BLANK}{_KEY} | ,?{_BLANK}\}}[^"]{{0,500}}+\Z))
      | (?P<word>[-+.\w]++) )
    {_BLANK} (?: ,?{_BLANK}(?P<last>\}}) | , )
"""


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


# Standard json, for raw_decode and for errors that give their position.
_strict = json.JSONDecoder(parse_constant=_refuse)
_lenient = json.JSONDecoder(parse_constant=_refuse, strict=False)


def whole_json(text: str) -> Any:
    """The value that is all of the text, or all of its one code block. Raises ValueError."""
    fenced = re.fullmatch(_FENCED, text.strip()) if "`" in text else None
    try:
        return _bounded(_strict.decode(fenced[1] if fenced else text))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def json_or_text(value: Any) -> Any:
    """Parse a text that is all JSON. Any other value is returned as it is."""
    try:
        return whole_json(value) if isinstance(value, str) else value
    except ValueError:
        return value


def embedded_json(text: str) -> Iterator[tuple[Any, int]]:
    """Each outermost object, or list of objects, and where it ends. The parts of a broken one are skipped."""
    position, false_starts = 0, 0
    while false_starts < _MAX_FALSE_STARTS and (opening := re.compile(_OPENING).search(text, position)):
        try:
            value, position = _lenient.raw_decode(text, opening.start())
            _bounded(value)
        except json.JSONDecodeError as error:
            position, false_starts = max(error.pos, opening.start() + 1), false_starts + 1
        except (ValueError, RecursionError):
            return
        else:
            yield value, position


def loose_object(text: str) -> tuple[dict[str, str], int] | None:
    """The last outermost object, if it is flat, and where it ends. Its values are left as they are written.

    It may have what JSON forbids: stray backslashes and quotes, single quotes, comments and a last comma.
    """
    position = depth = 0
    for brace in re.finditer("[{}]", text):
        if brace[0] == "{" and not depth:
            position = brace.end()
        depth = max(depth + (1 if brace[0] == "{" else -1), 0)
    members: dict[str, str] = {}
    while position and (member := re.compile(_MEMBER).match(text, position)):
        if (key := member["key"].lower()) in members:
            break
        members[key], position = member["word"] or member["text"], member.end()
        if member["last"]:
            return members, position
    return None


def _bounded(value: Any) -> Any:
    """Refuse a value that nests too deep for a schema to follow, or that holds an infinite number."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if inf in level or -inf in level:
            raise ValueError("A number in it is too large")
        nested = [
            item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)
        ]
        if not nested:
            return value
        level = list(chain.from_iterable(nested))
    raise ValueError(_TOO_DEEP)


def same_json(left: Any, right: Any) -> bool:
    """Equality in which true is not 1."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same_json(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(same_json, left, right))
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)
