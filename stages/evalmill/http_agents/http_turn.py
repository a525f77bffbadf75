"""One turn's HTTP requests to one server."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from copy import copy
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from pyreqwest.exceptions import PyreqwestError
from pyreqwest.response import Response

from evalmill._util.jsonio import encode
from evalmill.errors import Fault
from evalmill.execute.replies.turn import TurnReply
from evalmill.http_agents.events import StreamEvent, events
from evalmill.http_agents.failures import BadReply
from evalmill.http_agents.server import Declined, Moved, Statuses
from evalmill.http_agents.turn_accounting import TurnMeter
from evalmill.models import http
from evalmill.models.decoding import NOT_JSON, OR_TOO_DEEP, decoded
from evalmill.models.faults import excerpt
from evalmill.models.rate_limited import ChannelCall
from evalmill.run.verbose import show_reply, show_request

T = TypeVar("T")
Reader = Callable[[AsyncIterator[StreamEvent]], Awaitable[TurnReply]]
Send = Callable[[str, ChannelCall], Awaitable[T]]

_ANY_REFUSAL = frozenset(range(300, 600)) - {429, 503}
_LOOK_S = 10.0
_MAX_REDIRECTS = 3


class TurnClient:
    """Makes one turn's requests, each through the turn's meter."""

    def __init__(self, meter: TurnMeter) -> None:
        self.meter, self._server, self._ctx = meter, meter.server, meter.ctx

    async def post(
        self,
        url: str,
        body: Any,
        expected: Statuses = (),
        *,
        harmless: bool = False,
        later: bool = False,
        or_text: bool = False,
    ) -> Any:
        """Return the reply as JSON. `later` allows 202 Accepted, and `or_text` a reply that is not JSON."""
        status, content = await self._fetch(url, encode(body), expected, harmless)
        if status == 202 and not later:
            raise _only_accepted(content)
        return _json(content, or_text)

    async def get(self, url: str, expected: Statuses = ()) -> Any:
        return _json((await self._fetch(url, None, expected, True))[1])

    async def look(self, url: str) -> Any:
        """Return what a GET tells of the server, or None. It does not count as the agent's work."""
        aside = TurnClient(copy(self.meter))
        with suppress(Declined, Fault):
            return _json((await aside._fetch(url, None, _ANY_REFUSAL, False, _LOOK_S))[1])

    async def _fetch(
        self, url: str, data: bytes | None, expected: Statuses, harmless: bool, limit_s: float | None = None
    ) -> tuple[int, bytes]:
        async def send(url: str, request: ChannelCall) -> tuple[int, bytes]:
            method, headers = "GET" if data is None else "POST", self._server.headers
            show_request(self._ctx, f"{method} {url}", headers, data, self._server.secrets)
            response, content = await self._ctx.models.http.send(method, url, headers, data)
            show_reply(self._ctx, response.status, content, self._server.secrets)
            request.headers, self.meter.last_body = response.headers, content
            if not 200 <= response.status < 300:
                raise self._server.refusal(url, response, content, expected)
            return response.status, content

        return await self._follow(url, send, harmless, limit_s)

    async def stream(self, url: str, body: Any, read: Reader, expected: Statuses = ()) -> TurnReply:
        """POST the body, and have `read` make an answer of the reply's events as they arrive."""
        data, pool, server = encode(body), self._ctx.models.http, self._server

        async def send(url: str, request: ChannelCall) -> TurnReply:
            self.meter.last_body = received = bytearray()
            show_request(self._ctx, f"POST {url}", server.headers, data, server.secrets)
            await asyncio.sleep(0)  # As in `Http.send`, calls into the client then come in bursts.
            sent_at = monotonic()
            try:
                post = pool.client_for(url).post(url).headers(server.headers).body_bytes(data)
                async with post.streamed_read_buffer_limit(0).build_streamed() as response:
                    request.headers, status = response.headers, response.status
                    try:
                        async with aclosing(_chunks(response, received)) as chunks:
                            await self._require_stream(url, response, chunks, expected)
                            async with aclosing(events(chunks, sent_at)) as framed:
                                answer = await read(framed)
                                await asyncio.sleep(0)
                    finally:
                        show_reply(self._ctx, status, received, server.secrets)
                await asyncio.sleep(0)
                return answer
            except PyreqwestError as error:
                failure, last = pool.classify(error), _text(received[-300:])
                failure.message += f". It had sent: ...{excerpt(last, server.secrets)}" if last else ""
                raise failure from None

        return await self._follow(url, send)

    async def _require_stream(
        self, url: str, response: Response, chunks: AsyncIterator[bytes], expected: Statuses
    ) -> None:
        if not 200 <= response.status < 300:
            raise self._server.refusal(url, response, b"".join([it async for it in chunks]), expected)
        if response.status == 202 and "stream" not in (response.get_header("content-type") or ""):
            raise _only_accepted(b"".join([it async for it in chunks]))

    async def _follow(
        self, url: str, send: Send[T], harmless: bool = False, limit_s: float | None = None
    ) -> T:
        for _ in range(1 + _MAX_REDIRECTS):
            try:
                return await self.meter.paced(partial(send, url), harmless, limit_s)
            except Moved as moved:
                url = moved.args[0]
        raise Fault("bad_endpoint", "The agent's server redirects in a circle.")


class SharedGet:
    """A GET that is made once for all tasks."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._found: list[Any] = []
        self._lock = asyncio.Lock()

    async def get(self, client: TurnClient) -> Any:
        if not self._found:
            async with self._lock:
                self._found = self._found or [await client.look(self._url)]
        return self._found[0]


async def _chunks(response: Response, received: bytearray) -> AsyncGenerator[bytes]:
    """Yield all that came since the last yield. Parsing between reads would wake the client for each token."""
    has_more, given = asyncio.Event(), 0

    async def receive() -> None:
        while (chunk := await response.body_reader.read_chunk()) is not None:
            received.extend(chunk.to_bytes())
            if len(received) > http.MAX_REPLY_BYTES:
                raise http.oversized()
            has_more.set()

    receiving = asyncio.create_task(receive())
    receiving.add_done_callback(lambda _: has_more.set())
    try:
        while given < len(received) or not receiving.done():
            await has_more.wait()
            has_more.clear()
            fresh, given = bytes(received[given:]), len(received)
            yield fresh
        receiving.result()
    finally:
        if receiving.cancel():
            await asyncio.wait([receiving])
        if not receiving.cancelled():
            receiving.exception()  # A break after the last event is no matter.


def _only_accepted(content: bytes) -> BadReply:
    return BadReply("The agent replied 202 Accepted, and so has not answered yet.", _text(content))


def _json(content: bytes, or_text: bool = False) -> Any:
    data = decoded(content)
    if data is NOT_JSON and or_text:
        return _text(content)
    if data is NOT_JSON:
        is_stream = content.lstrip().startswith((b"data:", b"event:")) or b"}\n{" in content
        hint = " For a stream, use --adapter streaming." if is_stream else ""
        raise BadReply(f"The agent's reply is not JSON, {OR_TOO_DEEP}.{hint}", _text(content))
    return data


def _text(content: bytes | bytearray) -> str:
    return content.decode(errors="replace")
