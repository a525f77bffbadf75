"""The `langgraph` adapter: a graph behind one route, or the LangGraph server's threads and runs."""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from evalmill.errors import Halted
from evalmill.execute.replies.data import as_text, first, objects
from evalmill.execute.replies.messages import content_of, role_of
from evalmill.execute.replies.turn import TurnReply
from evalmill.http_agents.adapter import HttpAdapter
from evalmill.http_agents.events import StreamEvent
from evalmill.http_agents.failures import BadReply, broken_stream, crash
from evalmill.http_agents.graphs import GraphState
from evalmill.http_agents.http_turn import SharedGet, TurnClient
from evalmill.http_agents.options import AdapterOptions
from evalmill.http_agents.replies import STATE_KEYS
from evalmill.http_agents.server import Declined
from evalmill.http_agents.turn import TurnRequest

_SERVERS_ROUTE = re.compile(r"/(threads(/.*)?|runs/(wait|stream)|ok|info)$")


class LangGraph(HttpAdapter):
    """Talks to the LangGraph server if the URL leads to one, and else to the route."""

    has_threads = True
    output_keys = STATE_KEYS

    def __init__(self, url: str, options: AdapterOptions) -> None:
        super().__init__(url, options)
        self.streams = options.streaming
        self._base = _SERVERS_ROUTE.sub("", self.path)
        self._is_server = self._base != self.path
        self._may_be_server = not self.path or options.assistant_id is not None
        self._health = SharedGet(self.at(f"{self._base}/ok"))

    async def ask(self, turn: TurnRequest, client: TurnClient) -> TurnReply:
        if not self._is_server and not (self._may_be_server and await self._health.get(client) is not None):
            expected = (404, 405) if self._may_be_server else ()
            with suppress(Declined):
                return await self.send(self.body(turn), turn, client, expected)
            self._is_server = True
        if turn.session:
            with suppress(Declined):  # The server may have lost the thread since an earlier invocation.
                return await self._run(turn, client, turn.session)
        metadata = {"source": "evalmill"}
        made = await client.post(self.at(f"{self._base}/threads"), {"metadata": metadata}, harmless=True)
        if not isinstance(first(made, "thread_id"), str):
            raise BadReply("The server made no thread.", made)
        return await self._run(turn, client, {"thread_id": made["thread_id"]})

    def usual_body(self, turn: TurnRequest) -> Any:
        # A server that keeps a thread would otherwise hear each message twice.
        asked = self._input(turn, turn.messages[-1:] if turn.session else turn.messages)
        return turn.full_context | (turn.session or {}) | asked

    def _input(self, turn: TurnRequest, messages: list[dict[str, Any]]) -> dict[str, Any]:
        key = as_text(turn.context.get("input_key") or self.options.input_key or "messages")
        return {key: messages if key == "messages" else turn.query}

    async def _run(self, turn: TurnRequest, client: TurnClient, session: dict[str, Any]) -> TurnReply:
        messages, expected = (turn.messages[-1:], [404]) if session is turn.session else (turn.messages, [])
        options, thread = self.options, f"{self._base}/threads/{quote(session['thread_id'], safe='')}"
        body = {
            "assistant_id": turn.context.get("assistant_id") or options.assistant_id or "agent",
            "input": self.template.fill(turn) if self.template else self._input(turn, messages),
            "stream_mode": ["values", "updates", *(["messages-tuple"] if options.streaming else [])],
            "on_disconnect": "cancel",
        }
        if config := turn.context.get("graph_config") or options.graph_config:
            body["config"] = config
        if session.get("checkpoint_id"):  # Leaves behind what an interrupted try of this turn added.
            body["checkpoint_id"] = session["checkpoint_id"]
        read = partial(self._read_run, turn=turn)
        answer = await client.stream(self.at(f"{thread}/runs/stream"), body, read, expected)
        answer.session = {"thread_id": session["thread_id"]}
        # A graph may end on a tool, but so may a stream that closed early: the server sends no last event.
        last = answer.steps[-1] if answer.steps else {}
        ends_on_tool = (last.get("role"), last.get("content")) == ("tool", answer.output)
        state = None
        if ends_on_tool or not turn.is_last:
            with suppress(Halted):  # The turn is paid for, and must be kept even so.
                state = await client.look(self.at(f"{thread}/state"))
        if ends_on_tool and first(state, "next") != []:
            raise broken_stream("The run's stream closed before the graph had finished.", last)
        answer.session["checkpoint_id"] = first(first(state, "checkpoint"), "checkpoint_id")
        return answer

    async def _read_run(self, events: AsyncIterator[StreamEvent], turn: TurnRequest) -> TurnReply:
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
        return replace(self.read(graph.state, turn), first_token_s=first_token_s)


def _is_token(data: Any) -> bool:
    return any(role_of(message) == "assistant" and content_of(message) for message in objects(data)[:1])
