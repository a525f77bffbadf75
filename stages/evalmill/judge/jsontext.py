"""JSON inside a model's prose."""

import json
import re
from collections.abc import Iterator
from typing import Any

_OPENING = r'\{\s*+["}]|\[\s*+\{'
_FENCED = r"(?s)```(?i:json)?(.*)```"
_MOST_FALSE_STARTS = 100  # Each costs a pass over the text.


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


_strict = json.JSONDecoder(parse_constant=_refuse)
_lenient = json.JSONDecoder(parse_constant=_refuse, strict=False)


def whole_json(text: str) -> Any:
    """The value that is all of the text, or all of its one code block. Raises ValueError."""
    fenced = re.fullmatch(_FENCED, text.strip()) if "`" in text else None
    try:
        return _strict.decode(fenced[1] if fenced else text)
    except RecursionError:
        raise ValueError("It is nested too deeply") from None


def embedded_json(text: str) -> Iterator[tuple[Any, int]]:
    """Each outermost object, or list of objects, and where it ends. The parts of a broken one are skipped."""
    position, false_starts = 0, 0
    while false_starts < _MOST_FALSE_STARTS and (opening := re.compile(_OPENING).search(text, position)):
        try:
            value, position = _lenient.raw_decode(text, opening.start())
        except json.JSONDecodeError as error:
            position, false_starts = max(error.pos, opening.start() + 1), false_starts + 1
        except (ValueError, RecursionError):
            return
        else:
            yield value, position


def same_json(left: Any, right: Any) -> bool:
    """Equality in which true is not 1."""
    pending = [(left, right)]  # The decoder takes deeper nesting than a recursive walk would.
    while pending:
        left, right = pending.pop()
        if isinstance(left, dict) and isinstance(right, dict) and left.keys() == right.keys():
            pending += [(left[key], right[key]) for key in left]
        elif isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
            pending += zip(left, right, strict=True)
        elif isinstance(left, bool) != isinstance(right, bool) or left != right:
            return False
    return True
