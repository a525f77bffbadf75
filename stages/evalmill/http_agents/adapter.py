"""The base class of adapters, which sends one request and reads one reply."""

from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from evalmill.errors import UsageError
from evalmill.execute.replies.turn import TurnReply
from evalmill.http_agents.events import StreamEvent
from evalmill.http_agents.failures import BadReply
from evalmill.http_agents.http_turn import TurnClient
from evalmill.http_agents.options import AdapterOptions
from evalmill.http_agents.replies import OUTPUT_KEYS, read_reply
from evalmill.http_agents.server import Statuses
from evalmill.http_agents.streams import read_stream
from evalmill.http_agents.templates import BodyTemplate, ReplyPaths
from evalmill.http_agents.turn import TurnRequest
from evalmill.http_agents.usage import usage_in
from evalmill.records import Call

_CONTINUING = ("history", "messages", "session_id", "thread_id")


class HttpAdapter:
    """Speaks one protocol to one endpoint."""

    has_side_effects = True
    has_threads = False
    """Whether it keeps a conversation together outside the request template."""
    streams = False
    output_keys: tuple[str, ...] = OUTPUT_KEYS

    def __init__(self, url: str, options: AdapterOptions) -> None:
        self.url = url
        self.path = urlsplit(url).path.rstrip("/")
        self.options = options
        self.template = None if options.request is None else BodyTemplate(options.request)
        self.paths = None if options.response is None else ReplyPaths(options.response)

    def at(self, path: str) -> str:
        """Return the URL of another path on the same server. The query stays, since it may hold the key."""
        return urlsplit(self.url)._replace(path=path).geturl()

    def admit(self, turn: TurnRequest) -> None:
        """Raise UsageError for a turn that cannot be sent."""
        if not self.template:
            return
        self.template.fill(turn)
        if len(turn.task.turns) > 1 and not (self.has_threads or self.template.names & {*_CONTINUING}):
            raise UsageError(
                "It has several turns, and the request template does not tell the agent of the earlier ones. "
                f"Add one of {', '.join('{{' + name + '}}' for name in _CONTINUING)}."
            )

    def body(self, turn: TurnRequest) -> Any:
        return self.template.fill(turn) if self.template else self.usual_body(turn)

    def usual_body(self, turn: TurnRequest) -> Any:
        return {"query": turn.query, "context": turn.full_context, "enable_tracing": True} | (
            turn.session or {}
        )

    def read(self, reply: Any, turn: TurnRequest) -> TurnReply:
        if self.paths:
            return self.paths.read(reply, turn.query)
        return read_reply(reply, turn.query, self.output_keys)

    async def read_events(self, events: AsyncIterator[StreamEvent], turn: TurnRequest) -> TurnReply:
        return await read_stream(events, turn.query, self.paths)

    def usage_in(self, received: list[dict[str, Any]]) -> list[Call]:
        """Read what a reply that was no answer, or its events, say was used."""
        answer = TurnReply(calls=usage_in(received))
        if self.paths and received:
            with suppress(BadReply):
                self.paths.with_parts(answer, received[-1])
        return answer.calls

    async def take(self, turn: TurnRequest, client: TurnClient) -> TurnReply:
        """Take one turn, unless an earlier invocation has."""
        answer, _ = await client.meter.once("turn", lambda: self.ask(turn, client), TurnReply)
        return answer

    async def ask(self, turn: TurnRequest, client: TurnClient) -> TurnReply:
        return await self.send(self.body(turn), turn, client)

    async def send(
        self, body: Any, turn: TurnRequest, client: TurnClient, expected: Statuses = ()
    ) -> TurnReply:
        """POST the body to the adapter's URL, and read the reply whole or as a stream."""
        if self.streams:
            return await client.stream(self.url, body, partial(self.read_events, turn=turn), expected)
        or_text = bool(self.paths and self.paths.takes_text)
        return self.read(await client.post(self.url, body, expected, or_text=or_text), turn)
