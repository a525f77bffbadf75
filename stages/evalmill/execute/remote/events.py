"""A streamed body as events, whether it is framed as server-sent events or as JSON Lines."""

import codecs
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from time import monotonic
from typing import Any, NamedTuple

import orjson

from evalmill.execute.remote.turn import broken_stream
from evalmill.jsonio import plain

NOT_JSON = object()

_SSE_START = re.compile(rb"(data|event|id|retry)?:")
_INDENTED_JSON = re.compile(rb"\{\r?\n")
_JSON_START = re.compile(r'\s*\{\s*"')
_SNIFFED = len("retry:")


class Event(NamedTuple):
    name: str | None
    """None in JSON Lines."""
    text: str
    data: Any
    """The text as JSON, or NOT_JSON."""
    at_s: float
    """Since the request was sent."""


def decoded(text: str | bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    try:
        return plain(json.loads(text))  # Python servers also write NaN and lone surrogates.
    except (ValueError, RecursionError):
        return NOT_JSON


async def events(chunks: AsyncIterator[bytes], sent_at: float) -> AsyncGenerator[Event]:
    """The first bytes tell the framing, since servers often give the wrong content type."""
    head = b""
    async for chunk in chunks:
        head = (head + chunk).removeprefix(codecs.BOM_UTF8).lstrip()
        if len(head) >= _SNIFFED:
            break

    async def body() -> AsyncIterator[bytes]:
        yield head
        async for chunk in chunks:
            yield chunk
        yield b"\n\n"  # The last event is often left unterminated.

    framing = _server_sent if _SSE_START.match(head) else _whole if _INDENTED_JSON.match(head) else _lines
    async with aclosing(framing(body())) as framed:
        async for name, text in framed:
            data = decoded(text)
            if data is NOT_JSON and _JSON_START.match(text):
                raise broken_stream("An event of the agent's stream is cut off or malformed.", text)
            yield Event(name, text, data, monotonic() - sent_at)


async def events_in(content: bytes) -> AsyncGenerator[Event]:
    """Of a body that has come already."""

    async def chunks() -> AsyncIterator[bytes]:
        yield content

    async with aclosing(events(chunks(), monotonic())) as framed:
        async for event in framed:
            yield event


async def _server_sent(chunks: AsyncIterator[bytes]) -> AsyncGenerator[tuple[str | None, str]]:
    import httpx2

    response = httpx2.Response(
        200,
        headers={"content-type": "text/event-stream"},
        content=chunks,
        request=httpx2.Request("GET", "/"),
    )
    async for event in httpx2.EventSource(response, max_event_size=None):  # The whole body has a limit.
        if event.data or event.event != "message":
            yield event.event, event.data


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncGenerator[tuple[str | None, str]]:
    begun: list[bytes] = []
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line, begun = b"".join([*begun, end]).rstrip(b"\r"), []
            yield None, line.decode(errors="replace")
        begun.append(rest)


async def _whole(chunks: AsyncIterator[bytes]) -> AsyncGenerator[tuple[str | None, str]]:
    yield None, b"".join([chunk async for chunk in chunks]).decode(errors="replace")
