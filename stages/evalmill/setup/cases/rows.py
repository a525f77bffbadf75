"""The record that every reader of cases yields."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import Struct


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
