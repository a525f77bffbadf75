"""A body's lines, however it is cut into chunks."""

from evalmill.models.http import MAX_REPLY_BYTES


class Lines:
    """Only a line feed ends a line, since JSON text may hold Unicode's other line breaks."""

    def __init__(self) -> None:
        self.begun = bytearray()
        """Of a line over MAX_REPLY_BYTES, only enough is kept to tell that it is."""

    def feed(self, chunk: bytes) -> list[bytes]:
        """The lines that this chunk ends."""
        *ended, rest = chunk.split(b"\n")
        if ended and self.begun:
            ended[0] = b"".join((self.begun, ended[0]))
            self.begun.clear()
        if rest and len(self.begun) <= MAX_REPLY_BYTES:
            self.begun += rest
        return ended
