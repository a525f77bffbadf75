"""Tool calls and their results, in the many spellings that agents report them in."""

import ast
import re
import warnings
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from evalmill._util.jsonio import plain
from evalmill.execute.replies.data import as_text, first
from evalmill.execute.replies.usage import amount
from evalmill.models.decoding import NOT_JSON, decoded
from evalmill.records import ToolCall

_WRAPPERS = ("function", "custom", "function_call", "functionCall", "toolUse", "toolInvocation")
_ARGUMENTS = (
    "parameters",
    "params",
    "arguments",
    "args",
    "tool_input",
    "inputs",
    "input",
    "input_parameters",
)
_WRITTEN_CALL = r"<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<function_call>"
_WRITTEN_NAME = r"""<(?:function=|invoke name=")([\w.:/-]{1,200})"""
_MAX_AT_ONCE = 256
"""How far back a result looks for its call."""


def read_steps(steps: Any) -> list[ToolCall]:
    """Read the tool calls among some steps, or in one."""
    listed = steps if isinstance(steps, list) else [steps] if isinstance(steps, dict) else []
    return [call for step in listed if (call := _read_step(step))]


def _read_step(step: Any) -> ToolCall | None:
    if isinstance(step, list) and len(step) == 2:
        step = {"action": step[0], "observation": step[1]}
    if isinstance(step, str):
        step = _spelt_call(step)
    if not isinstance(step, dict):
        return None
    if isinstance(action := step.get("action"), dict):  # LangChain's AgentAction, plain or serialised
        step = step | (action["kwargs"] if isinstance(action.get("kwargs"), dict) else action)
    elif isinstance(action, str):
        step = {"tool": action} | step
    call = tool_call_of(step)
    milliseconds = amount(first(step, "latency") or first(step.get("metrics"), "latency"))
    return replace(call, latency_s=milliseconds / 1000) if call and milliseconds else call


def _spelt_call(text: str) -> Any:
    """A call that is written as a name, as JSON or as `name(key=value)`."""
    if isinstance(data := parsed(text), dict):
        return data
    if not (call := re.fullmatch(r"(?s)([\w.:/-]+)\((.*)\)", text.strip())):
        return {"tool": text}
    arguments = parsed(call[2]) or {}
    if isinstance(arguments, str) and len(arguments) < 10_000:
        unreadable = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
        with suppress(*unreadable), warnings.catch_warnings(action="ignore"):
            match ast.parse(f"f({arguments})", mode="eval").body:
                case ast.Call(func=ast.Name(), args=[], keywords=given):
                    arguments = {str(it.arg): _literal(it.value) for it in given}
                case ast.Call(func=ast.Name()):
                    pass
                case _:  # Several calls, or more than a call
                    return {"tool": text}
    return {"tool": call[1], "arguments": arguments}


def _literal(node: ast.expr) -> Any:
    return node.id if isinstance(node, ast.Name) else plain(ast.literal_eval(node))


def calls_written_in(text: str) -> list[ToolCall]:
    """The calls that an open model writes into its text. One that cannot be read has no name."""
    if "<" not in text and "[TOOL_CALLS]" not in text:
        return []
    calls = [ToolCall(name) for name in re.findall(_WRITTEN_NAME, text)]
    for written in () if calls else re.split(_WRITTEN_CALL, text)[1:]:
        data = decoded(written.partition("</tool_call>")[0].partition("</function_call>")[0])
        calls += read_steps(data) or [ToolCall("")]
    return calls


def parsed(arguments: Any) -> Any:
    """Parse arguments that came as JSON text."""
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        return arguments if (data := decoded(arguments)) is NOT_JSON else data
    return arguments


def tool_call_of(step: dict[str, Any]) -> ToolCall | None:
    """Read a step as a tool call, or return None if it names no tool."""
    call = inner if isinstance(inner := first(step, *_WRAPPERS), dict) else step
    name = first(call, "tool", "tool_name", "toolName", "name", "function", "function_name")
    if not name or not isinstance(name, str):
        return None
    call_id = first(step, "tool_call_id", "toolCallId", "call_id", "id", "step_id")
    return ToolCall(
        name,
        parsed(first(call, *_ARGUMENTS)),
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
