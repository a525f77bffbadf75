"""Reads a stream of tokens and steps: TapeScope's events, and those that other servers commonly send."""

import re
from collections.abc import AsyncIterator, Callable

from evalmill.errors import TaskError
from evalmill.http_agents.data import Data, as_text, first, first_object, objects
from evalmill.http_agents.events import Event
from evalmill.http_agents.failures import BadReply, broken_stream, crash, raise_if_error
from evalmill.http_agents.graphs import GraphState, is_update
from evalmill.http_agents.kinds import FINALS, OTHERS, Kind, Speakers, inner_of, kind_of
from evalmill.http_agents.messages import finish_reason_of
from evalmill.http_agents.replies import DETAIL_KEYS, STATE_KEYS, find_answer, session_of, with_details
from evalmill.http_agents.templates import Paths
from evalmill.http_agents.toolcalls import Fragments, error_of, fill_result, read_steps
from evalmill.http_agents.turn import Answer
from evalmill.http_agents.usage import usage_event
from evalmill.models.decoding import NOT_JSON

_PIECES = ("token", "delta", "text", "content", "chunk", "answer", "response", "message", "data")
_WHOLES = ("output", "result", "final_output")
_NO_ANSWER = re.compile(
    r"\s*(<(!doctype|html|head|body)\b|traceback \(most|internal server error|\[error\]|error:)", re.I
)


async def read_stream(events: AsyncIterator[Event], query: str, paths: Paths | None) -> Answer:
    reader = _Reader(paths)
    async for event in events:
        if reader.take(event):
            break
    return reader.finish(query)


class _Reader:
    def __init__(self, paths: Paths | None) -> None:
        self._paths = paths
        self._answer = Answer()
        self._pieces: list[str] = []
        self._fragments = Fragments()
        self._graph = GraphState()
        self._speakers = Speakers()
        self._last = Event(None, "", NOT_JSON, 0.0)
        self._details: Data = {}
        self._is_final = self._is_structured = False
        self._awaits_end = False
        """The protocol marks the end of an answer, and has not done so yet."""
        self._failed_step: str | None = None
        """Until the agent says more."""

    def take(self, event: Event) -> bool:
        """Whether it is the last."""
        data = event.data
        if data is NOT_JSON and (text := event.text.strip()) == "[DONE]":
            self._awaits_end = False
            return True
        if data is NOT_JSON and not text and event.name is None:
            self._pieces += ["\n"] if self._pieces and not self._is_structured else []
            return False
        self._last, kind, is_object = event, kind_of(event), isinstance(data, dict)
        self._is_structured |= is_object
        if kind.failure:
            self._take_failure(kind, event)
        elif is_object:
            self._take_object(kind, data)
        elif kind.may_be_text:
            self._take_text(event)
        if kind.ends_answer or (kind.opens_answer and is_object and kind.opens_answer(data)):
            self._awaits_end = not kind.ends_answer
        return kind.ends_stream

    def finish(self, query: str) -> Answer:
        answer = self._answer
        if self._awaits_end:
            raise broken_stream("The agent's stream ended before its answer did.", self._last.text)
        self._close_calls()
        if told := find_answer(self._graph.state, query, STATE_KEYS):
            told.tool_calls = told.tool_calls or answer.tool_calls
            told.calls, told.session = answer.calls or told.calls, told.session or answer.session
            told.first_token_s = answer.first_token_s
            return told
        if self._failed_step:
            raise crash(self._failed_step)
        if not self._pieces:
            raise BadReply("The agent's stream ended with no answer in it.", self._last.text)
        answer.output = "".join(self._pieces)
        if not self._is_structured and self._last.name is None:
            answer.output = answer.output.rstrip("\n")
        return answer

    def _take_failure(self, kind: Kind, event: Event) -> None:
        if not kind.is_step:
            raise crash(event.text or kind.failure)
        if "tool" in kind.failure and isinstance(event.data, dict):
            inner = inner_of(event.data)
            self._tool_result(inner | {"error": first(inner, "error", "message") or "The tool failed."})
        elif "tool" not in kind.failure and not self._is_final:
            self._failed_step = event.text or kind.failure

    def _take_text(self, event: Event) -> None:
        data, text = event.data, event.text
        if data is NOT_JSON and (self._is_structured or not self._pieces) and _NO_ANSWER.match(text):
            raise BadReply("The agent sent an error in place of an event.", text)
        if isinstance(data, list) and objects(data):
            raise BadReply("The agent's stream holds an event of an unknown shape.", text)
        is_line = event.name is None and not self._is_structured
        self._add(data if isinstance(data, str) else f"{text}\n" if is_line else text)

    def _take_object(self, kind: Kind, data: Data) -> None:
        inner, choice = inner_of(data), first_object(data["choices"]) if "choices" in data else None
        if session := session_of(inner) or (inner is not data and session_of(data)):
            self._answer.session = session
        handler, (role, message) = _HANDLERS.get(kind.name), self._speakers.of(kind, data, inner, choice)
        if role in OTHERS and not (handler and kind.is_step):
            self._tool_result(message) if role == "tool" else raise_if_error(data)
        elif handler:
            if inner is not data and not kind.is_step:
                raise_if_error(data)
            handler(self, inner)
        elif kind.name == "updates" or (kind.is_unnamed and not choice and is_update(data)):
            self._graph.update(inner)
        elif kind.name == "values" or ((kind.is_unnamed or kind.is_end) and "messages" in inner):
            self._graph.replace(inner)
        elif kind.is_aside:
            if kind.is_status:
                self._is_failed_step(kind, data, inner)
        elif self._is_failed_step(kind, data, inner):
            self._failed_step = None if self._is_final else self._last.text
        else:
            self._take_content(kind, data, choice)

    def _is_failed_step(self, kind: Kind, data: Data, inner: Data) -> bool:
        """Raises if the failure is the agent's own."""
        check = self._paths.check if self._paths else raise_if_error
        try:
            check(data)
            if inner is not data:
                check(inner)
            if isinstance(data.get("response"), dict):
                check(data["response"])
        except TaskError:
            if kind.is_step or first(inner, "tool", "tool_name", "toolName", "tool_call_id"):
                return True
            raise
        return False

    def _take_content(self, kind: Kind, data: Data, choice: Data | None) -> None:
        answer, paths = self._answer, self._paths
        if paths and paths.has_output:
            self._add(paths.find("output", data))
        elif choice:
            self._chat_chunk(choice)
        elif (whole := first(data, *_WHOLES)) is not None:
            self._graph.replace(data) if isinstance(whole, dict | list) else self._replace(whole)
        elif kind.may_be_text:
            self._add(_piece(data))
        if kind.ending_at:
            answer.finish_reason = finish_reason_of(kind.ending_at(data)) or answer.finish_reason
        details = {key: data[key] for key in data if key in DETAIL_KEYS}
        if details != self._details:  # Most tokens only repeat them.
            self._details = details
            with_details(answer, data)
        if paths:
            paths.with_parts(answer, data)

    def _chat_chunk(self, choice: Data) -> None:
        said = choice.get("delta") or choice.get("message")
        said = said if isinstance(said, dict) else {}
        self._add(said.get("content") or choice.get("text"))
        for fragment in objects(said["tool_calls"]) if "tool_calls" in said else ():
            self._fragments.add(fragment)
        self._awaits_end = "delta" in choice and not choice.get("finish_reason")
        if not self._awaits_end:
            self._answer.finish_reason = finish_reason_of(choice) or self._answer.finish_reason
            self._close_calls()

    def _close_calls(self) -> None:
        self._answer.tool_calls += self._fragments.take()

    def _add(self, piece: object) -> None:
        if piece is None or self._is_final:
            return
        if self._answer.first_token_s is None and piece != "":
            self._answer.first_token_s = self._last.at_s
        self._pieces.append(as_text(piece))
        self._failed_step = None

    def _replace(self, whole: object) -> None:
        if whole is not None:
            self._pieces, self._is_final = [], False
            self._add(whole)

    def _token(self, data: Data) -> None:
        raise_if_error(data)
        self._add(_piece(data))

    def _final(self, data: Data) -> None:
        raise_if_error(data)
        self._replace(first(data, *_WHOLES) or _piece(data) or None)
        self._is_final, self._details = bool(self._pieces), {}
        with_details(self._answer, data)

    def _tool_call(self, data: Data) -> None:
        self._close_calls()
        self._answer.tool_calls += read_steps([data])

    def _tool_result(self, data: Data) -> None:
        self._close_calls()
        call_id = first(data, "tool_call_id", "toolCallId", "call_id", "id")
        name, result = first(data, "name", "tool"), first(data, "result", "output", "content")
        fill_result(self._answer.tool_calls, call_id, name, "" if result is None else result, error_of(data))

    def _step(self, data: Data) -> None:
        if first(data, "tool", "action", "toolName"):
            self._tool_call({"output": data.get("content")} | data)

    def _usage(self, data: Data) -> None:
        self._answer.calls.append(usage_event(data))
        self._details = {}


_HANDLERS: dict[str, Callable[[_Reader, Data], None]] = {
    "token": _Reader._token,
    **dict.fromkeys(FINALS, _Reader._final),
    **dict.fromkeys(("tool_call", "tool_use", "tool_start"), _Reader._tool_call),
    **dict.fromkeys(("tool_result", "tool_end"), _Reader._tool_result),
    **dict.fromkeys(("step", "step_narration"), _Reader._step),
    "usage": _Reader._usage,
}


def _piece(data: Data) -> str | None:
    for key in _PIECES:
        if key in data:
            value = data[key]
            value = first(value, "text", "content", "token") if isinstance(value, dict) else value
            if isinstance(value, str):
                return value
    return None
