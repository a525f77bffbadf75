"""Reads a list of messages, in LangChain's form or OpenAI's, into an answer."""

import json
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from evalmill.execute.remote.turn import Answer, as_text, crash, ended_in_error, first, objects
from evalmill.execute.remote.usage import reported
from evalmill.jsonio import plain
from evalmill.records import Call, Message, ToolCall

_ROLES = {"human": "user", "ai": "assistant", "function": "tool"}
_ROLES_READ = ("assistant", "tool", "user", "system")
_FINISH = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "safety"), "content_filter"),
}
_MOST_AT_ONCE = 256
"""How far back a result looks for its call."""
_TEXT_PARTS = (None, "text", "output_text", "input_text")


def read_messages(given: Any, query: str) -> Answer | None:
    """What was said after the query, since a thread holds earlier turns too. None if the agent said nothing."""
    messages = [_unwrapped(message) for message in objects(given)]
    asked = [place for place, message in enumerate(messages) if role_of(message) == "user"]
    start = max([place for place in asked if content_of(messages[place]) == query] or asked, default=-1)
    messages = messages[start + 1 :]
    if not messages or role_of(messages[-1]) not in ("assistant", "tool"):
        return None
    if not messages[-1].keys() & {"content", "tool_calls"}:
        return None
    answer, last = Answer(content_of(messages[-1])), messages[-1]
    if ended_in_error(last.get("response_metadata")):
        raise crash(last)
    for message in messages:
        _take(message, answer)
    if role_of(last) == "assistant" and not last.get("tool_calls"):
        answer.steps.pop()
    answer.finish_reason = finish_reason_of(last.get("response_metadata"))
    return answer


def awaits_tool(answer: Answer) -> bool:
    """Whether the last message that the agent wrote calls a tool that has not answered."""
    for results, step in enumerate(reversed(answer.steps)):
        if step["role"] != "tool":
            is_last = results > 0 or step["content"] == answer.output
            return is_last and len(step.get("tool_calls", ())) > results
    return False


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    message = _unwrapped(value)
    return "content" in message and bool(first(message, "role", "type")) and role_of(message) in _ROLES_READ


def role_of(message: Message) -> str:
    kind = (
        str(first(message, "role", "type") or "assistant")
        .lower()
        .removesuffix("chunk")
        .removesuffix("message")
    )
    return _ROLES.get(kind, kind)


def content_of(message: Message) -> str:
    """Its text, without reasoning or other parts."""
    content = message.get("content")
    if not isinstance(content, list):
        return "" if content is None else as_text(content)
    texts = (
        part.get("text") if isinstance(part, dict) and part.get("type") in _TEXT_PARTS else part
        for part in content
    )
    return "".join(text for text in texts if isinstance(text, str))


def finish_reason_of(ending: Any) -> str | None:
    """Only an ending that makes an answer unfit is told apart."""
    return _FINISH.get(str(first(ending, "finish_reason", "stop_reason", "reason")).lower())


def parsed(arguments: Any) -> Any:
    """Arguments often come as JSON text."""
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            return plain(json.loads(arguments))
    return arguments


def tool_call_of(step: dict[str, Any]) -> ToolCall | None:
    """None for a step that names no tool."""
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
        None if call_id is None else as_text(call_id),
    )


def error_of(step: dict[str, Any]) -> str | None:
    if error := step.get("error"):
        return as_text(error)
    return "The tool failed." if step.get("success") is False else None


def fill_result(calls: list[ToolCall], call_id: Any, name: Any, result: Any, error: str | None) -> None:
    """Give a result to its call: by id, or else to the oldest call, of that tool, that has none."""
    recent = range(max(0, len(calls) - _MOST_AT_ONCE), len(calls))
    places = [place for place in recent if calls[place].result is None and calls[place].error is None]
    if call_id is not None and any(calls[place].id for place in places):
        places = [place for place in places if calls[place].id == as_text(call_id)]
    elif name:
        places = [place for place in places if calls[place].name == name]
    if places:
        calls[places[0]] = replace(calls[places[0]], result=result, error=error)
    elif name and isinstance(name, str):
        calls.append(ToolCall(name, None, result, error, None if call_id is None else as_text(call_id)))


def usage_of(message: Message) -> Call:
    about = message.get("response_metadata")
    tokens = first(message, "usage_metadata", "usage") or first(about, "token_usage", "usage")
    return reported(tokens, None, first(about, "model_name", "model"))


def _take(message: Message, answer: Answer) -> None:
    role, text = role_of(message), content_of(message)
    step: Message = {"role": role, "content": text}
    if role == "tool":
        call_id = step["tool_call_id"] = message.get("tool_call_id")
        error = (text or "The tool failed.") if message.get("status") == "error" else None
        fill_result(answer.tool_calls, call_id, message.get("name"), text, error)
    elif role == "assistant":
        stated = first(message, "tool_calls") or first(message.get("additional_kwargs"), "tool_calls")
        if calls := list(filter(None, map(tool_call_of, objects(stated)))):
            answer.tool_calls += calls
            step["tool_calls"] = [in_chat_form(call) for call in calls]
        answer.calls.append(usage_of(message))
    answer.steps.append(step)


def in_chat_form(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": as_text(call.arguments or {})}
    return {"id": call.id, "type": "function", "function": function}


def _unwrapped(message: Message) -> Message:
    """LangChain's two serialised forms keep a message's fields one level down."""
    kwargs, path = message.get("kwargs"), message.get("id")
    if isinstance(kwargs, dict) and isinstance(path, list) and path:
        return {"type": path[-1], **kwargs}
    if "content" not in message and isinstance(message.get("data"), dict):
        return {"type": message.get("type"), **message["data"]}
    return message
