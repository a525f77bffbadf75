"""Reads a whole JSON reply: the generic REST form, a graph's state, or a chat completion."""

from typing import Any

from evalmill.http_agents.data import Data, as_text, first, first_object
from evalmill.http_agents.failures import BadReply, crash, is_failed, raise_if_error, stated_error
from evalmill.http_agents.messages import awaits_tool, finish_reason_of, is_message, read_messages
from evalmill.http_agents.toolcalls import read_steps
from evalmill.http_agents.turn import Answer
from evalmill.http_agents.usage import STEP_KEYS, USAGE_KEYS, take_total

OUTPUT_KEYS = ("response", "output", "result", "answer", "final_output", "reply")
STATE_KEYS = (*OUTPUT_KEYS, "running_summary", "text", "content")

DETAIL_KEYS = frozenset((*USAGE_KEYS, "finish_reason"))
"""All that `with_details` reads, but for the session."""

_UNDER_WAY = ("pending", "queued", "running", "processing", "in_progress", "accepted", "started")
_ERROR_FIELDS = {"status", "type", "message", "detail", "details", "reason", "code", "traceback"}


def read_reply(reply: Any, query: str, keys: tuple[str, ...] = OUTPUT_KEYS) -> Answer:
    answer = find_answer(reply, query, keys)
    if answer is None:
        raise BadReply(
            "Give --adapter-option response=PATH, or another --adapter: "
            f"the agent's reply has no answer under {', '.join(keys[:4])} or messages.",
            reply,
        )
    return answer


def find_answer(reply: Any, query: str, keys: tuple[str, ...] = OUTPUT_KEYS) -> Answer | None:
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
        raise BadReply(
            "The agent stopped at a tool call that has no result, and so has not answered.",
            answer.steps[-1],
            "unfinished",
        )
    return answer and with_details(answer, reply)


def read_value(value: Any, query: str) -> Answer:
    """The value that stands where an answer belongs. Data that is no wrapper is itself the answer, as JSON."""
    if isinstance(value, str):
        return Answer(value)
    if isinstance(value, dict) and _is_error(value):
        raise crash(value)
    messages = [value] if isinstance(value, dict) else value
    if isinstance(messages, list) and messages and all(map(is_message, messages)):
        answer = read_messages(messages, query)
    elif isinstance(value, dict) and _is_wrapper(value):
        answer = find_answer(value, query, STATE_KEYS)
    else:
        answer = None if value is None else Answer(as_text(value))
    if answer is None:
        raise BadReply("The agent's reply holds no answer of its own.", value)
    return answer


def _is_error(value: dict[str, Any]) -> bool:
    """A structured answer may tell of a failed payment or a cancelled order, so it takes more than in a reply."""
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


def _from_messages(reply: dict[str, Any], query: str) -> Answer | None:
    if "messages" in reply:
        return read_messages(reply["messages"], query)
    choice = first_object(reply.get("choices"))
    if isinstance(choice.get("message"), dict):
        return read_messages([choice["message"] | {"response_metadata": choice}], query)
    return None


def with_details(answer: Answer, reply: dict[str, Any]) -> Answer:
    """Add the steps, the usage and the session that a reply states beside its answer."""
    answer.tool_calls = answer.tool_calls or read_steps(first(reply, *STEP_KEYS))
    take_total(answer.calls, reply)
    answer.session = answer.session or session_of(reply)
    answer.finish_reason = answer.finish_reason or finish_reason_of(
        {"finish_reason": reply.get("finish_reason")}
    )
    return answer


def session_of(reply: Data) -> dict[str, Any] | None:
    """The server's id for the conversation, under the name that it expects back."""
    for name in ("session_id", "thread_id", "conversation_id"):
        if name in reply and reply[name] and isinstance(reply[name], str | int):
            return {name: reply[name]}
    return None
