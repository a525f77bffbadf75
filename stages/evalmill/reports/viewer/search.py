"""Text search, a few parts at a time: the first matches show at once, and a new search need not wait."""

from itertools import count
from pathlib import Path
from string import ascii_letters
from time import monotonic

from evalmill.aggregate.parts import list_parts
from evalmill.aggregate.sql import Connection, literal, source
from evalmill.reports.viewer.cells import PLACED, listed
from evalmill.reports.viewer.runs import version

TURN_S = 0.25
"""One request starts no more parts after this long."""

_PARTS_AT_ONCE = 8
_SEARCHES_KEPT = 4
_SHORT_TEXTS = "concat_ws(chr(10), task_id, expected, category, metadata, error_kind, error_message)"


class Searches:
    """The latest few searches, kept so that two windows do not undo each other's."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._kept: dict[tuple[Path, str], Search] = {}
        self._tables = (f"found_{number}" for number in count())

    def of(self, folder: Path, text: str) -> "Search":
        search = self._kept.pop((folder, text), None) or Search(self._db, next(self._tables), folder, text)
        if len(self._kept) >= _SEARCHES_KEPT:
            self._db.execute(f"DROP TABLE IF EXISTS {self._kept.pop(next(iter(self._kept))).table}")
        self._kept[folder, text] = search
        return search


class Search:
    """Gathers the matching rows in a table, and reads again only the parts that changed."""

    def __init__(self, db: Connection, table: str, folder: Path, text: str) -> None:
        self._db, self.table, self._folder, self._text = db, table, folder, text
        self._read: dict[int, tuple[int, ...]] = {}

    def advance(self) -> float:
        """Search on for a moment, and give the share of the parts that the table now covers."""
        versions = dict(enumerate(map(version, list_parts(self._folder, "results"))))
        rows = f"SELECT {PLACED} FROM {source(self._folder, 'results')} WHERE ({_holds(self._text)})"
        self._db.execute(f"CREATE TEMP TABLE IF NOT EXISTS {self.table} AS {rows} LIMIT 0")
        self._forget([part for part, read in self._read.items() if versions.get(part) != read])
        unread = [part for part in versions if part not in self._read]
        deadline = monotonic() + TURN_S
        while unread:
            parts, unread = unread[:_PARTS_AT_ONCE], unread[_PARTS_AT_ONCE:]
            self._db.execute(f"INSERT INTO {self.table} {rows} AND file_index IN ({listed(parts)})")
            self._read |= {part: versions[part] for part in parts}
            if monotonic() >= deadline:
                break
        return len(self._read) / max(1, len(versions))

    def _forget(self, parts: list[int]) -> None:
        if parts:
            self._db.execute(f"DELETE FROM {self.table} WHERE place >> 32 IN ({listed(parts)})")
        for part in parts:
            del self._read[part]


def _holds(text: str) -> str:
    pattern = literal("".join(map(_in_any_case, text)))

    def test(column: str) -> str:
        return f"regexp_matches({column}, {pattern})"

    reasons = f"list_bool_or([{test('s.reason')} FOR s IN scores])"
    return " OR ".join([*map(test, (_SHORT_TEXTS, "input", "output")), reasons])


def _in_any_case(character: str) -> str:
    # Left to itself, RE2 also folds s and k with two rare Unicode letters, and can then no longer skip ahead.
    if character in ascii_letters:
        return f"[{character.lower()}{character.upper()}]"
    return f"(?i:\\x{{{ord(character):x}}})"
