"""Tokens and cost, in the many spellings that agents report them in."""

from typing import Any

from msgspec.structs import replace

from evalmill.execute.replies.data import Data, first, objects
from evalmill.models.replies import read_usage
from evalmill.records import Call, Usage, total_usage

_ABOUT = ("metadata", "meta")
USD_KEYS = (
    "total_cost_usd",
    "totalCostUsd",
    "totalCostUSD",
    "costUsd",
    "costUSD",
    "cost_in_usd",
    "usd_cost",
    "estimated_cost_usd",
    "response_cost",
)
_COSTS = ("cost", "cost_usd", "total_cost", "totalCost", *USD_KEYS)
_COUNTS = ("usage", "usage_metrics", "token_usage", "usage_metadata")
_MODELS = ("model", "model_id", "model_name")
STEP_KEYS = ("intermediate_steps", "steps", "tool_calls")
USAGE_KEYS = (*STEP_KEYS, *_ABOUT, *_COSTS, *_COUNTS, *_MODELS, "tokens")

_OPENAI_NAMES = {
    **dict.fromkeys(("input_tokens", "input", "inputTokens"), "prompt_tokens"),
    **dict.fromkeys(("output_tokens", "output", "outputTokens"), "completion_tokens"),
    **dict.fromkeys(("input_tokens_details", "input_token_details"), "prompt_tokens_details"),
    **dict.fromkeys(("output_tokens_details", "output_token_details"), "completion_tokens_details"),
    **dict.fromkeys(("cache_read", "cached"), "cached_tokens"),
    "cache_creation": "cache_write_tokens",
    "reasoning": "reasoning_tokens",
}
_MAX_AMOUNT = 1e15  # So that no sum overflows.


def amount(value: Any) -> float | None:
    """Read a figure from 0 up, which may come as text."""
    if value is None or isinstance(value, bool):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < _MAX_AMOUNT else None


def read_call(tokens: Any, cost: Any = None, model: Any = None, *, cached_apart: bool = False) -> Call:
    """Read one call's usage. A bare total leaves the tokens unknown, as input and output differ in price.

    `cached_apart` is EvalView's way of counting, where cached tokens are not among the input tokens.
    """
    name = model if isinstance(model, str) and model else None
    cost = amount(first(tokens, "total_cost", *_COSTS) if cost is None else cost)
    counts = _in_openai_form(tokens)
    usage = read_usage({"usage": {"prompt_tokens": 0, "completion_tokens": 0} | counts})
    if usage.input_tokens is None:
        return Call(model=name, usage=Usage(cost_usd=cost))
    tokens_in, beside = counts.get("prompt_tokens"), counts.get("cached_tokens", 0)
    if tokens_in is not None and "prompt_tokens" not in tokens:  # Anthropic counts its cache apart.
        tokens_in += sum(counts.get(f"cache_{use}_input_tokens", 0) for use in ("read", "creation"))
        tokens_in += beside if cached_apart else 0
    tokens_out = usage.output_tokens if "completion_tokens" in counts else None
    cached = usage.cached_tokens or counts.get("cached_prompt_tokens") or beside
    parts = (cached, usage.reasoning_tokens, usage.cache_write_tokens)
    return Call(model=name, usage=Usage(tokens_in, tokens_out, *parts, cost))


def _in_openai_form(tokens: Any) -> Data:
    """Return the sound counts, under the names that `read_usage` knows."""
    counts: Data = {}
    for key, value in tokens.items() if isinstance(tokens, dict) else ():
        name = _OPENAI_NAMES.get(key) or str(key)
        if name.endswith("_details"):
            counts[name] = counts.get(name) or _in_openai_form(value)
        elif (number := amount(value)) is not None and number < 1 << 31 and not counts.get(name):
            counts[name] = int(number)
    return counts


def take_total(calls: list[Call], reply: Data) -> bool:
    """Replace the calls by the reply's total, and say whether it has one. A bare cost keeps their tokens."""
    total = _stated_total(reply)
    usage = total.usage
    if usage.input_tokens is not None or usage.output_tokens is not None:
        calls[:] = [total]
    elif usage.cost_usd is not None:
        counted = total_usage([call.usage for call in calls])
        calls[:] = [replace(total, usage=replace(counted, cost_usd=usage.cost_usd))]
    else:
        _name_model(calls, total.model)
        return False
    return True


def _name_model(calls: list[Call], model: str | None) -> None:
    """Give the model to the latest calls, back to one that has its own."""
    calls += [Call()] if model and not calls else []
    for place in reversed(range(len(calls))):
        if calls[place].model or not model:
            return
        calls[place] = replace(calls[place], model=model)


def _stated_total(reply: Data) -> Call:
    steps, about = objects(first(reply, *STEP_KEYS)), first(reply, *_ABOUT)
    if isinstance(about, dict):
        reply = about | reply
    cost, tokens, model = first(reply, *_COSTS), first(reply, *_COUNTS), first(reply, *_MODELS)
    total = read_call(tokens or reply.get("tokens"), cost, model, cached_apart=not tokens)
    costs = [amount(step.get("cost")) for step in steps]
    # Free steps say nothing of what the model cost, and some of the steps' costs are no total.
    if total.usage.cost_usd is None and any(costs) and None not in costs:
        return replace(total, usage=replace(total.usage, cost_usd=sum(filter(None, costs))))
    return total
