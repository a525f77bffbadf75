"""What a script is given, and what it may return."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

KEY = "sk-standin-0123456789"

# Only the standard module passes on the NaN and lone surrogates with which a script imitates a faulty server.
to_json, from_json = json.dumps, json.loads


@dataclass(slots=True)
class Request:
    """An HTTP request, as a script sees it."""

    method: str
    path: str
    headers: dict[str, str]
    """The headers, with names in lower case."""
    body: Json
    """The parsed body; empty unless `raw` is a JSON object."""
    raw: bytes = b""
    query: str = ""

    @property
    def model(self) -> str:
        return str(self.body.get("model", ""))

    @property
    def prompt(self) -> str:
        """The text of the last message."""
        messages = self.body.get("messages")
        return text_of(messages[-1].get("content")) if messages else ""


@dataclass(slots=True)
class Stream:
    """A body of server-sent events."""

    events: list[str]
    times: list[float]
    """Seconds from the headers to each event, and last to the stream's end. Empty if all is sent at once."""
    on_end: Callable[[bool], None] = lambda is_whole: None
    """Told whether the client stayed to the end."""


@dataclass(frozen=True, slots=True)
class Response:
    """A reply under a script's full control. What it leaves unset is as the stand-in would send it."""

    status: int = 200
    body: Json | list[Any] | str | bytes | Stream | None = None
    """Sent as it is, in place of a rendered message or error."""
    headers: Mapping[str, object] = field(default_factory=dict)
    delay: float = 0
    """Seconds before the first byte, on top of the stand-in's latency."""
    message: str | Json | None = None
    """Text or an assistant message, rendered in the request's wire format."""
    hang: bool = False
    """Never answer."""
    trickle: float = 0
    """Seconds between one byte of the body and the next."""
    drop: bool = False
    """Close the connection without a reply."""
    cut: bool = False
    """Close the connection halfway through the body."""
    stall: float = 0
    """Seconds of silence halfway through a stream, or before a whole reply. `math.inf` is for ever."""
    end_early: bool = False
    """End the body halfway, with nothing wrong at the level of HTTP."""
    error: str | None = None
    """End a stream halfway with an error event that says this. A whole reply becomes a 500."""
    after: int | None = None
    """The events before a stream is spoilt, in place of half of them. A negative number counts from the end."""

    @property
    def is_success(self) -> bool:
        """Whether the client gets a whole reply with a success status."""
        return self.status < 300 and not (self.hang or self.drop or self.cut or self.end_early or self.error)


class Refused(Exception):
    """The request gets this response, and no answer."""

    def __init__(self, response: Response) -> None:
        self.response = response


Script = Callable[[Request], str | Json | Response | None]


def text_of(content: Any) -> str:
    """The text of a message's content, in either wire format, tool results included."""
    if not content or isinstance(content, str):
        return content or ""
    return "".join(part.get("text") or text_of(part.get("content")) for part in content)


class PlainError(Json):
    """The body of an error that is in no one provider's form."""


def error(status: int, code: str, message: str, headers: Mapping[str, object] | None = None) -> Response:
    """An error that both providers' clients can read."""
    body = PlainError(type="error", error={"type": code, "code": code, "message": message})
    return Response(status, body, headers or {})
