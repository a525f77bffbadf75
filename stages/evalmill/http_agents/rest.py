"""The `http` and `streaming` adapters."""

from typing import Any

from evalmill.http_agents.adapter import Adapter
from evalmill.http_agents.http_turn import Line
from evalmill.http_agents.langserve import LangServe, wants_input
from evalmill.http_agents.options import Options
from evalmill.http_agents.server import Declined
from evalmill.http_agents.streams import read_stream
from evalmill.http_agents.turn import Answer, Ask


class Rest(Adapter):
    """EvalView's configs call LangServe by these names, so an endpoint that may be one is looked at first."""

    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        may_be = self.path.endswith(("/invoke", "/stream")) and not self.template
        self._langserve = LangServe(url, options) if may_be else None
        self._is_langserve = False

    async def ask(self, ask: Ask, line: Line) -> Answer:
        if self._langserve is None:
            return await self._ask(ask, line, ())
        if not self._is_langserve and await self._langserve.input_schema(line) is None:
            try:
                return await self._ask(ask, line, (422,))
            except Declined as declined:
                if not wants_input(declined.body):
                    raise declined.trouble from None
        self._is_langserve = True
        return await self._langserve.ask(ask, line)

    async def _ask(self, ask: Ask, line: Line, expected: tuple[int, ...]) -> Answer:
        or_text = bool(self.paths and self.paths.takes_text)
        return self.read(await line.post(self.url, self.body(ask), expected=expected, or_text=or_text), ask)


class Streaming(Rest):
    def usual_body(self, ask: Ask) -> Any:
        asked = dict.fromkeys(("message", "prompt", "query"), ask.query)
        tapescope = {"route": "conversational", "userId": "test-user"}
        return tapescope | ask.full_context | (ask.session or {}) | asked

    async def _ask(self, ask: Ask, line: Line, expected: tuple[int, ...]) -> Answer:
        return await line.stream(
            self.url,
            self.body(ask),
            lambda events: read_stream(events, ask.query, self.paths),
            expected=expected,
        )
