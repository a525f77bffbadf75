"""An append-only file of checksummed entries, for what no Parquet part holds yet."""

import os
from collections.abc import Iterator
from pathlib import Path
from zlib import crc32

Entry = tuple[int, int, bytes]
"""An owner, a key, and a value with no line break in it."""


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.torn = 0
        """Entries that `read` found cut short or damaged."""
        self._descriptor: int | None = None

    def segments(self) -> list[Path]:
        return sorted(self.folder.glob("journal-*.log"))

    def append(self, owner: int, key: int, value: bytes) -> None:
        """Once this returns, the entry outlives the process, however that ends."""
        if self._descriptor is None:
            number = max((int(path.stem.removeprefix("journal-")) for path in self.segments()), default=0) + 1
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
            self._descriptor = os.open(self.folder / f"journal-{number:09}.log", flags, 0o666)
        body = b"%x %x %b" % (owner, key, value)
        # The break comes first, so that an entry cut short by a full disk cannot spoil the next one.
        line = b"\n%08x %b" % (crc32(body), body)
        while line:
            line = line[os.write(self._descriptor, line) :]

    def seal(self) -> list[Path]:
        """The segments that hold every entry so far. Later entries go to a new one."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
        return self.segments()

    def read(self) -> Iterator[Entry]:
        for path in self.segments():
            for line in filter(None, path.read_bytes().split(b"\n")):
                if line[:9] == b"%08x " % crc32(body := line[9:]) and body:
                    owner, key, value = body.split(b" ", 2)
                    yield int(owner, 16), int(key, 16), value
                else:
                    self.torn += 1
