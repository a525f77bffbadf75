"""One turn's requests to one server: paced, timed, remembered, and never sent twice unasked."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Container
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import urljoin

import anyio
import msgspec
from msgspec.structs import replace
from pyreqwest.exceptions import PyreqwestError
from pyreqwest.http import HeaderMap
from pyreqwest.response import Response

from evalmill.context import Context, timed_out
from evalmill.errors import AgentFault, Fault, Halted, Rejected, Trouble
from evalmill.execute.agent import DEFAULT_CONCURRENCY
from evalmill.execute.remote.events import NOT_JSON, Event, decoded, events, events_in
from evalmill.execute.remote.pricing import Prices, book
from evalmill.execute.remote.turn import Answer, BadReply, objects
from evalmill.execute.remote.verbose import show_reply, show_request
from evalmill.jsonio import encode
from evalmill.models import http
from evalmill.models.channel import Request
from evalmill.models.faults import Passing, Throttled, excerpt, sort_status
from evalmill.records import Call

T = TypeVar("T")
Reader = Callable[[AsyncIterator[Event]], Awaitable[Answer]]

_ANY_REFUSAL = frozenset(range(300, 600)) - {429, 503}
_LOOK_S = 10.0
_MOST_REDIRECTS = 3
_WANTS_KEY = re.compile(
    r"authenticat|credential|unauthori[sz]ed|authori[sz]ation header|api[ _-]?key|bearer"
    r"|(invalid|missing|expired|bad|no) (\w+ )?token|token (\w+ )?(invalid|missing|expired|required)",
    re.I,
)
_NOT_RESENT = " The agent may have acted on the request, so it was not sent again (see --resend)."


@dataclass(frozen=True)
class Server:
    name: str
    """Of its quota, and in messages."""
    headers: HeaderMap
    secrets: list[str]
    limit_s: float
    resend: bool
    is_main: bool = True
    """The run's own, rather than one that some cases name."""
    is_provider: bool = False
    """Its failures are a model provider's, never an agent's."""
    answered: asyncio.Event = field(default_factory=asyncio.Event)


class Declined(Exception):
    """A status that the adapter expected it might get."""

    def __init__(self, body: str, trouble: Trouble) -> None:
        self.body = body
        self.trouble = trouble


class _Moved(Exception):
    pass


class Line:
    def __init__(self, server: Server, ctx: Context, prices: Prices) -> None:
        self._prices = prices
        self._noted_s = ctx.activity.clock.elapsed_s
        self.server = server
        self.ctx = ctx
        self.retries = 0
        self.heard: bytes | bytearray = b""
        """The last reply, until its usage has been noted."""
        self.paid: list[Call] = []
        """The turn's calls, but for those that an earlier invocation made."""
        self._is_new = True
        self._work_s = 0.0
        """Of the step under way, during which the task's clock stands still."""
        self._verbose = ctx.session.settings.verbose

    async def once(self, what: Any, produce: Callable[[], Awaitable[T]], kind: Any = Any) -> tuple[T, bool]:
        """A step's outcome, and whether it was taken now rather than by an earlier invocation."""
        ctx, is_new = self.ctx, False

        async def take() -> tuple[Any, float]:
            nonlocal is_new
            is_new, self._work_s, before = True, 0.0, self.retries
            self._is_new = True
            try:
                return (await produce(), self.retries - before), self._work_s
            except Trouble:
                ctx.activity.clock.add(self._work_s)
                raise

        value, retries = await ctx.remember((ctx.job.answer_key, ctx.turn, what), take)
        self._is_new = is_new
        if is_new:
            return value, True
        self.retries += retries
        return msgspec.convert(value, kind), False

    def note(self, answer: Answer) -> None:
        """Trace its steps, its tool calls and its usage, which is unknown unless it says."""
        ctx, activity = self.ctx, self.ctx.activity
        if answer.steps or answer.tool_calls:
            ctx.record(*answer.steps, *answer.tool_calls)
        *calls, last = [*map(self._prices.priced, answer.calls)] or [Call()]
        elapsed_s = activity.clock.elapsed_s
        latency_s = last.latency_s if calls else elapsed_s - self._noted_s
        calls.append(replace(last, attempts=last.attempts + self.retries, latency_s=latency_s))
        priced = [call for call in calls if call.usage.cost_usd is not None]
        self.paid += calls if self._is_new else []
        if priced and self._is_new:
            book(ctx, priced, self.paid)
        # What is booked must not be counted again when the answer is stored.
        activity.calls += [replace(call, reported=call.usage.cost_usd is None) for call in calls]
        self.retries, self._noted_s, self.heard = 0, elapsed_s, b""

    async def last_told(self) -> list[dict[str, Any]]:
        """The last reply, or its events, as far as they are JSON objects."""
        told = [decoded(content := bytes(self.heard))]
        if content and told[0] is NOT_JSON:
            with suppress(Trouble):
                async with aclosing(events_in(content)) as framed:
                    async for event in framed:
                        told += [{"event": event.name} | data for data in objects([event.data])]
        return objects(told)

    async def post(
        self,
        url: str,
        body: Any,
        *,
        expected: Container[int] = (),
        harmless: bool = False,
        later: bool = False,
    ) -> Any:
        """The reply as JSON. `later` allows 202 Accepted."""
        status, content = await self.fetch("POST", url, body, expected, harmless)
        if status == 202 and not later:
            raise BadReply("The agent replied 202 Accepted, and so has not answered yet.", _text(content))
        return _json(content)

    async def get(self, url: str, *, expected: Container[int] = ()) -> Any:
        return _json((await self.fetch("GET", url, None, expected, True))[1])

    async def look(self, url: str) -> Any:
        """What a GET tells of the server, if anything. It is no part of the agent's work."""
        work_s, retries, heard = self._work_s, self.retries, self.heard
        try:
            return _json((await self.fetch("GET", url, None, _ANY_REFUSAL, False, _LOOK_S))[1])
        except (Declined, Fault):
            return None
        finally:
            self._work_s, self.retries, self.heard = work_s, retries, heard

    async def fetch(
        self,
        method: str,
        url: str,
        body: Any,
        expected: Container[int] = (),
        harmless: bool = False,
        limit_s: float | None = None,
    ) -> tuple[int, bytes]:
        data = None if body is None else encode(body)

        async def send(url: str, request: Request) -> tuple[int, bytes]:
            response, content = await self.ctx.session.models.http.send(
                method, url, self.server.headers, data
            )
            if self._verbose:
                show_reply(self.ctx, response.status, content, self.server.secrets)
            request.headers, self.heard = response.headers, content
            if not 200 <= response.status < 300:
                raise self._refusal(url, response, content, expected)
            return response.status, content

        return await self._follow(method, url, data, send, harmless, limit_s)

    async def stream(self, url: str, body: Any, read: Reader, *, expected: Container[int] = ()) -> Answer:
        data, pool = encode(body), self.ctx.session.models.http

        async def send(url: str, request: Request) -> Answer:
            received, sent_at, status = bytearray(), monotonic(), None
            self.heard = received
            try:
                post = pool.client.post(url).headers(self.server.headers).body_bytes(data)
                async with post.streamed_read_buffer_limit(0).build_streamed() as response:
                    status, request.headers = response.status, response.headers
                    async with aclosing(_chunks(response, received)) as chunks:
                        if not 200 <= status < 300:
                            raise self._refusal(
                                url, response, b"".join([it async for it in chunks]), expected
                            )
                        async with aclosing(events(chunks, sent_at)) as framed:
                            return await read(framed)
            except PyreqwestError as error:
                trouble = pool.trouble(error)
                if received:
                    trouble.message += (
                        f". It had sent: ...{excerpt(_text(received[-300:]), self.server.secrets)}"
                    )
                raise trouble from None
            finally:
                if self._verbose and status:
                    show_reply(self.ctx, status, bytes(received), self.server.secrets)

        return await self._follow("POST", url, data, send, False, None)

    async def wait(self, seconds: float) -> None:
        """Between polls, while the agent works."""
        left_s = self._left_s()
        await anyio.sleep(min(seconds, left_s))
        self._work_s += seconds
        if seconds >= left_s:
            raise self._timed_out()

    async def paced(
        self, work: Callable[[Request], Awaitable[T]], harmless: bool = False, limit_s: float | None = None
    ) -> T:
        """Do what sends one request, under the server's quota."""
        ctx, server = self.ctx, self.server
        request = Request(continues=bool(ctx.turn or self._work_s))
        request.resend = harmless or server.resend
        is_agents_time = limit_s is None and not server.is_provider
        limit_s = limit_s or (server.limit_s if server.is_provider else self._left_s())

        async def attempt(request: Request) -> T | Exception:
            started = monotonic()
            try:
                async with asyncio.timeout(limit_s):
                    return await work(request)
            except TimeoutError:
                failure: Passing = http.timed_out(limit_s)
            except Passing as passing:
                failure = passing
            except (Halted, Rejected):
                raise
            except (Trouble, Declined, _Moved) as outcome:  # As a value, since the server did answer.
                return outcome
            finally:
                latency[0] = monotonic() - started
            request.resend &= not (is_agents_time and failure.kind == "timeout")
            raise failure

        latency = [0.0]
        try:
            outcome = await ctx.session.models.channel(server.name, concurrency=DEFAULT_CONCURRENCY).run(
                attempt, request
            )
        except Passing as failure:
            if is_agents_time and failure.kind == "timeout":
                latency[0] = max(latency[0], limit_s)
                raise self._timed_out() from None
            failure.message += _NOT_RESENT if failure.maybe_done and not request.resend else ""
            raise
        finally:
            self._work_s += latency[0]
            self.retries += max(0, request.attempts - 1)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _follow(
        self,
        method: str,
        url: str,
        data: bytes | None,
        send: Callable[[str, Request], Awaitable[T]],
        harmless: bool,
        limit_s: float | None,
    ) -> T:
        async def work(request: Request) -> T:
            if self._verbose:
                show_request(self.ctx, f"{method} {url}", self.server.headers, data, self.server.secrets)
            return await send(url, request)

        for _ in range(1 + _MOST_REDIRECTS):
            try:
                return await self.paced(work, harmless, limit_s)
            except _Moved as moved:
                url = moved.args[0]
        raise Fault("bad_endpoint", "The agent's server redirects in a circle.")

    def _refusal(self, url: str, response: Response, content: bytes, expected: Container[int]) -> Exception:
        status, text, server = response.status, _text(content), self.server
        if status < 400:
            location = response.get_header("location") or ""
            # Only what adds or drops a final slash is sure to stay on the same server.
            if status in (307, 308) and _but_for_slash(urljoin(url, location)) == _but_for_slash(url):
                return _Moved(urljoin(url, location))
            text = f"Redirected to {location}, which is not followed. If that is the agent, name it instead."
        trouble = sort_status(status, text, response.headers, server.secrets)
        if server.is_provider:
            return trouble
        # One case may well get a 403 or a 404 of its own, so only a refused key stops the run.
        wants_key = status == 403 and not server.answered.is_set() and _WANTS_KEY.search(text[:2000])
        if wants_key and trouble.kind != "no_credit":
            trouble = Halted("bad_key", trouble.message)
        stops_run = server.is_main and (
            wants_key or status in (401, 407) or (status in (402, 429) and trouble.kind == "no_credit")
        )
        if isinstance(trouble, Halted) and not stops_run:
            trouble = Rejected("bad_request", trouble.message)
        return (
            Declined(text, trouble) if status in expected and not isinstance(trouble, Throttled) else trouble
        )

    def _left_s(self) -> float:
        return max(0.0, self.server.limit_s - self.ctx.activity.clock.elapsed_s - self._work_s)

    def _timed_out(self) -> AgentFault:
        fault = timed_out(self.server.limit_s)
        if self.server.limit_s < self.ctx.session.settings.timeout:
            fault.kind = "case_timeout"  # A longer --timeout would not give it more time.
        return fault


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
    while (chunk := await response.body_reader.read_chunk()) is not None:
        received += (data := chunk.to_bytes())
        if len(received) > http.MAX_REPLY_BYTES:
            raise http.oversized()
        yield data


def _json(content: bytes) -> Any:
    data = decoded(content)
    if data is NOT_JSON:
        is_stream = content.lstrip().startswith((b"data:", b"event:")) or b"}\n{" in content
        raise BadReply(
            "The agent's reply is not JSON."
            + (" For a stream, use --adapter streaming." if is_stream else ""),
            _text(content),
        )
    return data


def _text(content: bytes | bytearray) -> str:
    return content.decode(errors="replace")


def _but_for_slash(url: str) -> tuple[str, str]:
    address, _, query = url.partition("?")
    return address.removesuffix("/"), query
