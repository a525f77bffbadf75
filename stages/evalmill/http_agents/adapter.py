"""What a protocol's module provides."""

from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from evalmill.errors import UsageError
from evalmill.http_agents.failures import BadReply
from evalmill.http_agents.http_turn import Line
from evalmill.http_agents.options import Options
from evalmill.http_agents.replies import OUTPUT_KEYS, read_reply
from evalmill.http_agents.templates import Paths, Template
from evalmill.http_agents.turn import Answer, Ask
from evalmill.http_agents.usage import usage_in
from evalmill.records import Call

_CONTINUING = ("history", "messages", "session_id", "thread_id")


class Adapter:
    """Speaks one protocol to one endpoint."""

    has_side_effects = True
    has_threads = False
    """It keeps a conversation together outside the request template."""

    def __init__(self, url: str, options: Options) -> None:
        self.url = url
        self.path = urlsplit(url).path.rstrip("/")
        self.options = options
        self.template = None if options.request is None else Template(options.request)
        self.paths = None if options.response is None else Paths(options.response)

    def at(self, path: str) -> str:
        """Another path on the same server. The query stays, since it may hold the key."""
        return urlsplit(self.url)._replace(path=path).geturl()

    def admit(self, ask: Ask) -> None:
        """Raise UsageError for a turn that cannot be sent."""
        if not self.template:
            return
        self.template.fill(ask)
        if len(ask.task.turns) > 1 and not (self.has_threads or self.template.names & {*_CONTINUING}):
            raise UsageError(
                "It has several turns, and the request template does not tell the agent of the earlier ones. "
                f"Add one of {', '.join('{{' + name + '}}' for name in _CONTINUING)}."
            )

    def body(self, ask: Ask) -> Any:
        return self.template.fill(ask) if self.template else self.usual_body(ask)

    def usual_body(self, ask: Ask) -> Any:
        return {
            "query": ask.query,
            "context": ask.full_context,
            "enable_tracing": True,
            **(ask.session or {}),
        }

    def read(self, reply: Any, ask: Ask, keys: tuple[str, ...] = OUTPUT_KEYS) -> Answer:
        return self.paths.read(reply, ask.query) if self.paths else read_reply(reply, ask.query, keys)

    def usage_in(self, told: list[dict[str, Any]]) -> list[Call]:
        """What a reply that was no answer, or its events, say was used."""
        answer = Answer(calls=usage_in(told))
        if self.paths and told:
            with suppress(BadReply):
                self.paths.with_parts(answer, told[-1])
        return answer.calls

    async def take(self, ask: Ask, line: Line) -> Answer:
        """Take one turn, unless an earlier invocation has."""
        answer, _ = await line.once("turn", lambda: self.ask(ask, line), Answer)
        return answer

    async def ask(self, ask: Ask, line: Line) -> Answer:
        return self.read(await line.post(self.url, self.body(ask)), ask)
