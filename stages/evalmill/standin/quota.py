"""Requests and tokens per minute, and the headers in which each provider reports them."""

import time
from collections.abc import Callable


class Bucket:
    """A per-minute quota, refilled continuously, holding `burst` seconds' worth."""

    def __init__(self, per_minute: float, burst: float) -> None:
        self.per_minute = per_minute
        self.rate = per_minute / 60
        self.level = self.size = self.rate * burst
        self.at = time.monotonic()

    def wait_for(self, amount: float) -> float:
        """Seconds until `amount` fits. More than the bucket holds fits once it is full."""
        now = time.monotonic()
        self.level = min(self.size, self.level + (now - self.at) * self.rate)
        self.at = now
        return max(0.0, (min(amount, self.size) - self.level) / self.rate)

    def report(self, reset: Callable[[float], str]) -> dict[str, object]:
        return {
            "limit": int(self.per_minute),
            "remaining": max(0, int(self.level)),
            "reset": reset((self.size - self.level) / self.rate),
        }


LimitHeaders = Callable[[str, Bucket], dict[str, object]]


class Quota:
    """One model's limits."""

    def __init__(self, rpm: float, tpm: float, otpm: float, burst: float) -> None:
        limits = {"requests": rpm, "tokens": tpm, "output-tokens": otpm}
        self._buckets = {kind: Bucket(limit, burst) for kind, limit in limits.items() if limit}

    def charge(self, tokens: int, limit_headers: LimitHeaders) -> tuple[bool, dict[str, object]]:
        """Whether the request is admitted, and the headers to send. A refused one is not charged."""
        headers: dict[str, object] = {}
        if not self._buckets:
            return True, headers
        price = {"requests": 1, "tokens": tokens, "output-tokens": 1}
        wait = max(bucket.wait_for(price[kind]) for kind, bucket in self._buckets.items())
        for kind, bucket in self._buckets.items():
            bucket.level -= 0 if wait else price[kind]
            headers |= limit_headers(kind, bucket)
        if wait:
            headers["retry-after"] = int(wait) + 1
        return not wait, headers

    def charge_output(self, tokens: int) -> None:
        """Output counts once it is made, but for the first token, which let the request in."""
        if bucket := self._buckets.get("output-tokens"):
            bucket.level -= tokens - 1
