"""Final ids: unique, and made from the content where a case has none."""

from bisect import bisect_right
from typing import Any

from msgspec import to_builtins
from msgspec.structs import force_setattr
from xxhash import xxh3_64_hexdigest, xxh3_128_digest

from evalmill._util.jsonio import encode
from evalmill._util.texts import composed
from evalmill.errors import UsageError
from evalmill.records import Task
from evalmill.setup.cases.rows import Rows

_KEY, _NUMBER = 7, 4


class CompactIndex:
    """A map from text to a number in 11 bytes an entry, where a dict would take over 100.

    A key is 69 bits of its digest: 13 choose a bucket, and 56 are stored there, followed by the number.
    """

    def __init__(self) -> None:
        self._buckets: list[bytes] = [b""] * 2**13

    def add(self, text: str, number: int, *, replace: bool = False) -> int | None:
        """Enter the number if the text is new. Otherwise return the one that it has."""
        digest = xxh3_128_digest(text.encode())
        key, index = digest[:_KEY], digest[8] << 5 | digest[9] >> 3
        bucket = self._buckets[index]
        at = bucket.find(key)
        if at < 0:
            self._buckets[index] = bucket + (key + number.to_bytes(_NUMBER))
            return None
        start, end = at + _KEY, at + _KEY + _NUMBER
        if replace:
            self._buckets[index] = bucket[:start] + number.to_bytes(_NUMBER) + bucket[end:]
        return int.from_bytes(bucket[start:end])


class IdAssigner:
    """Gives a task without an id one made from its content, and refuses an id that is given twice."""

    def __init__(self, *, recorded: bool) -> None:
        self._recorded = recorded
        self._places = CompactIndex()
        self._copies = CompactIndex()
        # A place is one number: the row's own, added to the highest of all sources before it.
        self._sources: list[tuple[int, Rows]] = []
        self._base = self._last = 0

    def start(self, rows: Rows) -> None:
        """Begin the next source."""
        self._base = self._last = self._last + 1
        self._sources.append((self._base, Rows(rows.name, rows.unit, ())))

    def assign(self, task: Task, content: Any, number: int) -> None:
        """Give the task in this row of the current source its final id."""
        place = self._last = self._base + number
        name = task.id or _content_id(content)
        key = f"{name}\0{task.repeat}" if task.repeat else name
        earlier = self._places.add(key, place)
        if not task.id:
            force_setattr(task, "id", name if earlier is None else self._numbered(name, key, place))
        elif earlier is not None:
            raise UsageError(self._duplicate(task, earlier))

    def _numbered(self, name: str, key: str, place: int) -> str:
        copy = (self._copies.add(key, 1) or 1) + 1
        while self._places.add(f"{name}-{copy}{key[len(name) :]}", place) is not None:
            copy += 1
        self._copies.add(key, copy, replace=True)
        return f"{name}-{copy}"

    def _duplicate(self, task: Task, earlier: int) -> str:
        base, rows = self._sources[bisect_right(self._sources, earlier, key=lambda source: source[0]) - 1]
        message = f"duplicate id {task.id!r}, first used at {rows.place(earlier - base)}."
        if self._recorded:
            return f"{message} Tries of one task need different numbers in `repeat` (or --field repeat=NAME)."
        return f"{message} Give each case its own, or take the ids from another field with --field id=NAME."


def _content_id(content: Any) -> str:
    """Digest a case's content, ignoring how editors and operating systems store accents and spaces."""
    text = content if type(content) is str else encode(to_builtins(content, order="sorted")).decode()
    return xxh3_64_hexdigest(composed(text).replace("\xa0", " ").encode())
