"""Numbers and truth values that keep the spelling that their file gave them."""

from typing import Any, Self

from evalmill._util.input_limits import MAX_DEPTH, TOO_DEEP
from evalmill.errors import UsageError


class Spelt(str):
    """A number or truth value that would not print as the file spells it, such as 1.10 or True."""

    value: Any

    @classmethod
    def of(cls, text: str, value: Any) -> Self:
        spelt = cls(text)
        spelt.value = value
        return spelt


def read_float(text: str) -> float | Spelt:
    """Parse a float, and keep its text where Python would print it differently."""
    value = float(text)
    return value if repr(value) == text else Spelt.of(text, value)


def stored_float(value: float) -> float | Spelt | None:
    """Convert a table's float, which has no spelling: NaN is missing, and 4.0 is spelt 4."""
    if value != value:
        return None
    return Spelt.of(str(int(value)), value) if value.is_integer() and abs(value) < 1e16 else value


def unspelt(value: Any, depth: int = 0) -> Any:
    """Return the value with each `Spelt` in it replaced by its number or truth value."""
    kind = type(value)
    if kind is not dict and kind is not list:
        return value.value if kind is Spelt else value
    if depth >= MAX_DEPTH:
        raise UsageError(TOO_DEEP)
    if kind is list:
        return [item if type(item) is str else unspelt(item, depth + 1) for item in value]
    return {key: item if type(item) is str else unspelt(item, depth + 1) for key, item in value.items()}
