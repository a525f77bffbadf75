"""Reads a whole JSON reply: the generic REST form, a graph's state, a list of messages or a chat completion."""

from typing import Any

from evalmill.execute.replies.data import Data, first, first_object
from evalmill.execute.replies.failures import crash, ended_in_error, raise_if_error, raise_if_no_answer
from evalmill.execute.replies.messages import after_query, is_message, read_messages
from evalmill.execute.replies.shapes import read_said, read_whole
from evalmill.execute.replies.turn import TurnReply, add_details, has_details
from evalmill.http_agents.failures import BadReply
from evalmill.records import ANSWER_KEYS

OUTPUT_KEYS = ANSWER_KEYS
STATE_KEYS = (*OUTPUT_KEYS, "running_summary", "text", "content")

_UNDER_WAY = ("pending", "queued", "running", "processing", "in_progress", "accepted", "started")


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
        return read_whole(value)
    if isinstance(value, dict):
        raise_if_no_answer(value)
    messages = [value] if isinstance(value, dict) else value
    if isinstance(messages, list) and messages and all(map(is_message, messages)):
        answer = _read_turn(messages, query)
    elif isinstance(value, dict) and _is_wrapper(value):
        answer = find_answer(value, query, STATE_KEYS)
    else:
        answer = None if value is None else read_said(value, query) or read_whole(value)
    if answer is None:
        raise BadReply("The agent's reply holds no answer of its own.", value)
    return answer


def _is_wrapper(value: dict[str, Any]) -> bool:
    if value.get("__interrupt__") or is_message(first_object(value.get("messages"))):
        return True
    if has_details(value) and value.keys() & {*OUTPUT_KEYS}:
        return True
    # A structured answer may well have a field called `answer`, beside others that checks want to see.
    return "output" in value or (len(value) == 1 and isinstance(first(value, *STATE_KEYS), str))


def _from_messages(reply: dict[str, Any], query: str) -> TurnReply | None:
    if "messages" in reply:
        return _read_turn(reply["messages"], query)
    choice = first_object(reply.get("choices"))
    if not isinstance(message := choice.get("message"), dict):
        return None
    if answer := _read_turn([message | {"response_metadata": choice}], query):
        answer.shows_tool_calls = (
            "tool_calls" in message
        )  # An agent in this guise may keep its tools to itself.
    return answer


def with_details(answer: TurnReply, reply: dict[str, Any]) -> TurnReply:
    """Add all that a reply states beside its answer, its session too."""
    answer.session = answer.session or session_of(reply)
    return add_details(answer, reply)


def session_of(reply: Data) -> dict[str, Any] | None:
    """The server's id for the conversation, under the name that it expects back."""
    for name in ("session_id", "thread_id", "conversation_id"):
        if name in reply and reply[name] and isinstance(reply[name], str | int):
            return {name: reply[name]}
    return None


def _read_turn(given: Any, query: str) -> TurnReply | None:
    if not (messages := after_query(given, query)):
        return None
    if ended_in_error(messages[-1].get("response_metadata")):
        raise crash(messages[-1])
    return read_messages(messages)


def awaits_tool(answer: TurnReply) -> bool:
    """Whether the last message that the agent wrote calls a tool that has not answered."""
    for results, step in enumerate(reversed(answer.steps)):
        if step["role"] != "tool":
            is_last = results > 0 or step["content"] == answer.output
            return is_last and len(step.get("tool_calls", ())) > results
    return False
