"""The `langgraph` adapter: a graph behind one route, or the LangGraph server's threads and runs."""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from evalmill.errors import Halted
from evalmill.http_agents.adapter import Adapter
from evalmill.http_agents.data import as_text, first, objects
from evalmill.http_agents.events import Event
from evalmill.http_agents.failures import BadReply, broken_stream, crash
from evalmill.http_agents.graphs import GraphState
from evalmill.http_agents.http_turn import Line, Lookup
from evalmill.http_agents.messages import content_of, role_of
from evalmill.http_agents.options import Options
from evalmill.http_agents.replies import STATE_KEYS
from evalmill.http_agents.server import Declined
from evalmill.http_agents.streams import read_stream
from evalmill.http_agents.turn import Answer, Ask

_SERVERS_ROUTE = re.compile(r"/(threads(/.*)?|runs/(wait|stream)|ok|info)$")


class LangGraph(Adapter):
    has_threads = True

    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        self._base = _SERVERS_ROUTE.sub("", self.path)
        self._is_server = self._base != self.path
        self._may_be_server = not self.path or options.assistant_id is not None
        self._health = Lookup(self.at(f"{self._base}/ok"))

    async def ask(self, ask: Ask, line: Line) -> Answer:
        if not self._is_server and not (self._may_be_server and await self._health.get(line) is not None):
            try:
                return await self._ask_route(ask, line)
            except Declined:
                self._is_server = True
        return await self._ask_server(ask, line)

    def usual_body(self, ask: Ask) -> Any:
        # A server that keeps a thread would otherwise hear each message twice.
        asked = self._input(ask, ask.messages[-1:] if ask.session else ask.messages)
        return ask.full_context | (ask.session or {}) | asked

    def _input(self, ask: Ask, messages: list[dict[str, Any]]) -> dict[str, Any]:
        key = as_text(ask.context.get("input_key") or self.options.input_key or "messages")
        return {key: messages if key == "messages" else ask.query}

    async def _ask_route(self, ask: Ask, line: Line) -> Answer:
        body, expected = self.body(ask), (404, 405) if self._may_be_server else ()
        if self.options.streaming:
            return await line.stream(
                self.url, body, lambda events: read_stream(events, ask.query, self.paths), expected=expected
            )
        return self.read(await line.post(self.url, body, expected=expected), ask, STATE_KEYS)

    async def _ask_server(self, ask: Ask, line: Line) -> Answer:
        if ask.session:
            try:
                return await self._run(ask, line, ask.session, ask.messages[-1:], expected=(404,))
            except Declined:  # The server has lost the thread since an earlier invocation.
                pass
        made = await line.post(
            self.at(f"{self._base}/threads"), {"metadata": {"source": "evalmill"}}, harmless=True
        )
        if not isinstance(first(made, "thread_id"), str):
            raise BadReply("The server made no thread.", made)
        return await self._run(ask, line, {"thread_id": made["thread_id"]}, ask.messages, expected=())

    async def _run(
        self,
        ask: Ask,
        line: Line,
        session: dict[str, Any],
        messages: list[dict[str, Any]],
        expected: tuple[int, ...],
    ) -> Answer:
        options, thread = self.options, f"{self._base}/threads/{quote(session['thread_id'], safe='')}"
        body = {
            "assistant_id": ask.context.get("assistant_id") or options.assistant_id or "agent",
            "input": self.template.fill(ask) if self.template else self._input(ask, messages),
            "stream_mode": ["values", "updates", *(["messages-tuple"] if options.streaming else [])],
            "on_disconnect": "cancel",
        }
        if config := ask.context.get("graph_config") or options.graph_config:
            body["config"] = config
        if session.get("checkpoint_id"):  # Leaves behind what an interrupted try of this turn added.
            body["checkpoint_id"] = session["checkpoint_id"]
        answer = await line.stream(
            self.at(f"{thread}/runs/stream"),
            body,
            lambda events: self._read_run(events, ask),
            expected=expected,
        )
        answer.session = {"thread_id": session["thread_id"]}
        # A graph may end on a tool, but so may a stream that closed early: the server sends no last event.
        ends_on_tool = any(
            (step["role"], step["content"]) == ("tool", answer.output) for step in answer.steps[-1:]
        )
        state = None
        if ends_on_tool or not ask.is_last:
            with suppress(Halted):  # The turn is paid for, and must be kept even so.
                state = await line.look(self.at(f"{thread}/state"))
        if ends_on_tool and first(state, "next") != []:
            raise broken_stream("The run's stream closed before the graph had finished.", answer.steps[-1])
        answer.session["checkpoint_id"] = first(first(state, "checkpoint"), "checkpoint_id")
        return answer

    async def _read_run(self, events: AsyncIterator[Event], ask: Ask) -> Answer:
        graph, first_token_s, last = GraphState(), None, ""
        async for event in events:
            last = event.text or last
            if event.name == "error":
                raise crash(event.text, "The graph crashed")
            if event.name == "updates" and isinstance(event.data, dict):
                graph.update(event.data)
            elif event.name in ("values", None) and isinstance(event.data, dict):
                graph.replace(event.data)
            elif event.name == "messages" and first_token_s is None and _is_token(event.data):
                first_token_s = event.at_s
        if not graph.state:
            raise broken_stream("The run's stream closed before the graph had any state.", last)
        answer = self.read(graph.state, ask, STATE_KEYS)
        answer.first_token_s = first_token_s
        return answer


def _is_token(data: Any) -> bool:
    return any(role_of(message) == "assistant" and content_of(message) for message in objects(data)[:1])
