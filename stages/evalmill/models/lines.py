"""A body's lines and server-sent events, however it is cut into chunks."""

import re
import sys

PADDING = re.compile(rb"(?:\s+|\xef\xbb\xbf)*+")
EVENT_START = re.compile(rb"(data|event|id|retry)?:")
SNIFFED = len("retry:")
"""How many bytes after the padding tell whether a body holds server-sent events."""
LAST_CHUNK = b"\n\n\n"
"""To feed after a body, whose last event is often left unterminated, perhaps between CR and LF."""


class Lines:
    """Splits chunks into lines at line feeds only, since JSON text may hold Unicode's other line breaks."""

    def __init__(self, longest: int = sys.maxsize) -> None:
        self._longest = longest
        self.begun = bytearray()
        """The unfinished line. It stops growing once it is over `longest`."""

    def feed(self, chunk: bytes) -> list[bytes]:
        """The lines that this chunk ends."""
        ended = chunk.split(b"\n")
        rest = ended.pop()
        if ended and self.begun:
            ended[0] = b"".join((self.begun, ended[0]))
            self.begun.clear()
        if rest and len(self.begun) <= self._longest:
            self.begun += rest
        return ended


class EventParser:
    """Splits chunks into server-sent events."""

    def __init__(self) -> None:
        self._lines, self._after_cr = Lines(), False
        self._name, self._data = "", list[bytes]()

    def feed(self, chunk: bytes) -> list[tuple[str, bytes]]:
        """The name and the data of each event that this chunk ends."""
        if chunk and (self._after_cr or b"\r" in chunk):
            fresh = chunk.removeprefix(b"\n") if self._after_cr else chunk  # A CRLF may be cut in two.
            self._after_cr = chunk.endswith(b"\r")
            chunk = fresh.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        events, data = [], self._data
        for line in self._lines.feed(chunk):
            if not line:
                if (text := b"\n".join(data)) or self._name not in ("", "message"):
                    events.append((self._name or "message", text))
                self._name = ""
                data.clear()
                continue
            field, _, value = line.partition(b":")
            if field == b"data":
                data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._name = value.removeprefix(b" ").decode(errors="replace")
        return events
