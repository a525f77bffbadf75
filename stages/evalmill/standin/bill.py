"""What the provider would charge for the replies that the stand-in has made."""

import re
import time
from collections import defaultdict
from operator import add
from typing import NamedTuple

from evalmill.standin.exchange import Json
from evalmill.standin.table import row_of

_RATES = {
    "input_tokens": "input_cost_per_token",
    "cache_read_tokens": "cache_read_input_token_cost",
    "cache_write_tokens": "cache_creation_input_token_cost",
    "cache_write_1h_tokens": "cache_creation_input_token_cost_above_1hr",
    "output_tokens": "output_cost_per_token",
}
_TIER_SUFFIXES = {"batch": "_batches", "fast": "_priority"}


class Terms(NamedTuple):
    """What sets a reply's rates."""

    provider: str
    model: str
    tier: str
    thousands: int
    """The prompt's tokens, in thousands and rounded up."""
    hour: int


class Bill:
    """Adds up tokens by their rates. Prices are looked up only when a total is asked for."""

    def __init__(self) -> None:
        self._tokens: dict[Terms, list[int]] = defaultdict(lambda: [0] * len(_RATES))

    def add(self, provider: str, model: str, tier: str, usage: Json) -> None:
        try:
            terms, tokens = _line(provider, model, tier, usage)
            self._tokens[terms] = [*map(add, self._tokens[terms], tokens)]
        except (TypeError, ValueError, AttributeError, OverflowError):
            return  # A script's usage may be anything.

    def totals(self) -> dict[str, float]:
        lines = list(self._tokens.items())
        tokens = {kind: sum(sums[place] for _, sums in lines) for place, kind in enumerate(_RATES)}
        return {**tokens, "usd": round(sum(_price(*line) for line in lines), 12)}


def cost(provider: str, model: str, tier: str, usage: Json) -> float:
    return _price(*_line(provider, model, tier, usage))


def _line(provider: str, model: str, tier: str, usage: Json) -> tuple[Terms, list[int]]:
    if "prompt_tokens" in usage:
        details = usage.get("prompt_tokens_details") or {}
        read, written = details.get("cached_tokens", 0), details.get("cache_write_tokens", 0)
        long, output = details.get("cache_write_1h_tokens", 0), usage.get("completion_tokens", 0)
        plain = usage["prompt_tokens"] - read - written
    else:
        plain, output = usage.get("input_tokens", 0), usage.get("output_tokens", 0)
        read, written = usage.get("cache_read_input_tokens", 0), usage.get("cache_creation_input_tokens", 0)
        long = (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens", 0)
    terms = Terms(provider, model, tier, -(-(plain + read + written) // 1000), int(time.time()) // 3600)
    return terms, [int(plain), int(read), int(written - long), int(long), int(output)]


def _price(terms: Terms, tokens: list[int]) -> float:
    row = row_of(terms.provider, terms.model)
    if _is_off_peak(row.get("off_peak_pricing", {}), terms.hour):
        row = row | row["off_peak_pricing"]
    steps = (re.fullmatch(r"input_cost_per_token_above_(\d+)k_tokens", key) for key in row)
    step = max((int(found[1]) for found in steps if found and int(found[1]) < terms.thousands), default=0)
    size = f"_above_{step}k_tokens" if step else ""
    tier = _TIER_SUFFIXES.get(terms.tier, f"_{terms.tier}")
    factor = row.get("provider_specific_entry", {}).get(terms.tier, 1)

    def rate(name: str) -> float:
        key = next((key for key in (name + size, name) if key in row), "input_cost_per_token")
        return float(row.get(key + tier, row.get(key, 0) * (0.5 if terms.tier == "batch" else factor)))

    return sum(count * rate(name) for count, name in zip(tokens, _RATES.values(), strict=True))


def _is_off_peak(pricing: Json, hour: int) -> bool:
    at = time.gmtime(hour * 3600)
    for window in pricing.get("windows", [pricing] if pricing else []):
        spans = window.get("hours_utc", [])
        for span in [spans] if isinstance(spans, str) else spans:
            start, end = int(span[:2]), int(span[6:8])
            is_the_day = at.tm_wday + 1 in window.get("weekdays", range(1, 8))
            if is_the_day and (at.tm_hour - start) % 24 < ((end - start) % 24 or 24):
                return True
    return False
