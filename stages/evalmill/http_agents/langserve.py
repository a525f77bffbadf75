"""The `langserve` adapter: /invoke and /stream, with the input in the shape that the chain asks for."""

from collections.abc import AsyncIterator
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from evalmill.errors import Fault
from evalmill.execute.replies.data import Data, first, objects
from evalmill.execute.replies.messages import content_of, is_message
from evalmill.execute.replies.turn import TurnReply
from evalmill.execute.replies.usage import amount
from evalmill.http_agents.adapter import HttpAdapter
from evalmill.http_agents.events import StreamEvent
from evalmill.http_agents.failures import BadReply, broken_stream, crash, is_error_kind, raise_if_error
from evalmill.http_agents.graphs import GraphState, is_update
from evalmill.http_agents.http_turn import SharedGet, TurnClient
from evalmill.http_agents.options import AdapterOptions
from evalmill.http_agents.replies import STATE_KEYS, read_value
from evalmill.http_agents.toolcalls import ToolCallJoiner
from evalmill.http_agents.turn import TurnRequest
from evalmill.models.decoding import NOT_JSON, decoded

_QUERY_KEYS = ("input", "question", "query", "prompt", "text", "message")
_HISTORY_KEYS = ("chat_history", "history", "conversation_history")


class LangServe(HttpAdapter):
    """Invokes or streams a LangServe chain."""

    def __init__(self, url: str, options: AdapterOptions) -> None:
        super().__init__(url, options)
        route = self.path.rpartition("/")[2]
        self.streams = route == "stream" or (options.streaming and route != "invoke")
        base = self.path.removesuffix(route := "/stream" if self.streams else "/invoke")
        self.url = self.at(base + route)
        self._schema = SharedGet(self.at(f"{base}/input_schema"))

    async def input_schema(self, client: TurnClient) -> dict[str, Any] | None:
        schema = await self._schema.get(client)
        return schema if is_schema(schema) else None

    async def ask(self, turn: TurnRequest, client: TurnClient) -> TurnReply:
        if self.template:
            return await super().ask(turn, client)
        given = _input(turn, await self.input_schema(client) or {}, self.options.input_key)
        config = {"configurable": {"session_id": turn.thread_id, "thread_id": turn.thread_id}}
        return await self.send({"input": given, "config": config | self.options.graph_config}, turn, client)

    def read(self, reply: Any, turn: TurnRequest) -> TurnReply:
        if self.paths:
            return self.paths.read(reply, turn.query)
        raise_if_error(reply if isinstance(reply, dict) else {})
        if first(reply, "output") is None:
            raise BadReply("The reply has no `output`, as LangServe's do.", reply)
        return read_value(reply["output"], turn.query)

    async def read_events(self, events: AsyncIterator[StreamEvent], turn: TurnRequest) -> TurnReply:
        chunks: list[Any] = []
        first_token_s, last = None, ""
        async for event in events:
            last = event.text or last
            if is_error_kind(event.name):
                raise crash(event.text)
            if event.name == "end":
                return replace(self.read({"output": joined(chunks)}, turn), first_token_s=first_token_s)
            if event.name == "data":
                chunks.append(event.text if event.data is NOT_JSON else event.data)
                if first_token_s is None and _has_text(chunks[-1]):
                    first_token_s = event.at_s
        raise broken_stream("The stream closed without LangServe's `end` event.", last)


def is_schema(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"title", "properties", "anyOf", "$ref"})


def wants_input(refusal: str | bytes) -> bool:
    """Whether the body of a 422 is LangServe's complaint that `input` is missing."""
    detail = first(decoded(refusal), "detail")
    places = [problem.get("loc") for problem in objects(detail)]
    return any(place in (["input"], ["body", "input"]) for place in places) or "'input'" in str(detail)[:80]


def _input(turn: TurnRequest, schema: dict[str, Any], key: str | None) -> Any:
    if "$ref" in schema:
        schema = first(first(schema, "$defs", "definitions"), str(schema["$ref"]).rpartition("/")[2]) or {}
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    types = {"user": "human", "assistant": "ai"}
    messages = [{"type": types.get(it["role"], it["role"]), "content": it["content"]} for it in turn.messages]
    if not (key or properties):
        kinds = [choice.get("type") for choice in objects(schema.get("anyOf")) or [schema]]
        if "array" in kinds and (turn.history or "string" not in kinds):
            return messages
        return {**turn.full_context, "input": turn.query} if kinds == ["object"] else turn.query
    history = {name: messages[:-1] for name in _HISTORY_KEYS if name in properties}
    key = key or _query_key(properties, schema.get("required") or [], {*turn.context, *history})
    is_list = key == "messages" or first(properties.get(key), "type") == "array"
    return turn.context | history | {key: messages if is_list else turn.query}


def _query_key(properties: dict[str, Any], required: list[str], taken: set[str]) -> str:
    unfilled = [name for name in required or properties if name not in taken]
    if len(unfilled) == 1:
        return unfilled[0]
    for name in ("messages", *_QUERY_KEYS):
        if name in properties:
            return name
    raise Fault(
        "bad_request",
        f"The chain takes {', '.join(properties)}. Say which gets the input, with --adapter-option input_key=NAME; "
        "a case's `context` fills the others.",
    )


def _has_text(chunk: Any) -> bool:
    return bool(chunk if isinstance(chunk, str) else first(chunk, *STATE_KEYS))


def joined(chunks: list[Any]) -> Any:
    """Join a stream's chunks into what /invoke would have returned."""
    parts = objects(chunks)
    if not chunks:
        return None
    if len(parts) < len(chunks):
        return "".join(chunks) if all(isinstance(chunk, str) for chunk in chunks) else chunks[-1]
    if all(map(is_message, parts)):
        return _joined_message(parts)
    if any(map(is_update, parts)):
        graph = GraphState()
        for part in parts:
            graph.update(part)
        return graph.state
    if _grows(parts):
        return parts[-1]  # A JSON parser, like a graph's `values`, sends the whole value so far each time.
    return {key: _joined_field(values) for key, values in _by_key(parts).items()}


def _by_key(parts: list[Data]) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = {}
    for key, value in (item for part in parts for item in part.items()):
        values.setdefault(key, []).append(value)
    return values


def _grows(parts: list[dict[str, Any]]) -> bool:
    """Whether each text goes on from the one before, rather than being the next piece of it."""
    for earlier, part in pairwise(parts):
        texts = {key: old for key, old in earlier.items() if old and isinstance(old, str)}
        # A parser sends a value only when it has changed.
        is_repeat = len(part) == 1 and part == texts
        if is_repeat or earlier.keys() - part.keys():
            return False
        if not all(str(part[key]).startswith(old) for key, old in texts.items()):
            return False
    return True


def _joined_field(values: list[Any]) -> Any:
    if all(isinstance(value, list) for value in values):
        return [item for value in values for item in value]
    return joined(values)


def _joined_message(parts: list[Data]) -> Data:
    fields = _by_key([{key: value for key, value in part.items() if value} for part in parts])
    about = {key: values[-1] for key, values in _by_key(objects(fields.get("response_metadata"))).items()}
    whole = {key: values[-1] for key, values in fields.items()}
    whole |= {"content": "".join(map(content_of, parts)), "response_metadata": about}
    # Anthropic's models count the input in the first chunk, and the output in the last.
    if len(counts := objects(fields.get("usage_metadata"))) > 1:
        whole["usage_metadata"] = _added(counts)
    fragments = ToolCallJoiner()
    for chunks in fields.get("tool_call_chunks", ()):
        fragments.add(chunks)
    calls = [{"name": call.name, "args": call.arguments, "id": call.id} for call in fragments.take()]
    return whole | ({"tool_calls": calls} if calls else {})


def _added(counts: list[Data]) -> Data:
    """Sum token counts, with their details, since cached tokens have a price of their own."""
    return {
        name: _added(objects(values)) if objects(values) else sum(amount(value) or 0 for value in values)
        for name, values in _by_key(counts).items()
    }
