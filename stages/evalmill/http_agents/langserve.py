"""The `langserve` adapter: /invoke and /stream, with the input in the shape that the chain asks for."""

from collections.abc import AsyncIterator
from typing import Any

from evalmill.errors import Fault
from evalmill.http_agents.adapter import Adapter
from evalmill.http_agents.chunks import joined
from evalmill.http_agents.data import first, objects
from evalmill.http_agents.events import Event
from evalmill.http_agents.failures import BadReply, broken_stream, crash, is_error_kind, raise_if_error
from evalmill.http_agents.http_turn import Line, Lookup
from evalmill.http_agents.options import Options
from evalmill.http_agents.replies import STATE_KEYS, read_value
from evalmill.http_agents.turn import Answer, Ask
from evalmill.models.decoding import NOT_JSON, decoded

_QUERY_KEYS = ("input", "question", "query", "prompt", "text", "message")
_HISTORY_KEYS = ("chat_history", "history", "conversation_history")


class LangServe(Adapter):
    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        self._streams = self.path.endswith("/stream") or (
            options.streaming and not self.path.endswith("/invoke")
        )
        base = self.path.removesuffix("/stream" if self._streams else "/invoke")
        self._target = self.at(f"{base}/{'stream' if self._streams else 'invoke'}")
        self._schema = Lookup(self.at(f"{base}/input_schema"))

    async def input_schema(self, line: Line) -> dict[str, Any] | None:
        schema = await self._schema.get(line)
        return schema if is_schema(schema) else None

    async def ask(self, ask: Ask, line: Line) -> Answer:
        if self.template:
            body = self.template.fill(ask)
        else:
            body = {"input": _input(ask, await self.input_schema(line) or {}, self.options.input_key)}
            configurable = {"session_id": ask.thread_id, "thread_id": ask.thread_id}
            body["config"] = {"configurable": configurable} | self.options.graph_config
        if self._streams:
            return await line.stream(self._target, body, lambda events: self._read_stream(events, ask))
        return self._read(await line.post(self._target, body), ask)

    def _read(self, reply: Any, ask: Ask) -> Answer:
        if self.paths:
            return self.paths.read(reply, ask.query)
        raise_if_error(reply if isinstance(reply, dict) else {})
        if first(reply, "output") is None:
            raise BadReply("The reply has no `output`, as LangServe's do.", reply)
        return read_value(reply["output"], ask.query)

    async def _read_stream(self, events: AsyncIterator[Event], ask: Ask) -> Answer:
        chunks: list[Any] = []
        first_token_s, last = None, ""
        async for event in events:
            last = event.text or last
            if is_error_kind(event.name):
                raise crash(event.text)
            if event.name == "end":
                answer = self._read({"output": joined(chunks)}, ask)
                answer.first_token_s = first_token_s
                return answer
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


def _input(ask: Ask, schema: dict[str, Any], key: str | None) -> Any:
    if "$ref" in schema:
        schema = first(first(schema, "$defs", "definitions"), str(schema["$ref"]).rpartition("/")[2]) or {}
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    messages = [
        {
            "type": {"user": "human", "assistant": "ai"}.get(said["role"], said["role"]),
            "content": said["content"],
        }
        for said in ask.messages
    ]
    if not (key or properties):
        kinds = [choice.get("type") for choice in objects(schema.get("anyOf")) or [schema]]
        if "array" in kinds and (ask.history or "string" not in kinds):
            return messages
        return {**ask.full_context, "input": ask.query} if kinds == ["object"] else ask.query
    history = {name: messages[:-1] for name in _HISTORY_KEYS if name in properties}
    key = key or _query_key(properties, schema.get("required") or [], {*ask.context, *history})
    is_list = key == "messages" or first(properties.get(key), "type") == "array"
    return ask.context | history | {key: messages if is_list else ask.query}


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
