"""The `http` and `streaming` adapters."""

from typing import Any

from evalmill.execute.replies.turn import TurnReply
from evalmill.http_agents.adapter import HttpAdapter
from evalmill.http_agents.http_turn import TurnClient
from evalmill.http_agents.langserve import LangServe, wants_input
from evalmill.http_agents.options import AdapterOptions
from evalmill.http_agents.server import Declined
from evalmill.http_agents.turn import TurnRequest


class Rest(HttpAdapter):
    """Posts JSON to any URL. EvalView calls LangServe `http` too, so an endpoint that may be one is looked at."""

    def __init__(self, url: str, options: AdapterOptions) -> None:
        super().__init__(url, options)
        may_be = self.path.endswith(("/invoke", "/stream")) and not self.template
        self._langserve = LangServe(url, options) if may_be else None
        self._is_langserve = False

    async def ask(self, turn: TurnRequest, client: TurnClient) -> TurnReply:
        if self._langserve is None:
            return await super().ask(turn, client)
        if not self._is_langserve and await self._langserve.input_schema(client) is None:
            try:
                return await self.send(self.body(turn), turn, client, (422,))
            except Declined as declined:
                if not wants_input(declined.body):
                    raise declined.error from None
        self._is_langserve = True
        return await self._langserve.ask(turn, client)


class Streaming(Rest):
    """Posts TapeScope's request, and reads the reply as a stream."""

    streams = True

    def usual_body(self, turn: TurnRequest) -> Any:
        asked = dict.fromkeys(("message", "prompt", "query"), turn.query)
        tapescope = {"route": "conversational", "userId": "test-user"}
        return tapescope | turn.full_context | (turn.session or {}) | asked
