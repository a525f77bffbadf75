"""What tokens cost, from litellm's table or the user's own figures."""

import math
import re
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from evalmill.cost.catalog import Row
from evalmill.errors import UsageError
from evalmill.records import Usage

BATCH_SHARE = 0.5
"""Of the ordinary price, at both providers that take batches."""
_LONG_PROMPT = re.compile(r"input_cost_per_token_above_(\d+)k_tokens")
_TIER_SUFFIX = {"flex": "_flex", "priority": "_priority", "batch": "_batches"}


class Rates(NamedTuple):
    """USD per token, for prompts longer than `above` tokens."""

    input: float
    output: float
    cached: float
    cache_write: float
    reasoning: float
    above: float = -1


class Price:
    """A model's rates, which may rise with the length of the prompt."""

    def __init__(self, *steps: Rates) -> None:
        self._steps = sorted(steps, key=lambda rates: -rates.above)
        self.is_free = not any(any(step[:-1]) for step in steps)

    def rates(self, input_tokens: int) -> Rates:
        for rates in self._steps:
            if input_tokens > rates.above:
                return rates
        return self._steps[-1]

    def cost(
        self, tokens_in: int, tokens_out: int, cached: int = 0, written: int = 0, reasoning: int = 0
    ) -> float:
        """Cached and cache-write tokens are part of the input, reasoning tokens of the output."""
        rates = self.rates(tokens_in)
        return (
            max(0, tokens_in - cached - written) * rates.input
            + cached * rates.cached
            + written * rates.cache_write
            + max(0, tokens_out - reasoning) * rates.output
            + reasoning * rates.reasoning
        )

    def applied(self, usage: Usage) -> Usage:
        """With its cost, if its tokens are known."""
        if usage.input_tokens is None or usage.output_tokens is None:
            return usage
        parts = (usage.cached_tokens or 0, usage.cache_write_tokens or 0, usage.reasoning_tokens or 0)
        return replace(usage, cost_usd=self.cost(usage.input_tokens, usage.output_tokens, *parts))

    def dearest(self, input_tokens: int) -> tuple[float, float]:
        """The most that an input token and an output token can cost, in a prompt of up to this length."""
        steps = [rates for rates in self._steps if input_tokens > rates.above]
        return (
            max(max(rates.input, rates.cached, rates.cache_write) for rates in steps),
            max(max(rates.output, rates.reasoning) for rates in steps),
        )

    def times(self, share: float) -> "Price":
        return Price(
            *(Rates._make([*(share * rate for rate in step[:-1]), step.above]) for step in self._steps)
        )

    @classmethod
    def listed(cls, row: Row, tier: str | None = None) -> Self | None:
        """The price in a row of litellm's table, at a service tier: flex, priority or batch."""
        suffix = _TIER_SUFFIX.get(tier or "", "")
        if tiers := [step for step in row.get("tiered_pricing", ()) if "range" in step]:
            steps = [_rates(step, [suffix, ""], step["range"][0] or -1) for step in tiers]
        else:
            steps = [_rates(row, [suffix, ""], -1)]
            for found in filter(None, map(_LONG_PROMPT.fullmatch, row)):
                long = f"_above_{found[1]}k_tokens"
                steps.append(_rates(row, [long + suffix, long, suffix, ""], int(found[1]) * 1000))
        known = [rates for rates in steps if rates]
        return cls(*known) if len(known) == len(steps) else None

    @classmethod
    def parse(cls, model: str, given: Any) -> Self:
        """A user's price in USD per million tokens: input, output, then cached and cache-write if they differ."""
        parts = given if isinstance(given, list | tuple) else str(given).split(",")
        try:
            figures = [float(str(part).strip().lstrip("$")) / 1e6 for part in parts]
        except ValueError:
            figures = []
        if not 2 <= len(figures) <= 4 or not all(0 <= figure < math.inf for figure in figures):
            raise UsageError(
                f"--price {model}={given}: give USD per million tokens as INPUT,OUTPUT[,CACHED[,CACHE_WRITE]], "
                f"such as --price {model}=2,8."
            )
        tokens_in, tokens_out, cached, written = [*figures, figures[0], figures[0]][:4]
        return cls(Rates(tokens_in, tokens_out, cached, written, tokens_out))


FREE = Price(Rates(0, 0, 0, 0, 0))


def _rates(row: Row, suffixes: list[str], above: float) -> Rates | None:
    def first(name: str, default: Any = None) -> Any:
        return next(
            (row[name + suffix] for suffix in suffixes if row.get(name + suffix) is not None), default
        )

    tokens_in, tokens_out = first("input_cost_per_token"), first("output_cost_per_token")
    if tokens_in is None or tokens_out is None:
        return None
    return Rates(
        tokens_in,
        tokens_out,
        first("cache_read_input_token_cost", tokens_in),
        first("cache_creation_input_token_cost") or tokens_in,
        first("output_cost_per_reasoning_token") or tokens_out,
        above,
    )
