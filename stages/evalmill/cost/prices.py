"""What tokens cost, from litellm's table or the user's own figures."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from evalmill.cost.catalog import Row
from evalmill.errors import UsageError
from evalmill.records import Usage

BATCH_SHARE = 0.5
"""Of the ordinary price, at both providers that take batches."""
INPUT, OUTPUT = "input_cost_per_token", "output_cost_per_token"
READ, WRITE = "cache_read_input_token_cost", "cache_creation_input_token_cost"
_LONG_PROMPT = re.compile(r"input_cost_per_token_above_(\d+)k_tokens")
_TIER = re.compile(r"input_cost_per_token_((?!above_|cache_hit|batches|decisions)\w+)")
_TIER_SUFFIX = {"fast": "_priority", "batch": "_batches"} | dict.fromkeys(
    ("", "auto", "default", "standard", "standard_only", "on_demand"), ""
)
_SPECIAL = {
    f"{WRITE}_above_1hr": "cache_write",
    f"{WRITE}_above_12hr": "cache_write",
    f"explicit_{READ}": "cached",
    "cache_read_input_audio_token_cost": "cached",
    "input_cost_per_audio_token": "input",
    "input_cost_per_image_token": "input",
    "input_cost_per_video_token": "input",
    "output_cost_per_audio_token": "output",
    "output_cost_per_image_token": "output",
    "output_cost_per_video_token": "output",
}
"""The table's keys for special kinds of token, and the ordinary rate that each replaces."""


class Rates(NamedTuple):
    """USD per token, for prompts longer than `above` tokens."""

    input: float
    output: float
    cached: float
    cache_write: float
    reasoning: float
    above: float = -1
    special: Mapping[str, float] | None = None
    """By the table's key. None where the ordinary rates cover every kind of token."""


class Price:
    """A model's rates, which may rise with the length of the prompt."""

    def __init__(self, *steps: Rates, per_call: float = 0.0, row: Row | None = None) -> None:
        self._steps = sorted(steps, key=lambda rates: -rates.above)
        self.per_call = per_call
        self.row = row
        """Where it is listed. None for the user's own price, which holds on any terms."""
        self.is_free = not (per_call or any(any(step[:5]) for step in steps))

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
            + self.per_call
        )

    def applied(self, usage: Usage, special: Mapping[str, int] | None = None) -> Usage:
        """With its cost, if its tokens and their rates are known. `special` counts tokens by the table's key."""
        if usage.input_tokens is None or usage.output_tokens is None:
            return usage
        cached, written = usage.cached_tokens or 0, usage.cache_write_tokens or 0
        cost = self.cost(
            usage.input_tokens, usage.output_tokens, cached, written, usage.reasoning_tokens or 0
        )
        rates = self.rates(usage.input_tokens)
        saved = cached * (rates.input - rates.cached) - written * (rates.cache_write - rates.input)
        if special and rates.special is not None:
            for key, count in special.items():
                kind = _SPECIAL[key]
                if key in rates.special:
                    more = count * (rates.special[key] - getattr(rates, kind))
                    cost, saved = cost + more, saved - more * kind.startswith("cache")
                elif kind in ("cache_write", "output"):  # Other kinds with no rate are billed as text.
                    return usage
        # A cache's rate that nobody gave stands at the input's, and says nothing of a saving.
        lacks_rate = (cached and rates.cached == rates.input) or (
            written and rates.cache_write == rates.input
        )
        is_known = (cached or written) and (self.is_free or not lacks_rate)
        return replace(usage, cost_usd=cost, cache_saved_usd=saved if is_known else None)

    def dearest(self, input_tokens: int) -> tuple[float, float]:
        """The most that an input token and an output token can cost, in a prompt of up to this length."""
        steps = [rates for rates in self._steps if input_tokens > rates.above]
        return (
            max(max(rates.input, rates.cached, rates.cache_write) for rates in steps),
            max(max(rates.output, rates.reasoning) for rates in steps),
        )

    def times(self, share: float) -> "Price":
        def scaled(step: Rates) -> Rates:
            special = step.special and {key: share * rate for key, rate in step.special.items()}
            return Rates._make([*(share * rate for rate in step[:5]), step.above, special])

        return Price(*map(scaled, self._steps), per_call=self.per_call, row=self.row)

    @classmethod
    def ceiling(cls, prices: Iterable["Price"], special: Iterable[str] = (), fees: float = 0.0) -> Self:
        """A price whose `dearest` rates are the dearest of all these, with these special kinds of token."""
        prices, special, steps = [*prices], {*special}, []
        for step in (step for price in prices for step in price._steps):
            steps.append(step)
            for key, rate in (step.special or {}).items():
                if key in special:
                    changed: dict[str, Any] = {_SPECIAL[key]: rate}
                    steps.append(step._replace(**changed))
        return cls(*steps, per_call=fees + max(price.per_call for price in prices))

    @classmethod
    def listed(cls, row: Row, tier: str | None = None) -> Self | None:
        """The price in a row of litellm's table at a service tier. None if the row has none for that tier."""
        suffix = _TIER_SUFFIX.get(tier or "", f"_{tier}")
        if ranges := [step for step in row.get("tiered_pricing", ()) if "range" in step]:
            steps = [_rates(step, "", suffix, step["range"][0] or -1) for step in ranges]
        else:
            steps = [_rates(row, "", suffix, -1)]
            for found in filter(None, map(_LONG_PROMPT.fullmatch, row)):
                steps.append(_rates(row, f"_above_{found[1]}k_tokens", suffix, int(found[1]) * 1000))
        known = [rates for rates in steps if rates]
        per_call = row.get("input_cost_per_request") or 0.0
        return cls(*known, per_call=per_call, row=row) if len(known) == len(steps) else None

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


def tiers_in(row: Row) -> list[str]:
    """The service tiers that a row prices for live calls, besides the standard one."""
    return [found[1] for found in map(_TIER.fullmatch, row) if found]


def _rates(row: Row, length: str, tier: str, above: float) -> Rates | None:
    def rate(key: str) -> Any:
        # Where the table leaves out a tier's rate, the tier scales it as it does plain input or output.
        plain = OUTPUT if key.startswith("output") else INPUT
        scale = row.get(plain + tier, row[plain]) / row[plain] if row.get(plain) else 1
        for name in (key + length, key):
            if row.get(name + tier) is not None:
                return row[name + tier]
            if row.get(name) is not None:
                return row[name] * scale
        return None

    if row.get(INPUT + tier) is None:
        return None
    tokens_in, tokens_out, cached = rate(INPUT), rate(OUTPUT), rate(READ)
    if tokens_out is None and row.get("mode") != "embedding":
        return None
    return Rates(
        tokens_in,
        tokens_out or 0.0,
        tokens_in if cached is None else cached,
        rate(WRITE) or tokens_in,
        rate("output_cost_per_reasoning_token") or tokens_out or 0.0,
        above,
        {key: found for key in _SPECIAL if (found := rate(key)) is not None},
    )
