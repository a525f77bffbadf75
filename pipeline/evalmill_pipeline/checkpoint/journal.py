"""Append-only files of checksummed entries, for what no Parquet part holds yet.

Entries are copied into a mapped file. That outlives the process just as a write does, but it keeps the
GIL: giving it up for each entry would wake the HTTP client's thread, at many times the cost of the write.
"""

import mmap
import re
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from zlib import crc32

Entry = tuple[int, int, bytes]
"""An owner, a key, and a value with no line break or zero byte in it."""

_SEGMENT_BYTES = 512 << 10
_LINE = re.compile(rb"[^\n\0]+")
_KEY = rb"([0-7]?[0-9a-f]{1,15})"  # 63 bits
_ENTRY = re.compile(rb"([0-9a-f]{8}) %b %b (.*)" % (_KEY, _KEY))


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.torn = 0
        """Entries that `read` found cut short or damaged."""
        self._segment: mmap.mmap | FileIO | None = None
        self._room = 0

    def segments(self) -> list[Path]:
        return sorted(self.folder.glob(f"journal-{'[0-9]' * 9}.log"))

    def append(self, owner: int, key: int, value: bytes) -> None:
        """Once this returns, the entry outlives the process, however that ends."""
        body = b"%x %x %b" % (owner, key, value)
        # With a break at both ends, one damaged byte costs one entry.
        line = b"\n%08x %b\n" % (crc32(body), body)
        if self._segment is None or len(line) > self._room:
            self._segment = self._next_segment(max(len(line), _SEGMENT_BYTES))
        self._room -= self._segment.write(line)

    def _next_segment(self, size: int) -> mmap.mmap | FileIO:
        number = max((int(path.stem.removeprefix("journal-")) for path in self.seal()), default=0) + 1
        path = self.folder / f"journal-{number:09}.log"
        try:
            # Not sparse, so that a full disk is an error here and not a signal.
            path.write_bytes(bytes(size))
        except OSError:
            path.unlink(missing_ok=True)
            raise
        self._room, file = size, FileIO(path, "r+")
        try:
            mapped = mmap.mmap(file.fileno(), size)
        except OSError:  # Some shared folders cannot be mapped.
            return file
        file.close()
        return mapped

    def seal(self) -> list[Path]:
        """The segments that hold every entry so far. Later entries go to a new one."""
        if self._segment is not None:
            self._segment.close()
            self._segment = None
        return self.segments()

    def read(self) -> Iterator[Entry]:
        for path in self.segments():
            for line in _LINE.findall(path.read_bytes()):
                if (entry := _ENTRY.fullmatch(line)) and int(entry[1], 16) == crc32(line[9:]):
                    yield int(entry[2], 16), int(entry[3], 16), entry[4]
                else:
                    self.torn += 1
