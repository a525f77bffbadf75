"""Reconciling what an agent returns with what it did through its context."""

import inspect
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Any

from evalmill._util.hooks import is_in_project
from evalmill.events import EventLog
from evalmill.execute.replies.messages import content_of, messages_in, read_messages
from evalmill.execute.replies.toolcalls import fill_result
from evalmill.records import Call, Message, ToolCall, Trace, Usage, total_usage


def reconciled(answer: str | Trace, events: EventLog) -> str | Trace:
    """The answer with no model call that is traced already, and with each tool call that was only asked for."""
    if not events:
        return answer
    trace = Trace(answer) if isinstance(answer, str) else answer
    seen = [it.model_call for it in events if it.model_call and it.turn == events.turn]
    trace.events = [it for it in trace.events if not (it.model_call and _is_among(it.model_call, seen))]
    known = Counter(call.name for call in [*(it.tool_call for it in events), *trace.tool_calls] if call)
    for call in _asked_for(events):
        known[call.name] -= 1
        if known[call.name] < 0:
            trace.events.append(events.new(call))
    return trace


def _is_among(call: Call, seen: list[Call]) -> bool:
    usages = [each.usage for each in seen if each.role == "agent"]
    return bool(usages) and any(_is_same(call.usage, usage) for usage in [*usages, total_usage(usages)])


def _is_same(stated: Usage, traced: Usage) -> bool:
    if stated.input_tokens is None:
        return stated.cost_usd == traced.cost_usd
    return (stated.input_tokens, stated.output_tokens) == (traced.input_tokens, traced.output_tokens)


def _asked_for(events: EventLog) -> list[ToolCall]:
    """The tool calls in a model's replies and in recorded messages. Those in a prompt may be mere examples."""
    asking: list[Message] = []
    is_prompt = False
    for place in reversed(range(len(events))):
        event = events[place]
        is_prompt |= bool(event.model_call and not event.model_call.reported)
        is_reply = place > 0 and events[place - 1].model_call
        if event.message and (is_reply or not is_prompt) and _may_ask(event.message):
            asking.append(event.message)
    if not (said := messages_in(asking[::-1])):
        return []
    calls = read_messages(said).tool_calls
    for message in events.messages():
        if message.get("role") == "tool":
            fill_result(calls, message.get("tool_call_id"), None, content_of(message), None)
    return calls


def _may_ask(message: Message) -> bool:
    is_plain = len(message) == 2 and isinstance(message.get("content"), str)
    return not is_plain and message.get("role") == "assistant"


@lru_cache(64)
def records_tool_calls(definition: Any) -> bool:
    """Whether a function or a class, or the user's own code that it names, makes a `ToolCall` to record.

    An agent that does so only when it has called a tool would otherwise look like one that never tells.
    """
    waiting, seen = [definition], set()
    while waiting:
        if id(code := waiting.pop()) in seen:
            continue
        seen.add(id(code))
        if code is ToolCall:
            return True
        if inspect.isfunction(code) and is_in_project(code.__module__ or "", code.__code__.co_filename):
            if "ToolCall" in (names := _names_in(code.__code__)) and "record" in names:
                return True
            waiting += [code.__globals__[name] for name in names if name in code.__globals__]
            with suppress(ValueError):  # A variable that is not yet assigned
                waiting += [cell.cell_contents for cell in code.__closure__ or ()]
            modules = [it for name in names if inspect.ismodule(it := code.__globals__.get(name))]
            waiting += [vars(module)[name] for module in modules for name in names & vars(module).keys()]
        elif inspect.ismethod(code):
            waiting += [code.__func__, code.__self__]
        elif inspect.isclass(code):
            waiting += [value for base in code.__mro__ for value in vars(base).values()]
        else:
            waiting.append(type(code))
    return False


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(it) for it in code.co_consts if isinstance(it, CodeType)))
