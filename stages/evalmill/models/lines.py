"""A body's lines, however it is cut into chunks."""

from evalmill.models.http import MAX_REPLY_BYTES


class Lines:
    """Splits chunks into lines at line feeds only, since JSON text may hold Unicode's other line breaks."""

    def __init__(self) -> None:
        self.begun = bytearray()
        """The unfinished line. It stops growing once it is over MAX_REPLY_BYTES."""

    def feed(self, chunk: bytes) -> list[bytes]:
        """The lines that this chunk ends."""
        *ended, rest = chunk.split(b"\n")
        if ended and self.begun:
            ended[0] = b"".join((self.begun, ended[0]))
            self.begun.clear()
        if rest and len(self.begun) <= MAX_REPLY_BYTES:
            self.begun += rest
        return ended
