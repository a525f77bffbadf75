"""Tokens and cost, in the many spellings that agents report them in."""

from typing import Any

from msgspec.structs import replace

from evalmill.http_agents.data import Data, first, first_object, objects
from evalmill.records import Call, Usage, total_usage

_ABOUT = ("metadata", "meta")
_COSTS = ("cost", "cost_usd", "total_cost")
_COUNTS = ("usage", "usage_metrics", "token_usage", "usage_metadata")
_MODELS = ("model", "model_id", "model_name")
STEP_KEYS = ("intermediate_steps", "steps", "tool_calls")
USAGE_KEYS = (*STEP_KEYS, *_ABOUT, *_COSTS, *_COUNTS, *_MODELS, "tokens")

_MAX_TOKENS = 1 << 31
_MOST = 1e15
"""So that no sum overflows."""


def amount(value: Any) -> float | None:
    """A figure from 0 up, which may come as text."""
    if value is None or isinstance(value, bool):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < _MOST else None


def reported(tokens: Any, cost: Any = None, model: Any = None, *, cached_apart: bool = False) -> Call:
    """A bare total leaves the tokens unknown, since input and output have different prices.

    `cached_apart` is EvalView's way of counting, where cached tokens are not among the input tokens.
    """
    name = model if isinstance(model, str) and model else None
    if cost is None:
        cost = first(tokens, "total_cost", "cost", "cost_usd")
    tokens_in = _count(tokens, "input_tokens", "prompt_tokens", "input")
    tokens_out = _count(tokens, "output_tokens", "completion_tokens", "output")
    if not (tokens_in or tokens_out):  # Zeros stand for an agent that did not count.
        return Call(model=name, usage=Usage(cost_usd=amount(cost)))
    of_input = first(tokens, "input_tokens_details", "input_token_details", "prompt_tokens_details")
    of_output = first(tokens, "output_tokens_details", "output_token_details", "completion_tokens_details")
    cached = _count(of_input, "cached_tokens", "cache_read") or _count(tokens, "cached_prompt_tokens") or 0
    written = _count(of_input, "cache_write_tokens", "cache_creation") or 0
    beside = _count(tokens, "cached_tokens", "cached") or 0
    anthropic_read = _count(tokens, "cache_read_input_tokens") or 0
    anthropic_written = _count(tokens, "cache_creation_input_tokens") or 0
    if tokens_in is not None and "prompt_tokens" not in tokens:
        tokens_in += anthropic_read + anthropic_written + (beside if cached_apart else 0)
    usage = Usage(
        tokens_in,
        tokens_out,
        cached or beside or anthropic_read,
        _count(of_output, "reasoning_tokens", "reasoning") or 0,
        written or anthropic_written,
        amount(cost),
    )
    return Call(model=name, usage=usage)


def _count(tokens: Any, *names: str) -> int | None:
    number = amount(first(tokens, *names))
    return int(number) if number is not None and number < _MAX_TOKENS else None


def take_total(calls: list[Call], reply: Data) -> bool:
    """Whether the reply states a total. That replaces the calls, whose tokens it keeps if it counts none."""
    total = _stated_total(reply)
    usage = total.usage
    if usage.input_tokens is not None or usage.output_tokens is not None:
        calls[:] = [total]
    elif usage.cost_usd is not None:
        counted = total_usage([call.usage for call in calls])
        calls[:] = [replace(total, usage=replace(counted, cost_usd=usage.cost_usd))]
    else:
        if total.model:
            _name_model(calls, total.model)
        return False
    return True


def _name_model(calls: list[Call], model: str) -> None:
    """Of the latest calls, back to one that has a model."""
    calls += [] if calls else [Call()]
    for place in reversed(range(len(calls))):
        if calls[place].model:
            return
        calls[place] = replace(calls[place], model=model)


def _stated_total(reply: Data) -> Call:
    steps, about = objects(first(reply, *STEP_KEYS)), first(reply, *_ABOUT)
    if isinstance(about, dict):
        reply = about | reply
    cost = first(reply, *_COSTS)
    tokens = first(reply, *_COUNTS)
    model = first(reply, *_MODELS)
    if cost is None and tokens is None and model is None and not steps and "tokens" not in reply:
        return Call()
    total = reported(tokens or reply.get("tokens"), cost, model, cached_apart=not tokens)
    costs = [amount(step.get("cost")) for step in steps]
    # Free steps say nothing of what the model cost, and some of the steps' costs are no total.
    if total.usage.cost_usd is None and any(costs) and None not in costs:
        return replace(total, usage=replace(total.usage, cost_usd=sum(filter(None, costs))))
    return total


def usage_event(data: Data) -> Call:
    tokens = data["usage"] if isinstance(data.get("usage"), dict) else data
    return reported(tokens, data.get("cost"), data.get("model"), cached_apart=True)


def usage_in(told: list[Data]) -> list[Call]:
    """What a reply, or a stream's events, say was used on a turn that gave no answer."""
    calls: list[Call] = []
    is_whole = False
    for data in told:
        if first(data, "type", "event") == "usage":
            calls.append(usage_event(first_object([data.get("data"), data])))
            continue
        parts = objects([data.get("error"), data.get("output"), data.get("data"), data])
        is_whole = True in [take_total(calls, part) for part in parts]
    return calls if is_whole or not calls else [*calls, Call()]
