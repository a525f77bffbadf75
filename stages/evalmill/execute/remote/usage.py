"""Tokens and cost, in the many spellings that agents report them in."""

import math
from typing import Any

from evalmill.execute.remote.turn import first
from evalmill.records import Call, Usage

_MOST_TOKENS = 1 << 31


def amount(value: Any) -> float | None:
    """A figure from 0 up, which may come as text."""
    if value is None or isinstance(value, bool):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < math.inf else None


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
    return int(number) if number is not None and number < _MOST_TOKENS else None
