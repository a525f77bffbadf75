"""Tool calls and their results, in the many spellings that agents report them in."""

from typing import Any

from msgspec.structs import replace

from evalmill.http_agents.data import Data, as_text, first, objects
from evalmill.http_agents.usage import amount
from evalmill.models.decoding import NOT_JSON, decoded
from evalmill.records import ToolCall

_MAX_AT_ONCE = 256
"""How far back a result looks for its call."""


def read_steps(steps: Any) -> list[ToolCall]:
    return [call for step in (steps if isinstance(steps, list) else ()) if (call := _read_step(step))]


def _read_step(step: Any) -> ToolCall | None:
    if isinstance(step, list) and len(step) == 2:
        step = {"action": step[0], "observation": step[1]}
    if isinstance(step, str):
        step = {"tool": step}
    if not isinstance(step, dict):
        return None
    if isinstance(action := step.get("action"), dict):  # LangChain's AgentAction, plain or serialised
        step = step | (action["kwargs"] if isinstance(action.get("kwargs"), dict) else action)
    elif isinstance(action, str):
        step = {"tool": action} | step
    call = tool_call_of(step)
    milliseconds = amount(first(step, "latency") or first(step.get("metrics"), "latency"))
    return replace(call, latency_s=milliseconds / 1000) if call and milliseconds else call


def parsed(arguments: Any) -> Any:
    """Parse arguments that came as JSON text."""
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        return arguments if (data := decoded(arguments)) is NOT_JSON else data
    return arguments


def tool_call_of(step: dict[str, Any]) -> ToolCall | None:
    """Read a step as a tool call, or return None if it names no tool."""
    call = step["function"] if isinstance(step.get("function"), dict) else step
    name = first(call, "tool", "tool_name", "toolName", "name")
    if not name or not isinstance(name, str):
        return None
    call_id = first(step, "tool_call_id", "toolCallId", "call_id", "id", "step_id")
    return ToolCall(
        name,
        parsed(first(call, "parameters", "params", "arguments", "args", "tool_input", "inputs", "input")),
        first(step, "output", "result", "observation"),
        error_of(step),
        as_id(call_id),
    )


def as_id(given: Any) -> str | None:
    return None if given is None else as_text(given)


def error_of(step: dict[str, Any]) -> str | None:
    if error := step.get("error"):
        return as_text(error)
    return "The tool failed." if step.get("success") is False else None


def fill_result(calls: list[ToolCall], call_id: Any, name: Any, result: Any, error: str | None) -> None:
    """Give a result to its call: by id, or else to the oldest call, of that tool, that has none."""
    recent = range(max(0, len(calls) - _MAX_AT_ONCE), len(calls))
    places = [place for place in recent if calls[place].result is None and calls[place].error is None]
    if call_id is not None and any(calls[place].id for place in places):
        places = [place for place in places if calls[place].id == as_text(call_id)]
    elif name:
        places = [place for place in places if calls[place].name == name]
    if places:
        calls[places[0]] = replace(calls[places[0]], result=result, error=error)
    elif name and isinstance(name, str):
        calls.append(ToolCall(name, None, result, error, as_id(call_id)))


def in_chat_form(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": as_text(call.arguments or {})}
    return {"id": call.id, "type": "function", "function": function}


class ToolCallJoiner:
    """Joins tool calls that are streamed in pieces, in OpenAI's form or LangChain's, perhaps several at once."""

    def __init__(self) -> None:
        self._calls: list[tuple[ToolCall, list[str]]] = []
        self._open: dict[str, tuple[ToolCall, list[str]]] = {}

    def add(self, fragments: Any) -> None:
        for fragment in objects(fragments):
            self._add(fragment)

    def _add(self, fragment: Data) -> None:
        function = fragment["function"] if isinstance(fragment.get("function"), dict) else fragment
        index, name = str(fragment.get("index")), function.get("name")
        call_id, begun = as_id(fragment.get("id") or None), self._open.get(index)
        # Some servers repeat the name with each piece, and others give every call the same index.
        goes_on = begun and (call_id or begun[0].id) == begun[0].id and begun[0].name == name
        if name and isinstance(name, str) and not (goes_on and (call_id or "index" in fragment)):
            begun = self._open[index] = ToolCall(name, id=call_id), []
            self._calls.append(begun)
        if begun:
            begun[1].append(as_text(first(function, "arguments", "args") or ""))

    def take(self) -> list[ToolCall]:
        """Remove and return the calls so far, which are taken to be whole."""
        calls, self._calls, self._open = self._calls, [], {}
        return [replace(call, arguments=parsed("".join(pieces) or "{}")) for call, pieces in calls]
