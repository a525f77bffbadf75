"""Messages, in the forms of the providers' SDKs and of LangChain."""

from functools import lru_cache
from typing import Any

from evalmill.execute.replies.data import Data, as_text, first, objects
from evalmill.execute.replies.toolcalls import calls_written_in, fill_result, in_chat_form, read_steps
from evalmill.execute.replies.turn import TurnReply, finish_reason_of
from evalmill.execute.replies.usage import read_call
from evalmill.records import Message, ToolCall

_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "function": "tool"}
_ROLES |= dict.fromkeys(("observation", "ipython", "tool_result", "toolresult", "tool_response"), "tool")
_ROLES_READ = ("assistant", "tool", "user", "system")
_TEXT_PARTS = (None, "text", "output_text", "input_text")
_CALL_TYPES = ("tool_use", "_call", "tool-call", "toolCall", "dynamic-tool")
_CALL_KEYS = ("function_call", "functionCall", "toolUse", "toolInvocation")
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_RESULT_TYPES = ("tool_result", "_call_output", "tool-result")
_RESULT_KEYS = ("function_response", "functionResponse", "toolResult")


def messages_in(given: Any) -> list[Message]:
    """The messages of a list, with each tool's result as one of its own, as in OpenAI's chat form."""
    messages: list[Message] = []
    for message in map(_unwrapped, objects(given)):
        kind = "" if "role" in message else str(message.get("type"))
        if kind.endswith(_CALL_TYPES + _RESULT_TYPES):  # An item of OpenAI's Responses
            message = {"role": "assistant" if kind.endswith(_CALL_TYPES) else "user", "content": [message]}
        elif "parts" in message and not message.get("content"):
            message = message | {"content": message["parts"]}
        results = [_as_result(part) for part in _parts(message, _RESULT_TYPES, _RESULT_KEYS)]
        if role_of(message) == "assistant":
            messages += [message | {"results": results} if results else message]
        elif kind != "reasoning":
            messages += results or [message]
    return messages


def after_query(given: Any, query: str) -> list[Message]:
    """What was said after the query, as a thread holds earlier turns too. Empty if the agent said nothing."""
    messages = messages_in(given)
    asked = [place for place, message in enumerate(messages) if role_of(message) == "user"]
    start = max([place for place in asked if content_of(messages[place]) == query] or asked, default=-1)
    last = messages[-1] if start + 1 < len(messages) else {}
    has_answered = role_of(last) in ("assistant", "tool") and last.keys() & {"content", "tool_calls"}
    return messages[start + 1 :] if has_answered else []


def read_messages(messages: list[Message]) -> TurnReply:
    """Read messages from `messages_in`, of which the last is the answer."""
    last = messages[-1]
    answer = TurnReply(content_of(last), shows_tool_calls=True)
    for message in messages:
        _take_message(message, answer)
    results = [step["content"] for step in answer.steps if step["role"] == "tool"]
    # Each further result is of a call that could not be read. Having no name, it clears no tool.
    answer.tool_calls += [ToolCall("", None, result) for result in results[len(answer.tool_calls) :]]
    if role_of(last) == "assistant" and "tool_calls" not in answer.steps[-1]:
        answer.steps.pop()
    answer.finish_reason = finish_reason_of(last.get("response_metadata") or last)
    return answer


def is_message(value: Any) -> bool:
    message = _unwrapped(value) if isinstance(value, dict) else {}
    has_body = message.keys() & {"content", "tool_calls"}
    return bool(has_body and first(message, "role", "type")) and role_of(message) in _ROLES_READ


def is_content(items: list[Any]) -> bool:
    """Whether a list is the parts of one message: its text, its reasoning and its tool calls."""
    parts = objects(items)
    if len(parts) < len(items) or any("role" in part or is_message(part) for part in parts):
        return False
    if any(part.get("type") in _REASONING_PARTS or part.get("thought") is True for part in parts):
        return all(part.keys() & {"type", "text", *_CALL_KEYS} for part in parts)
    said = [*_parts({"content": parts}, _CALL_TYPES + _RESULT_TYPES, ()), *filter(_is_text_block, parts)]
    return 0 < len(parts) <= len(said) and any(first(part, "text", "name", "toolName") for part in parts)


def _is_text_block(part: Data) -> bool:
    return part.get("type") in ("text", "output_text") and isinstance(part.get("text"), str)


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
    texts = (part.get("text") if isinstance(part, dict) and _is_text(part) else part for part in content)
    return "".join(text for text in texts if isinstance(text, str))


def _is_text(part: Data) -> bool:
    return part.get("type") in _TEXT_PARTS and not part.get("thought")


def _parts(message: Message, types: tuple[str, ...], keys: tuple[str, ...]) -> list[Data]:
    """The parts of a message's content whose type has one of these endings, or that hold one of these keys."""
    parts = objects(message.get("content"))
    return [part for part in parts if str(part.get("type")).endswith(types) or first(part, *keys)]


def _as_result(part: Data) -> Message:
    result = objects([first(part, *_RESULT_KEYS), part])[0]
    said = first(result, "content", "output", "result", "response")
    return {
        "role": "tool",
        "tool_call_id": first(result, "tool_use_id", "call_id", "toolCallId"),
        "name": first(result, "name", "toolName"),
        "content": content_of({"content": said}) or as_text(said or ""),
        "status": "error" if result.get("is_error") else None,
    }


def _take_message(message: Message, answer: TurnReply) -> None:
    role, text = role_of(message), content_of(message)
    step: Message = {"role": role, "content": text}
    if role == "tool":
        step["tool_call_id"] = message.get("tool_call_id")
        _take_result(message, answer)
    elif role == "assistant":
        asked = _asked_for(message)
        calls = read_steps(asked) or calls_written_in(text)
        if calls := calls + [ToolCall("")] * (len(objects(asked)) - len(calls)):
            answer.tool_calls += calls
            step["tool_calls"] = [in_chat_form(call) for call in calls]
        for result in objects(message.get("results")):  # Of tools that the provider ran
            _take_result(result, answer)
        about = message.get("response_metadata")
        tokens = first(message, "usage_metadata", "usage") or first(about, "token_usage", "usage")
        answer.calls.append(
            read_call(tokens, None, first(about, "model_name", "model") or message.get("model"))
        )
    answer.steps.append(step)


def _take_result(message: Message, answer: TurnReply) -> None:
    text = content_of(message)
    error = (text or "The tool failed.") if message.get("status") == "error" else None
    fill_result(answer.tool_calls, message.get("tool_call_id"), message.get("name"), text, error)


def _asked_for(message: Message) -> Any:
    """The calls that a message asks for. LangChain states the same ones in up to three places."""
    keys = ("tool_calls", "toolCalls", "toolInvocations", "function_call", "invalid_tool_calls")
    stated = first(message, *keys) or first(message.get("additional_kwargs"), *keys)
    parts = objects(message.get("content")) or objects(message.get("parts"))
    return stated or [{"name": name} | part for part in parts if (name := _tool_of(part)) is not None]


def _tool_of(part: Data) -> str | None:
    """The tool that a part's type names, as a hosted tool's and Vercel's do. None if the part is no call."""
    kind = str(part.get("type"))
    if kind.endswith(_CALL_TYPES) or first(part, *_CALL_KEYS):
        return kind.removesuffix("_call")
    return (
        kind.removeprefix("tool-")
        if kind.startswith("tool-") and "toolCallId" in part and "state" in part
        else None
    )


def _unwrapped(message: Message) -> Message:
    """Return a message's fields, which LangChain's two serialised forms keep one level down."""
    kwargs, path = message.get("kwargs"), message.get("id")
    if isinstance(kwargs, dict) and isinstance(path, list) and path:
        return {"type": path[-1], **kwargs}
    if "content" not in message and isinstance(message.get("data"), dict):
        return {"type": message.get("type"), **message["data"]}
    return message
