"""Reads a list of messages, in LangChain's form or OpenAI's, into an answer."""

from functools import lru_cache
from typing import Any

from evalmill.http_agents.data import as_text, first, objects
from evalmill.http_agents.failures import crash, ended_in_error
from evalmill.http_agents.toolcalls import fill_result, in_chat_form, tool_call_of
from evalmill.http_agents.turn import Answer
from evalmill.http_agents.usage import reported
from evalmill.models.replies import FINISH
from evalmill.records import Call, Message

_ROLES = {"human": "user", "ai": "assistant", "function": "tool"}
_ROLES_READ = ("assistant", "tool", "user", "system")
_UNFIT = {name: reason for name, reason in FINISH.items() if reason in ("length", "content_filter")}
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
    return (
        "content" in message
        and bool(message.get("role") or message.get("type"))
        and role_of(message) in _ROLES_READ
    )


def role_of(message: Message) -> str:
    return _role(str(message.get("role") or message.get("type") or "assistant")[:64])


@lru_cache(256)
def _role(stated: str) -> str:
    role = stated.lower().removesuffix("chunk").removesuffix("message")
    return _ROLES.get(role, role)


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
    return _UNFIT.get(str(first(ending, "finish_reason", "stop_reason", "reason")).lower())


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


def _unwrapped(message: Message) -> Message:
    """LangChain's two serialised forms keep a message's fields one level down."""
    kwargs, path = message.get("kwargs"), message.get("id")
    if isinstance(kwargs, dict) and isinstance(path, list) and path:
        return {"type": path[-1], **kwargs}
    if "content" not in message and isinstance(message.get("data"), dict):
        return {"type": message.get("type"), **message["data"]}
    return message
