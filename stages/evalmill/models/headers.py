"""What OpenAI's and Anthropic's response headers say about quotas."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from types import MappingProxyType

from evalmill_pipeline.ratelimit.calls import QuotaReading

NO_HEADERS: Mapping[str, str] = MappingProxyType({})

_SPAN = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|d)")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}

# The providers charge differently, so their token quotas have different names.
REQUESTS, TOKENS, INPUT_TOKENS, OUTPUT_TOKENS = "requests", "tokens", "input tokens", "output tokens"
TOTAL_TOKENS = "total tokens"
_OPENAI = "x-ratelimit-{field}-{quota}"
_ANTHROPIC = "anthropic-ratelimit-{quota}-{field}"
_QUOTAS = [
    (name, *(style.format(quota=quota, field=field) for field in ("limit", "remaining", "reset")))
    for name, style, quota in (
        (REQUESTS, _OPENAI, "requests"),
        (TOKENS, _OPENAI, "tokens"),
        (REQUESTS, _ANTHROPIC, "requests"),
        (TOTAL_TOKENS, _ANTHROPIC, "tokens"),
        (INPUT_TOKENS, _ANTHROPIC, "input-tokens"),
        (OUTPUT_TOKENS, _ANTHROPIC, "output-tokens"),
    )
]


def read_quotas(headers: Mapping[str, str]) -> list[QuotaReading]:
    readings = {}
    for name, limit_header, remaining_header, reset_header in _QUOTAS:
        if limit_header in headers and (limit := _number(headers[limit_header])):
            remaining = _number(headers.get(remaining_header))
            if remaining is not None:
                readings[name] = QuotaReading(name, limit, remaining, _span(headers.get(reset_header) or ""))
    if INPUT_TOKENS in readings or OUTPUT_TOKENS in readings:
        readings.pop(TOTAL_TOKENS, None)  # it only repeats whichever of them is tighter
    return list(readings.values())


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds that the server asks callers to wait, given as a number, a span such as 6m0s, or a date."""
    for name in ("retry-after-ms", "x-ms-retry-after-ms"):
        if (milliseconds := _number(headers.get(name))) is not None:
            return milliseconds / 1000
    if not (text := headers.get("retry-after")):
        return None
    if (number := _number(text)) is not None:
        return number
    if (span := _span(text)) is not None:
        return span
    if (then := _timestamp(text)) is None:
        return None
    # The server's own clock is trusted once ours differs from it by more than rounding explains.
    now, theirs = time.time(), _timestamp(headers.get("date") or "")
    return max(0.0, then - (theirs if theirs and abs(theirs - now) > 5 else now))


def _number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _span(text: str) -> float | None:
    parts = _SPAN.findall(text[:40])
    return sum(float(figure) * _SECONDS[unit] for figure, unit in parts) if parts else None


def _timestamp(text: str) -> float | None:
    from email.utils import parsedate_to_datetime

    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        with suppress(ValueError, OverflowError):
            date = parse(text)
            return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    return None
