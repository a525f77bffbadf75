"""What every reader hands on, and the limits that they share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from msgspec import Struct

MB = 2**20
MAX_CASE_SIZE = 64 * MB
MAX_DEPTH = 100
"""Within one field of a case."""
MAX_FILE_DEPTH = MAX_DEPTH + 20
"""Where a reader gives up, since the cases may be nested themselves."""

TOO_LARGE = f"a case is larger than {MAX_CASE_SIZE // MB} MB. Check for a quote or bracket left open."
TOO_LONG = "a number is too long. Put it in quotes."
TOO_DEEP = f"the data is nested more than {MAX_DEPTH} levels deep. Flatten it."


class Rows(Struct, frozen=True):
    """The rows of one file, sheet or iterable. Their text is well formed."""

    name: str
    unit: str
    """What the numbers count, such as lines. Number 0 stands for the whole file."""
    numbered: Iterable[tuple[int, Any]]
    path: Path | None = None
    cells: bool = False
    """Every value is a cell's text, so an empty one is missing and a nested one is spelt as JSON."""

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}" if number else self.name


class Spelt(str):
    """A number or truth value that would not print as the file spells it, such as 1.10 or True."""

    value: Any

    @classmethod
    def of(cls, text: str, value: Any) -> Self:
        spelt = cls(text)
        spelt.value = value
        return spelt


def read_float(text: str) -> float | Spelt:
    value = float(text)
    return value if repr(value) == text else Spelt.of(text, value)


def stored_float(value: float) -> float | Spelt | None:
    """A float that has no spelling. Tables hold 4 as 4.0, as pandas does in any column with a gap."""
    if value != value:
        return None
    return Spelt.of(str(int(value)), value) if value.is_integer() and abs(value) < 1e16 else value
