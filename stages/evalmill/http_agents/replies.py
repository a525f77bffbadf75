"""Reads a whole JSON reply: the generic REST form, a graph's state, a list of messages or a chat completion."""

from functools import lru_cache
from typing import Any

from evalmill.http_agents.data import Data, as_text, first, first_object, objects
from evalmill.http_agents.failures import (
    BadReply,
    crash,
    ended_in_error,
    is_failed,
    raise_if_error,
    stated_error,
)
from evalmill.http_agents.toolcalls import fill_result, in_chat_form, read_steps, tool_call_of
from evalmill.http_agents.turn import TurnReply
from evalmill.http_agents.usage import STEP_KEYS, USAGE_KEYS, read_call, take_total
from evalmill.models.replies import FINISH
from evalmill.records import Message

OUTPUT_KEYS = ("response", "output", "result", "answer", "final_output", "reply")
STATE_KEYS = (*OUTPUT_KEYS, "running_summary", "text", "content")

DETAIL_KEYS = frozenset((*USAGE_KEYS, "finish_reason"))
"""All that `with_details` reads, but for the session."""

_UNDER_WAY = ("pending", "queued", "running", "processing", "in_progress", "accepted", "started")
_ERROR_FIELDS = {"status", "type", "message", "detail", "details", "reason", "code", "traceback"}

_ROLES = {"human": "user", "ai": "assistant", "function": "tool"}
_ROLES_READ = ("assistant", "tool", "user", "system")
_UNFIT = {name: reason for name, reason in FINISH.items() if reason in ("length", "content_filter")}
_TEXT_PARTS = (None, "text", "output_text", "input_text")


def read_reply(reply: Any, query: str, keys: tuple[str, ...] = OUTPUT_KEYS) -> TurnReply:
    answer = find_answer(reply, query, keys)
    if answer is None:
        raise BadReply(
            "Give --adapter-option response=PATH, or another --adapter: "
            f"the agent's reply has no answer under {', '.join(keys[:4])} or messages.",
            reply,
        )
    return answer


def find_answer(reply: Any, query: str, keys: tuple[str, ...] = OUTPUT_KEYS) -> TurnReply | None:
    if not isinstance(reply, dict):
        return None
    raise_if_error(reply)
    if str(reply.get("status")).lower() in _UNDER_WAY:
        raise BadReply("The agent replied before it had finished.", reply)
    is_state = keys is STATE_KEYS
    if is_state:  # A graph's state holds its input too.
        keys = tuple(key for key in keys if key in OUTPUT_KEYS or reply.get(key) != query)
    answer, output = _from_messages(reply, query), first(reply, *keys)
    if answer is None and output is not None:
        answer = read_value(output, query)
    elif answer is not None and output and isinstance(output, str) and not is_state:
        answer.output = output
    elif answer is not None and "messages" in reply and awaits_tool(answer):
        problem = "The agent stopped at a tool call that has no result, and so has not answered."
        raise BadReply(problem, answer.steps[-1], "unfinished")
    return answer and with_details(answer, reply)


def read_value(value: Any, query: str) -> TurnReply:
    """Read the value that stands where an answer belongs. Data that wraps none is the answer, as JSON."""
    if isinstance(value, str):
        return TurnReply(value)
    if isinstance(value, dict) and _is_error(value):
        raise crash(value)
    messages = [value] if isinstance(value, dict) else value
    if isinstance(messages, list) and messages and all(map(is_message, messages)):
        answer = read_messages(messages, query)
    elif isinstance(value, dict) and _is_wrapper(value):
        answer = find_answer(value, query, STATE_KEYS)
    else:
        answer = None if value is None else TurnReply(as_text(value))
    if answer is None:
        raise BadReply("The agent's reply holds no answer of its own.", value)
    return answer


def _is_error(value: dict[str, Any]) -> bool:
    """Whether a structured answer is itself an error, and does not just tell of a failed payment or the like."""
    said = [str(value.get(key)).lower() for key in ("status", "type")]
    if "error" in said or first(value, "is_error", "isError") is True:
        return True
    if value.get("error"):
        return bool(stated_error(value))
    is_bare = value.keys() <= _ERROR_FIELDS | {"error_message", "exception"}
    return is_bare and bool(stated_error(value) or is_failed(value.get("status")))


def _is_wrapper(value: dict[str, Any]) -> bool:
    if value.get("__interrupt__") or is_message(first_object(value.get("messages"))):
        return True
    # A structured answer may well have a field called `answer`, beside others that checks want to see.
    return "output" in value or (len(value) == 1 and isinstance(first(value, *STATE_KEYS), str))


def _from_messages(reply: dict[str, Any], query: str) -> TurnReply | None:
    if "messages" in reply:
        return read_messages(reply["messages"], query)
    choice = first_object(reply.get("choices"))
    if isinstance(choice.get("message"), dict):
        return read_messages([choice["message"] | {"response_metadata": choice}], query)
    return None


def with_details(answer: TurnReply, reply: dict[str, Any]) -> TurnReply:
    """Add the steps, the usage and the session that a reply states beside its answer."""
    answer.tool_calls = answer.tool_calls or read_steps(first(reply, *STEP_KEYS))
    take_total(answer.calls, reply)
    answer.session = answer.session or session_of(reply)
    answer.finish_reason = answer.finish_reason or _UNFIT.get(str(reply.get("finish_reason")).lower())
    return answer


def session_of(reply: Data) -> dict[str, Any] | None:
    """The server's id for the conversation, under the name that it expects back."""
    for name in ("session_id", "thread_id", "conversation_id"):
        if name in reply and reply[name] and isinstance(reply[name], str | int):
            return {name: reply[name]}
    return None


def read_messages(given: Any, query: str) -> TurnReply | None:
    """Read what was said after the query, as a thread holds earlier turns too. None if the agent said nothing."""
    messages = [_unwrapped(message) for message in objects(given)]
    asked = [place for place, message in enumerate(messages) if role_of(message) == "user"]
    start = max([place for place in asked if content_of(messages[place]) == query] or asked, default=-1)
    messages = messages[start + 1 :]
    if not messages or role_of(messages[-1]) not in ("assistant", "tool"):
        return None
    if not messages[-1].keys() & {"content", "tool_calls"}:
        return None
    answer, last = TurnReply(content_of(messages[-1])), messages[-1]
    if ended_in_error(last.get("response_metadata")):
        raise crash(last)
    for message in messages:
        _take_message(message, answer)
    if role_of(last) == "assistant" and not last.get("tool_calls"):
        answer.steps.pop()
    answer.finish_reason = finish_reason_of(last.get("response_metadata"))
    return answer


def awaits_tool(answer: TurnReply) -> bool:
    """Whether the last message that the agent wrote calls a tool that has not answered."""
    for results, step in enumerate(reversed(answer.steps)):
        if step["role"] != "tool":
            is_last = results > 0 or step["content"] == answer.output
            return is_last and len(step.get("tool_calls", ())) > results
    return False


def is_message(value: Any) -> bool:
    message = _unwrapped(value) if isinstance(value, dict) else {}
    return "content" in message and bool(first(message, "role", "type")) and role_of(message) in _ROLES_READ


def role_of(message: Message) -> str:
    return _role(str(message.get("role") or message.get("type") or "assistant")[:64])


@lru_cache(256)
def _role(stated: str) -> str:
    role = stated.lower().removesuffix("chunk").removesuffix("message")
    return _ROLES.get(role, role)


def content_of(message: Message) -> str:
    """Return a message's text, without reasoning or other parts."""
    content = message.get("content")
    if not isinstance(content, list):
        return "" if content is None else as_text(content)
    texts = (
        part.get("text") if isinstance(part, dict) and part.get("type") in _TEXT_PARTS else part
        for part in content
    )
    return "".join(text for text in texts if isinstance(text, str))


def finish_reason_of(ending: Any) -> str | None:
    """Return the finish reason, if it is one that makes an answer unfit."""
    return _UNFIT.get(str(first(ending, "finish_reason", "stop_reason", "reason")).lower())


def _take_message(message: Message, answer: TurnReply) -> None:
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
        about = message.get("response_metadata")
        tokens = first(message, "usage_metadata", "usage") or first(about, "token_usage", "usage")
        answer.calls.append(read_call(tokens, None, first(about, "model_name", "model")))
    answer.steps.append(step)


def _unwrapped(message: Message) -> Message:
    """Return a message's fields, which LangChain's two serialised forms keep one level down."""
    kwargs, path = message.get("kwargs"), message.get("id")
    if isinstance(kwargs, dict) and isinstance(path, list) and path:
        return {"type": path[-1], **kwargs}
    if "content" not in message and isinstance(message.get("data"), dict):
        return {"type": message.get("type"), **message["data"]}
    return message
