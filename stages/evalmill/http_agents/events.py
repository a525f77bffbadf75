"""A streamed body as events, whether it is framed as server-sent events or as JSON Lines."""

import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import cache
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from evalmill.http_agents.failures import broken_stream
from evalmill.models.decoding import NOT_JSON, OR_TOO_DEEP, decoded
from evalmill.models.lines import Lines

if TYPE_CHECKING:
    from httpx2 import EventSource, Request

_PADDING = re.compile(rb"(?:\s+|\xef\xbb\xbf)*+")
_SSE_START = re.compile(rb"(data|event|id|retry)?:")
_INDENTED_JSON = re.compile(rb"\{\r?\n")
_JSON_START = re.compile(r'\s*\{\s*"')
_SNIFFED = len("retry:")


class Event(Struct, gc=False):
    name: str | None
    """None in JSON Lines."""
    text: str
    data: Any
    """The text as JSON, or NOT_JSON."""
    at_s: float
    """Since the request was sent."""


async def events(chunks: AsyncIterator[bytes], sent_at: float) -> AsyncGenerator[Event]:
    """The first bytes tell the framing, since servers often give the wrong content type."""
    head = b""
    async for chunk in chunks:
        head = _PADDING.split(head + chunk, 1)[1]
        if len(head) >= _SNIFFED:
            break
    async with aclosing(_whole_body(head, chunks)) as body:
        if _SSE_START.match(head):
            async for sent in _server_sent(body):
                if sent.data or sent.event != "message":
                    yield _event(sent.event, sent.data, sent_at)
        elif _INDENTED_JSON.match(head):
            yield _event(None, b"".join([chunk async for chunk in body]).decode(errors="replace"), sent_at)
        else:
            lines = Lines()
            async for chunk in body:
                for line in lines.feed(chunk):
                    yield _event(None, line.rstrip(b"\r").decode(errors="replace"), sent_at)


def events_in(*chunks: bytes) -> AsyncGenerator[Event]:
    """Of a body that has come already."""

    async def given() -> AsyncIterator[bytes]:
        for chunk in chunks:
            yield chunk

    return events(given(), monotonic())


async def _whole_body(head: bytes, rest: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    yield head
    async for chunk in rest:
        yield chunk
    yield b"\n\n\n"  # The last event is often left unterminated, perhaps between CR and LF.


def _server_sent(body: AsyncIterator[bytes]) -> "EventSource":
    import httpx2

    response = httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body)
    response.request, response.encoding = _any_request(), "utf-8"
    return httpx2.EventSource(response, max_event_size=None)  # The whole body has a limit.


@cache
def _any_request() -> "Request":
    import httpx2

    return httpx2.Request("GET", "/")


def _event(name: str | None, text: str, sent_at: float) -> Event:
    data = decoded(text)
    if data is NOT_JSON and _JSON_START.match(text):
        raise broken_stream(f"An event of the agent's stream is cut off or malformed, {OR_TOO_DEEP}.", text)
    return Event(name, text, data, monotonic() - sent_at)
