"""One turn's HTTP requests to one server."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Container
from contextlib import aclosing, asynccontextmanager
from time import monotonic
from typing import Any, TypeVar

from pyreqwest.exceptions import PyreqwestError
from pyreqwest.response import Response

from evalmill._util.jsonio import encode
from evalmill.errors import Fault
from evalmill.http_agents.events import Event, events
from evalmill.http_agents.failures import BadReply
from evalmill.http_agents.server import Declined, Moved
from evalmill.http_agents.turn import Answer
from evalmill.http_agents.turn_accounting import Meter
from evalmill.models import http
from evalmill.models.decoding import NOT_JSON, OR_TOO_DEEP, decoded
from evalmill.models.faults import excerpt
from evalmill.models.rate_limited import ChannelCall
from evalmill.run.verbose import show_reply, show_request

T = TypeVar("T")
Reader = Callable[[AsyncIterator[Event]], Awaitable[Answer]]

_ANY_REFUSAL = frozenset(range(300, 600)) - {429, 503}
_LOOK_S = 10.0
_MAX_REDIRECTS = 3


class Line(Meter):
    async def post(
        self,
        url: str,
        body: Any,
        *,
        expected: Container[int] = (),
        harmless: bool = False,
        later: bool = False,
        or_text: bool = False,
    ) -> Any:
        """The reply as JSON. `later` allows 202 Accepted, and `or_text` a reply that is not JSON."""
        status, content = await self._fetch("POST", url, body, expected, harmless)
        if status == 202 and not later:
            raise _only_accepted(content)
        return _json(content, or_text)

    async def get(self, url: str, *, expected: Container[int] = ()) -> Any:
        return _json((await self._fetch("GET", url, None, expected, True))[1])

    async def look(self, url: str) -> Any:
        """What a GET tells of the server, if anything. It is no part of the agent's work."""
        work_s, retries, heard = self._work_s, self.retries, self.heard
        try:
            return _json((await self._fetch("GET", url, None, _ANY_REFUSAL, False, _LOOK_S))[1])
        except (Declined, Fault):
            return None
        finally:
            self._work_s, self.retries, self.heard = work_s, retries, heard

    async def _fetch(
        self,
        method: str,
        url: str,
        body: Any,
        expected: Container[int] = (),
        harmless: bool = False,
        limit_s: float | None = None,
    ) -> tuple[int, bytes]:
        data = None if body is None else encode(body)

        async def send(url: str, request: ChannelCall) -> tuple[int, bytes]:
            response, content = await self.ctx.models.http.send(method, url, self.server.headers, data)
            if self.ctx.settings.verbose:
                show_reply(self.ctx, response.status, content, self.server.secrets)
            request.headers, self.heard = response.headers, content
            if not 200 <= response.status < 300:
                raise self.server.refusal(url, response, content, expected)
            return response.status, content

        return await self._follow(method, url, data, send, harmless, limit_s)

    async def stream(self, url: str, body: Any, read: Reader, *, expected: Container[int] = ()) -> Answer:
        data, pool = encode(body), self.ctx.models.http

        async def send(url: str, request: ChannelCall) -> Answer:
            self.heard = received = bytearray()
            await asyncio.sleep(0)  # As in `Http.send`, calls into the client then come in bursts.
            sent_at = monotonic()
            try:
                post = pool.client.post(url).headers(self.server.headers).body_bytes(data)
                async with post.streamed_read_buffer_limit(0).build_streamed() as response:
                    request.headers = response.headers
                    async with (
                        self._body(url, response, received, expected) as chunks,
                        aclosing(events(chunks, sent_at)) as framed,
                    ):
                        answer = await read(framed)
                        await asyncio.sleep(0)
                await asyncio.sleep(0)
                return answer
            except PyreqwestError as error:
                trouble, last = pool.classify(error), _text(received[-300:])
                trouble.message += f". It had sent: ...{excerpt(last, self.server.secrets)}" if last else ""
                raise trouble from None

        return await self._follow("POST", url, data, send, False, None)

    @asynccontextmanager
    async def _body(
        self, url: str, response: Response, received: bytearray, expected: Container[int]
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Raises unless it may hold an answer."""
        status = response.status
        try:
            async with aclosing(_chunks(response, received)) as chunks:
                if not 200 <= status < 300:
                    raise self.server.refusal(url, response, b"".join([it async for it in chunks]), expected)
                if status == 202 and "stream" not in (response.get_header("content-type") or ""):
                    raise _only_accepted(b"".join([it async for it in chunks]))
                yield chunks
        finally:
            if self.ctx.settings.verbose:
                show_reply(self.ctx, status, bytes(received), self.server.secrets)

    async def _follow(
        self,
        method: str,
        url: str,
        data: bytes | None,
        send: Callable[[str, ChannelCall], Awaitable[T]],
        harmless: bool,
        limit_s: float | None,
    ) -> T:
        async def work(request: ChannelCall) -> T:
            if self.ctx.settings.verbose:
                show_request(self.ctx, f"{method} {url}", self.server.headers, data, self.server.secrets)
            return await send(url, request)

        for _ in range(1 + _MAX_REDIRECTS):
            try:
                return await self.paced(work, harmless, limit_s)
            except Moved as moved:
                url = moved.args[0]
        raise Fault("bad_endpoint", "The agent's server redirects in a circle.")


class Lookup:
    """A GET that is made once for all tasks."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._found: list[Any] = []
        self._lock = asyncio.Lock()

    async def get(self, line: Line) -> Any:
        if not self._found:
            async with self._lock:
                self._found = self._found or [await line.look(self._url)]
        return self._found[0]


async def _chunks(response: Response, received: bytearray) -> AsyncGenerator[bytes]:
    """All that has come since the last. Parsing between reads would wake the client's thread for each token."""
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
        raise BadReply(
            f"The agent's reply is not JSON, {OR_TOO_DEEP}."
            + (" For a stream, use --adapter streaming." if is_stream else ""),
            _text(content),
        )
    return data


def _text(content: bytes | bytearray) -> str:
    return content.decode(errors="replace")
