"""What makes one reply of a stream's events, whichever API sent them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from time import monotonic
from typing import Any

from evalmill.models.faults import MalformedCall, TransientError, excerpt
from evalmill.models.lines import EventParser
from evalmill.models.replies import decode, stated_fault, states_error


class Assembler(ABC):
    """Joins one stream's events into the JSON that the API sends when it does not stream.

    A subclass may trust the events' form: what it raises for a wrong one makes a bad reply.
    """

    has_usage = True
    """Unset it where a whole stream may lack the token counts, and does."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self.first_token_at: float | None = None
        self.is_writing = False
        """More is due at once, so that silence is a stall. Unset it where the model may think unseen."""
        self.is_over = False
        """The end mark has come. Set it at an end mark other than `[DONE]`."""
        self.size = self.events = 0
        self.unstreamed = b""
        """The body that came in place of a stream."""
        self.secrets, self._parser, self._last = secrets, EventParser(), b""

    @abstractmethod
    def add(self, event: Any) -> None:
        """Take the JSON of one event, which states no error. Call `wrote` if it holds output."""

    @abstractmethod
    def whole(self) -> Any:
        """The reply, or None if the events so far are not all of it."""

    def wrote(self) -> None:
        """Note a piece of text, reasoning or a tool call."""
        self.is_writing = True
        if self.first_token_at is None:
            self.first_token_at = monotonic()

    def feed(self, chunk: bytes) -> None:
        """Take the next bytes of the stream. Raises the fault that an event stands for."""
        self.size += len(chunk)
        for name, text in self._parser.feed(chunk):
            if self.is_over or name in ("ping", "keepalive"):
                continue
            self.events += 1
            if text.startswith(b"[DONE]"):
                self.is_over = True
                continue
            self._last = text
            if name == "error" and not text.startswith(b"{"):
                raise self.broken("The stream ended in an error")
            event = decode(text, self.secrets)
            try:
                if (
                    name == "error"
                    or "error" in (event.get("type"), event.get("object"))
                    or ("error" in event and states_error(event))
                ):
                    raise self.failed(event.get("error") or event)
                self.add(event)
            except _WRONG_FORM:
                raise self.broken("An event of the stream is malformed") from None

    def result(self, cause: Exception | None = None) -> Any:
        """The reply of a stream that has ended, or that `cause` has cut. Raises a fault unless it is whole."""
        try:
            reply = self.whole()
        except _WRONG_FORM:
            raise self.broken("The stream is malformed") from None
        if reply is None:
            raise cause or self.broken("The stream ended before the reply did")
        return reply

    def failed(self, error: Any) -> Exception:
        """The fault for an error in the stream. After output it may be billed, and no status says whose it is."""
        fault = stated_fault({"error": error}, self.secrets)
        if self.first_token_at is None or isinstance(fault, MalformedCall):
            return fault
        return self.broken("The stream ended in an error")

    def broken(self, problem: str) -> TransientError:
        last = excerpt(self._last.decode(errors="replace"), self.secrets)
        return TransientError("broken_stream", f"{problem}. Its last event: {last}")


_WRONG_FORM = (LookupError, TypeError, AttributeError, ValueError)
