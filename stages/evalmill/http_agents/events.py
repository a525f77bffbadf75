"""A streamed body as events, whether it is framed as server-sent events or as JSON Lines."""

import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from time import monotonic
from typing import Any

from msgspec import Struct

from evalmill.http_agents.failures import broken_stream
from evalmill.models.decoding import NOT_JSON, OR_TOO_DEEP, decoded
from evalmill.models.lines import EVENT_START, LAST_CHUNK, PADDING, SNIFFED, EventParser, Lines

_INDENTED_JSON = re.compile(rb"\{\r?\n")
_JSON_START = re.compile(r'\s*\{\s*"')


class StreamEvent(Struct, gc=False):
    """One server-sent event, or one line of a stream."""

    name: str | None
    """None in JSON Lines."""
    text: str
    data: Any
    """The text as JSON, or NOT_JSON."""
    at_s: float
    """Since the request was sent."""


async def events(chunks: AsyncIterator[bytes], sent_at: float) -> AsyncGenerator[StreamEvent]:
    """Yield a body's events. Its first bytes tell the framing, since servers often give the wrong content type."""
    head = b""
    async for chunk in chunks:
        head = PADDING.split(head + chunk, 1)[1]
        if len(head) >= SNIFFED:
            break
    async with aclosing(_whole_body(head, chunks)) as body:
        if EVENT_START.match(head):
            parser = EventParser()
            async for chunk in body:
                for name, data in parser.feed(chunk):
                    yield _event(name, data.decode(errors="replace"), sent_at)
        elif _INDENTED_JSON.match(head):
            yield _event(None, b"".join([chunk async for chunk in body]).decode(errors="replace"), sent_at)
        else:
            lines = Lines()
            async for chunk in body:
                for line in lines.feed(chunk):
                    yield _event(None, line.rstrip(b"\r").decode(errors="replace"), sent_at)


def events_in(*chunks: bytes) -> AsyncGenerator[StreamEvent]:
    """Yield the events of a body that has come already."""

    async def given() -> AsyncIterator[bytes]:
        for chunk in chunks:
            yield chunk

    return events(given(), monotonic())


async def _whole_body(head: bytes, rest: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    yield head
    async for chunk in rest:
        yield chunk
    yield LAST_CHUNK


def _event(name: str | None, text: str, sent_at: float) -> StreamEvent:
    data = decoded(text)
    if data is NOT_JSON and _JSON_START.match(text):
        raise broken_stream(f"An event of the agent's stream is cut off or malformed, {OR_TOO_DEEP}.", text)
    return StreamEvent(name, text, data, monotonic() - sent_at)
