"""What one model's calls cost, on the terms that the request asks for and the reply states."""

import math
import os
from functools import lru_cache
from time import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from evalmill.cost.budget import Budget
from evalmill.cost.catalog import Row
from evalmill.cost.prices import BATCH_SHARE, INPUT, READ, WRITE, Price, Rates, tiers_in
from evalmill.cost.schedule import period_at, periods
from evalmill.models.replies import read_usage
from evalmill.models.transport import Transport
from evalmill.records import Usage

_HOUR, _HALF_DAY = f"{WRITE}_above_1hr", f"{WRITE}_above_12hr"
_SPECIAL_COUNTS = {
    "cache_creation": {"ephemeral_1h_input_tokens": _HOUR},
    "prompt_tokens_details": {
        "cache_creation_token_details": {
            "ephemeral_1h_input_tokens": _HOUR,
            "ephemeral_12h_input_tokens": _HALF_DAY,
        },
        "cache_write_tokens_details": {"ttl_12h_tokens": _HALF_DAY},
        "cached_tokens_details": {"audio_tokens": "cache_read_input_audio_token_cost"},
        **{f"{kind}_tokens": f"input_cost_per_{kind}_token" for kind in ("audio", "image", "video")},
    },
    "completion_tokens_details": {
        f"{kind}_tokens": f"output_cost_per_{kind}_token" for kind in ("audio", "image", "video")
    },
}
"""Where a reply's usage counts special kinds of token, and the table's key for each."""
_WRITES_BY_LIFETIME = ("cache_creation", "cache_creation_token_details", "cache_write_tokens_details")
_LIFETIMES = {b'"ttl":"1h"': _HOUR, b'"ttl":"12h"': _HALF_DAY}
_MEDIA = tuple(
    f"{side}_cost_per_{kind}_token" for side in ("input", "output") for kind in ("audio", "image", "video")
)
_REGIONAL_HOSTS = {
    "eu.api.openai.com": "regional_processing_uplift_multiplier_eu",
    "us.api.openai.com": "regional_processing_uplift_multiplier_us",
    "gov.api.openai.com": "fedramp_uplift_multiplier",
}
_TOOLS_WITH_FEES = ("web_search", "file_search", "code_interpreter", "image_generation", "google")
_SEARCH_COUNTS = ("server_tool_use", "prompt_tokens_details")
_UNPRICED_USES = ("file_search_requests", "code_interpreter_requests", "image_generation_requests")
_MOST_SEARCHES = 10
_HIGH_GUESS = (30e-6, 150e-6)
_USD_PER_TICK = 1e-10


class Terms(NamedTuple):
    """What in a request bears on its price, besides its length."""

    tier: str | None = None
    speed: str | None = None
    geo: str | None = None
    location: str | None = None
    has_fees: bool = False
    """The provider may run tools of its own, such as a search, and charge for each use."""
    hides_searches: bool = False
    """The reply will not say how many searches were made."""
    special: tuple[str, ...] = ()
    """The table's keys for the special kinds of token that it may use."""


_PLAIN, IN_BATCH = Terms(), Terms("batch")


class Billing:
    """Prices one model's replies, and bounds the price of its requests."""

    def __init__(self, transport: Transport, price: Price | None, budget: Budget | None) -> None:
        self._name, self._price, self._budget = transport.name, price, budget
        self._row = row = (price and price.row) or {}
        self._batch_price = price and price.times(BATCH_SHARE)
        self._periods = periods(row)
        host = urlsplit(transport.url or "").hostname or ""
        self.states_cost = transport.prefix == "openrouter" or host == "openrouter.ai"
        self._host_uplift: float = row.get(_REGIONAL_HOSTS.get(host, ""), 1)
        self._at_vertex = transport.prefix.startswith("vertex_ai")
        self._model = transport.model
        self._always_searches = "search_context_cost_per_query" in row and (
            "search" in transport.bare_name or "sonar" in transport.bare_name
        )
        self._media = tuple(key for key in _MEDIA if key in row)
        self._tiers_seen: set[str | None] = set()
        self._listed = lru_cache(256)(self._find_listed)
        self.revision = 0
        """Goes up whenever a reply shows that `ceiling` should change."""

    def terms(self, request: dict[str, Any], body: bytes = b"") -> Terms:
        if not self._row:
            return _PLAIN
        special = [key for mark, key in _LIFETIMES.items() if mark in body] if b'"ttl"' in body else []
        if self._media:
            special += self._media if _may_use_media(request, self._row) else ()
        if "tiered_pricing" in self._row or f"explicit_{READ}" in self._row:
            special += [f"explicit_{READ}"] if b'"cache_control":' in body else ()
        if len(request) == 1 and not (special or self._always_searches):
            return _PLAIN
        names = ("service_tier", "speed", "inference_geo", "vertex_location")
        tier, speed, geo, location = (_name(request.get(name)) for name in names)
        searches = self._always_searches or "web_search_options" in request
        hides_searches = searches and not ("claude" in self._model or "gemini" in self._model)
        has_fees = searches or _offers_paid_tools(request)
        return Terms(tier, speed, geo, location, has_fees, hides_searches, tuple(special))

    def price(self, terms: Terms) -> Price | None:
        """The price on these terms, at this moment."""
        if self._row:
            return self._listed(terms, period_at(self._row, time()))
        return self._batch_price if terms is IN_BATCH else self._price

    def usage(self, data: Any, asked: Terms) -> Usage:
        """A completion's tokens and cost. The user's price comes first, then a stated cost, then the table."""
        usage = read_usage(data)
        if not self._row and (given := self.price(asked)):
            return given.applied(usage)
        counts = data.get("usage") if isinstance(data, dict) else None
        if not isinstance(counts, dict):
            return usage
        if self._row:
            usage = self._at_listed_price(usage, data, counts, asked)
        if (stated := _stated_cost(counts)) or (stated == 0 and self.states_cost):
            listed, usage = usage.cost_usd, replace(usage, cost_usd=stated)
            if self._budget and (listed is None or stated > 1.01 * listed):
                self._budget.learn_rates(self._name, usage)
                self.revision += 1
        return usage

    def is_guess(self, terms: Terms) -> bool:
        """Whether nothing is known yet of the price on these terms."""
        return not (self.price(terms) or (self._budget and self._name in self._budget.seen_rates))

    def ceiling(self, terms: Terms) -> Price | None:
        """The dearest price that could apply to a request. None if there is no bound."""
        if not (self.price(terms) or self.states_cost):
            return None
        prices = [self._price]
        if self._row:
            tiers = {None, terms.tier, *self._tiers_seen}
            if terms.tier in (
                None,
                "auto",
            ):  # An account's own setting then chooses the tier, and the region.
                tiers.update(["priority"] if self._tiers_seen else tiers_in(self._row))
            prices = [
                self._listed(terms._replace(tier=tier, geo=terms.geo or "us"), period)
                for tier in tiers
                for period in range(len(self._periods))
            ]
        seen = self._budget.seen_rates.get(self._name) if self._budget else None
        if rates := _HIGH_GUESS if self.is_guess(terms) else seen:
            prices.append(Price(Rates(rates[0], rates[1], 0, 0, 0)))
        fees = _MOST_SEARCHES * max(self._search_fees(), default=0) if terms.has_fees else 0
        return Price.ceiling(filter(None, prices), terms.special, fees)

    def _at_listed_price(self, usage: Usage, data: Row, counts: Row, asked: Terms) -> Usage:
        served = _name(data.get("service_tier") or counts.get("service_tier"))
        tier = served if served and asked is not IN_BATCH else asked.tier
        speed, geo = (
            _name(counts.get("speed")) or asked.speed,
            _name(counts.get("inference_geo")) or asked.geo,
        )
        price = self.price(Terms(tier, speed, geo, asked.location))
        if not price:
            return usage
        if tier not in self._tiers_seen:
            self._tiers_seen.add(tier)
            self.revision += 1
        special = _special_counts(counts, _SPECIAL_COUNTS)
        if asked.special:
            special |= _implied_counts(usage, counts, asked)
        priced = price.applied(usage, special)
        if not (asked.has_fees or counts.get("server_tool_use")) or priced.cost_usd is None:
            return priced
        fees = self._fees(counts, asked)
        return usage if fees is None else replace(priced, cost_usd=priced.cost_usd + fees)

    def _fees(self, counts: Row, asked: Terms) -> float | None:
        """What the provider's own tools cost. None unless each use is counted, and has one listed price."""
        if any(_count(counts, "server_tool_use", name) for name in _UNPRICED_USES):
            return None
        searches = max(_count(counts, place, "web_search_requests") for place in _SEARCH_COUNTS)
        if not searches:
            return None if asked.hides_searches else 0.0
        if "gemini" in self._model and self._row.get("web_search_billing_unit") != "per_query":
            searches = 1
        fees = self._search_fees()
        return searches * fees.pop() if len(fees) == 1 else None

    def _search_fees(self) -> set[float]:
        return {*self._row.get("search_context_cost_per_query", {}).values()}

    def _find_listed(self, terms: Terms, period: int) -> Price | None:
        row = self._periods[period]
        factors = row.get("provider_specific_entry", {})
        if terms.speed not in (None, "standard", *factors):
            return None
        uplift = self._host_uplift * factors.get(terms.speed, 1) * factors.get(terms.geo, 1)
        if self._at_vertex and _vertex_location(terms.location, row) != "global":
            uplift *= row.get("regional_endpoint_uplift_multiplier", 1)
        price = Price.listed(row, terms.tier)
        if terms.tier == IN_BATCH.tier and (not price or row.get(f"{INPUT}_batches") == row.get(INPUT)):
            price, uplift = Price.listed(row), uplift * BATCH_SHARE
        return price and price.times(uplift)


def _name(value: Any) -> str | None:
    """A tier, speed or region as a reply or a request names it. Bedrock wraps a tier in a mapping."""
    value = value.get("type") if isinstance(value, dict) else value
    return value.lower() if isinstance(value, str) and value else None


def _vertex_location(asked: str | None, row: Row) -> str:
    """The location that litellm calls."""
    location = asked or os.getenv("VERTEXAI_LOCATION") or os.getenv("VERTEX_LOCATION")
    regions: list[str] = row.get("supported_regions") or [location or "us-central1"]
    return location if location in regions else regions[0]


def _may_use_media(request: dict[str, Any], row: Row) -> bool:
    makes_media = "modalities" in request or row.get("supported_output_modalities", ["text"]) != ["text"]
    return makes_media or any(type(each.get("content")) is list for each in request.get("messages", ()))


def _offers_paid_tools(request: dict[str, Any]) -> bool:
    tools = (tool for tool in request.get("tools") or () if isinstance(tool, dict))
    return any(str(tool.get("type") or next(iter(tool), "")).startswith(_TOOLS_WITH_FEES) for tool in tools)


def _count(counts: Any, *path: str) -> int:
    for name in path:
        counts = counts.get(name) if isinstance(counts, dict) else None
    return counts if type(counts) is int and 0 < counts < 2**31 else 0


def _special_counts(counts: Row, places: Row) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, place in places.items():
        if not (value := counts.get(name)):
            continue
        if isinstance(place, dict):
            found |= _special_counts(value, place) if isinstance(value, dict) else {}
        elif count := _count(value):
            found[place] = count
    return found


def _implied_counts(usage: Usage, counts: Row, asked: Terms) -> dict[str, int]:
    """Special tokens that a reply does not count apart, and that the request's cache marks tell of."""
    found = {f"explicit_{READ}": usage.cached_tokens or 0}
    details = counts.get("prompt_tokens_details")
    parts = counts | details if isinstance(details, dict) else counts
    if not any(map(parts.get, _WRITES_BY_LIFETIME)):
        found |= dict.fromkeys(_LIFETIMES.values(), usage.cache_write_tokens or 0)
    return {key: count for key, count in found.items() if count and key in asked.special}


def _stated_cost(counts: Row) -> float | None:
    """The USD that the provider says it charged."""
    cost = counts.get("cost")
    if cost is None:
        return (
            _USD_PER_TICK * ticks
            if type(ticks := counts.get("cost_in_usd_ticks")) is int and ticks > 0
            else None
        )
    parts: list[Any] = [cost.get("total_cost") if isinstance(cost, dict) else cost]
    if counts.get("is_byok"):  # `cost` is then only the router's fee, and the user's own key pays the rest.
        details = counts.get("cost_details")
        parts.append(details.get("upstream_inference_cost") if isinstance(details, dict) else None)
    if all(type(part) in (int, float) and 0 <= part < 1e6 for part in parts):
        return math.fsum(parts)
    return None
