"""Reads a stream of tokens and steps: TapeScope's events, and those that other servers commonly send."""

import re
from collections.abc import AsyncIterator, Callable
from functools import lru_cache
from typing import Any, ClassVar

from evalmill.errors import Trouble
from evalmill.execute.remote.events import NOT_JSON, Event
from evalmill.execute.remote.graphs import GraphState, is_update
from evalmill.execute.remote.messages import error_of, fill_result, finish_reason_of, role_of, tool_call_of
from evalmill.execute.remote.replies import STATE_KEYS, find_answer, read_steps, session_of, with_details
from evalmill.execute.remote.templates import Paths
from evalmill.execute.remote.turn import (
    Answer,
    BadReply,
    as_text,
    broken_stream,
    crash,
    first,
    is_error_kind,
    objects,
    raise_if_error,
)
from evalmill.execute.remote.usage import reported
from evalmill.records import Call, ToolCall

Data = dict[str, Any]

_ASIDES = re.compile(
    r"(\w+_)?(start(ed)?|status|thinking|thought|reasoning|ping|heartbeat|keep_?alive|progress)(_\w+)?"
    r"|step_complete|log|debug|info|warning|connected|sources|citations|tool_\w+|tts_\w+"
)
_STEPS = re.compile(r"tool|function|_call|mcp|step|node|retry|attempt|subagent")
"""Events about a part of the work, from whose failure the agent may recover."""
_STATUSES = re.compile(r"status|progress")
_OTHERS = ("user", "tool", "system", "developer")
_ENDS = ("end", "done", "complete", "completed", "finish", "message_end", "message_stop")
_PIECES = ("token", "delta", "text", "content", "chunk", "answer", "response", "message", "data")
_WHOLES = ("output", "result", "final_output")
_NO_ANSWER = re.compile(
    r"\s*(<(!doctype|html|head|body)\b|traceback \(most|internal server error|\[error\]|error:)", re.I
)


async def read_stream(events: AsyncIterator[Event], query: str, paths: Paths | None) -> Answer:
    reader = _Reader(query, paths)
    async for event in events:
        if event.text.strip() == "[DONE]":
            reader.awaits_end = False
            break
        reader.take(event)
        if reader.has_ended:
            break
    return reader.finish()


class _Reader:
    def __init__(self, query: str, paths: Paths | None) -> None:
        self.has_ended = False
        self.awaits_end = False
        """The protocol marks the end of an answer, and has not done so yet."""
        self._query = query
        self._paths = paths
        self._answer = Answer()
        self._pieces: list[str] | None = None
        self._is_final = False
        self._graph = GraphState()
        self._is_structured = False
        self._last = Event(None, "", NOT_JSON, 0.0)
        self._failed_step: str | None = None
        """Until the agent says more."""
        self._roles: dict[str, str] = {}
        """By message, since only a message's first piece says whose it is."""

    def take(self, event: Event) -> None:
        if event.name is None and not event.text.strip():
            if self._pieces and not self._is_structured:
                self._pieces.append("\n")
            return
        self._last, data = event, event.data
        kind = str(first(data, "type", "event") or event.name or "")[:64].lower().replace("-", "_")
        self._is_structured |= isinstance(data, dict)
        if failure := _failure(kind, event.name):
            self._take_failure(failure, event)
        elif isinstance(data, dict):
            self._take_object(kind, data)
        elif not (kind in (*_ENDS, *_OTHERS, "metadata") or _ASIDES.fullmatch(kind)):
            self._take_text(event)
        self.has_ended = kind in ("end", "done")

    def finish(self) -> Answer:
        answer = self._answer
        if self.awaits_end:
            raise broken_stream("The agent's stream ended before its answer did.", self._last.text)
        if told := find_answer(self._graph.state, self._query, STATE_KEYS):
            told.tool_calls = told.tool_calls or answer.tool_calls
            told.calls, told.session = answer.calls or told.calls, told.session or answer.session
            told.first_token_s = answer.first_token_s
            return told
        if self._failed_step:
            raise crash(self._failed_step)
        if self._pieces is None:
            raise BadReply("The agent's stream ended with no answer in it.", self._last.text)
        answer.output = "".join(self._pieces)
        if not self._is_structured and self._last.name is None:
            answer.output = answer.output.rstrip("\n")
        return answer

    def _take_failure(self, kind: str, event: Event) -> None:
        if not _STEPS.search(kind):
            raise crash(event.text or kind)
        if "tool" in kind and isinstance(event.data, dict):
            inner = _inner(event.data)
            self._tool_result(inner | {"error": first(inner, "error", "message") or "The tool failed."})
        elif "tool" not in kind and not self._is_final:
            self._failed_step = event.text or kind

    def _take_text(self, event: Event) -> None:
        if (
            event.data is NOT_JSON
            and _NO_ANSWER.match(event.text)
            and (self._is_structured or not self._pieces)
        ):
            raise BadReply("The agent sent an error in place of an event.", event.text)
        if isinstance(event.data, list) and objects(event.data):
            raise BadReply("The agent's stream holds an event of an unknown shape.", event.text)
        if event.name is None and not self._is_structured and not isinstance(event.data, str):
            self._add(f"{event.text}\n")
        else:
            self._add(event.data if isinstance(event.data, str) else event.text)

    def _take_object(self, kind: str, data: Data) -> None:
        inner = _inner(data)
        self._answer.session = session_of(inner) or session_of(data) or self._answer.session
        handler, (role, message) = self._HANDLERS.get(kind), self._speaker(kind, data)
        if role in _OTHERS and not (handler and _STEPS.search(kind)):
            if role == "tool":
                self._tool_result(message)
            else:
                raise_if_error(data)
        elif handler:
            if inner is not data and not _STEPS.search(kind):
                raise_if_error(data)
            handler(self, inner)
        elif kind == "updates" or (kind in ("", "message", "data") and is_update(data)):
            self._graph.update(inner)
        elif kind == "values" or (kind in ("", "message", "data", *_ENDS) and "messages" in inner):
            self._graph.replace(inner)
        elif not _ASIDES.fullmatch(kind):
            self._other(kind, data)
        elif _STATUSES.search(kind):
            self._is_failed_step(kind, data)

    def _speaker(self, kind: str, data: Data) -> tuple[str, Data]:
        """Whose message an event is part of, and the part of the event that holds that message."""
        choices = objects(data.get("choices"))[:1]
        holder = choices[0] if choices else _inner(data)
        message_id = "chunk" if choices else first(holder, "messageId", "message_id")
        for part in objects([holder.get("delta"), holder.get("message"), holder, data]):
            if (role := role_of(part)) in _OTHERS or part.get("role"):
                if message_id:
                    self._roles[str(message_id)] = role
                return role, part
        return (kind if kind in _OTHERS else self._roles.get(str(message_id), "assistant")), {}

    def _is_failed_step(self, kind: str, data: Data) -> bool:
        """Raises if the failure is the agent's own."""
        inner = _inner(data)
        try:
            for part in objects([data, None if inner is data else inner, data.get("response")]):
                self._paths.check(part) if self._paths else raise_if_error(part)
        except Trouble:
            if _STEPS.search(kind) or first(inner, "tool", "tool_name", "toolName", "tool_call_id"):
                return True
            raise
        return False

    def _other(self, kind: str, data: Data) -> None:
        if self._is_failed_step(kind, data):
            self._failed_step = None if self._is_final else self._last.text
            return
        paths = self._paths
        if paths and paths.has_output:
            self._add(paths.find("output", data))
        elif choices := objects(data.get("choices")):
            self._chat_chunk(choices[0])
        elif (whole := first(data, *_WHOLES)) is not None:
            self._graph.replace(data) if isinstance(whole, dict | list) else self._replace(whole)
        elif kind not in _ENDS and kind != "metadata":
            self._add(_piece(data))
        with_details(self._answer, data)
        if paths:
            paths.with_parts(self._answer, data)

    def _chat_chunk(self, choice: Data) -> None:
        self._add(first(first(choice, "delta", "message"), "content") or choice.get("text"))
        self.awaits_end = "delta" in choice and not choice.get("finish_reason")
        self._answer.finish_reason = finish_reason_of(choice) or self._answer.finish_reason
        # Arguments come in fragments, and are whole only as text once all have been joined.
        calls = self._answer.tool_calls
        for fragment in objects(first(choice.get("delta"), "tool_calls")):
            more = as_text(first(fragment.get("function"), "arguments") or "")
            if call := tool_call_of(fragment):
                calls.append(ToolCall(call.name, more, id=call.id))
            elif calls:
                calls[-1] = ToolCall(calls[-1].name, as_text(calls[-1].arguments) + more, id=calls[-1].id)

    def _add(self, piece: Any) -> None:
        if piece is None or self._is_final:
            return
        if piece != "" and self._answer.first_token_s is None:
            self._answer.first_token_s = self._last.at_s
        if self._pieces is None:
            self._pieces = []
        self._pieces.append(as_text(piece))
        self._failed_step = None

    def _replace(self, whole: Any) -> None:
        if whole is not None:
            self._pieces, self._is_final = None, False
            self._add(whole)

    def _token(self, data: Data) -> None:
        raise_if_error(data)
        self._add(_piece(data))

    def _final(self, data: Data) -> None:
        raise_if_error(data)
        self._replace(first(data, *_WHOLES) or _piece(data) or None)
        self._is_final = self._pieces is not None
        with_details(self._answer, data)

    def _tool_call(self, data: Data) -> None:
        self._answer.tool_calls += read_steps([data])

    def _tool_result(self, data: Data) -> None:
        call_id, name = (
            first(data, "tool_call_id", "toolCallId", "call_id", "id"),
            first(data, "name", "tool"),
        )
        result = first(data, "result", "output", "content")
        fill_result(self._answer.tool_calls, call_id, name, "" if result is None else result, error_of(data))

    def _step(self, data: Data) -> None:
        if first(data, "tool", "action", "toolName"):
            self._tool_call({"output": data.get("content")} | data)

    def _usage(self, data: Data) -> None:
        self._answer.calls.append(_used(data))

    _HANDLERS: ClassVar[dict[str, Callable[["_Reader", Data], None]]] = {
        "token": _token,
        **dict.fromkeys(("final_message", "message_complete", "final", "final_answer"), _final),
        **dict.fromkeys(("tool_call", "tool_use", "tool_start"), _tool_call),
        **dict.fromkeys(("tool_result", "tool_end"), _tool_result),
        **dict.fromkeys(("step", "step_narration"), _step),
        "usage": _usage,
    }


def usage_in(told: list[Data]) -> list[Call]:
    """What a reply, or a stream's events, say was used on a turn that gave no answer."""
    answer, is_whole = Answer(), False
    for data in told:
        before = [*answer.calls]
        if first(data, "type", "event") == "usage":
            answer.calls.append(_used(_inner(data)))
            continue
        for part in objects([data.get("error"), data.get("output"), data.get("data"), data]):
            with_details(answer, part)
        is_whole = answer.calls != before
    return answer.calls if is_whole or not answer.calls else [*answer.calls, Call()]


def _used(data: Data) -> Call:
    tokens = data["usage"] if isinstance(data.get("usage"), dict) else data
    return reported(tokens, data.get("cost"), data.get("model"), cached_apart=True)


@lru_cache(256)
def _failure(kind: str, name: str | None) -> str | None:
    """Whichever of an event's two names tells of a failure."""
    return next((each.lower() for each in (name or "", kind) if is_error_kind(each)), None)


def _inner(data: Data) -> Data:
    return data["data"] if isinstance(data.get("data"), dict) else data


def _piece(data: Data) -> str | None:
    for key in _PIECES:
        value = data.get(key)
        value = first(value, "text", "content", "token") if isinstance(value, dict) else value
        if isinstance(value, str):
            return value
    return None
