"""Reads a whole JSON reply: the generic REST form, a graph's state, or a chat completion."""

from typing import Any

from msgspec.structs import replace

from evalmill.execute.remote.messages import (
    awaits_tool,
    finish_reason_of,
    is_message,
    read_messages,
    tool_call_of,
)
from evalmill.execute.remote.turn import (
    Answer,
    BadReply,
    as_text,
    crash,
    first,
    is_failed,
    objects,
    raise_if_error,
    stated_error,
)
from evalmill.execute.remote.usage import amount, reported
from evalmill.records import Call, ToolCall, total_usage

OUTPUT_KEYS = ("response", "output", "result", "answer", "final_output")
STATE_KEYS = (*OUTPUT_KEYS, "running_summary", "text", "content")

_UNDER_WAY = ("pending", "queued", "running", "processing", "in_progress", "accepted", "started")
_ERROR_FIELDS = {"status", "type", "message", "detail", "details", "reason", "code", "traceback"}
_NO_USAGE = Call()


def read_reply(reply: Any, query: str, keys: tuple[str, ...] = OUTPUT_KEYS) -> Answer:
    answer = find_answer(reply, query, keys)
    if answer is None:
        raise BadReply(
            f"The agent's reply has no answer under {', '.join(keys[:4])} or messages. "
            "Say where it is with the adapter option `response`, or name another --adapter.",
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
    if value.get("__interrupt__") or is_message(next(iter(objects(value.get("messages"))), 0)):
        return True
    # A structured answer may well have a field called `answer`, beside others that checks want to see.
    return "output" in value or (len(value) == 1 and isinstance(first(value, *STATE_KEYS), str))


def _from_messages(reply: dict[str, Any], query: str) -> Answer | None:
    if "messages" in reply:
        return read_messages(reply["messages"], query)
    for choice in objects(reply.get("choices"))[:1]:
        if isinstance(choice.get("message"), dict):
            return read_messages([choice["message"] | {"response_metadata": choice}], query)
    return None


def with_details(answer: Answer, reply: dict[str, Any]) -> Answer:
    """Add the steps, the usage and the session that a reply states beside its answer."""
    stated = first(reply, "intermediate_steps", "steps", "tool_calls")
    answer.tool_calls = answer.tool_calls or read_steps(stated)
    if (total := _total_usage(reply, objects(stated))) != _NO_USAGE:
        answer.calls = _with_total(answer.calls, total)
    answer.session = answer.session or session_of(reply)
    answer.finish_reason = answer.finish_reason or finish_reason_of(
        {"finish_reason": reply.get("finish_reason")}
    )
    return answer


def session_of(reply: Any) -> dict[str, Any] | None:
    """The server's id for the conversation, under the name that it expects back."""
    for name in ("session_id", "thread_id", "conversation_id") if isinstance(reply, dict) else ():
        if reply.get(name) and isinstance(reply[name], str | int):
            return {name: reply[name]}
    return None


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


def _total_usage(reply: dict[str, Any], steps: list[dict[str, Any]]) -> Call:
    about = first(reply, "metadata", "meta")
    if isinstance(about, dict):
        reply = about | reply
    cost = first(reply, "cost", "cost_usd", "total_cost")
    tokens = first(reply, "usage", "usage_metrics", "token_usage", "usage_metadata")
    model = first(reply, "model", "model_id", "model_name")
    if cost is None and tokens is None and model is None and not steps and "tokens" not in reply:
        return _NO_USAGE
    total = reported(tokens or reply.get("tokens"), cost, model, cached_apart=not tokens)
    costs = [amount(step.get("cost")) for step in steps]
    # Free steps say nothing of what the model cost, and some of the steps' costs are no total.
    if total.usage.cost_usd is None and any(costs) and None not in costs:
        return replace(total, usage=replace(total.usage, cost_usd=sum(filter(None, costs))))
    return total


def _with_total(calls: list[Call], total: Call) -> list[Call]:
    """A stated total replaces the messages' own usage, whose tokens it keeps if it counts none."""
    if total.usage.input_tokens is None and total.usage.output_tokens is None and calls:
        if total.usage.cost_usd is None:
            return [replace(call, model=call.model or total.model) for call in calls]
        counted = total_usage([call.usage for call in calls])
        total = replace(total, usage=replace(counted, cost_usd=total.usage.cost_usd))
    return [total]
