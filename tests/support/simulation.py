"""A provider's quotas in virtual time, so that minutes of traffic take a moment."""

import asyncio
import random
import selectors
from dataclasses import dataclass, field

from evalmill_pipeline.tickets import Reading


class _Clock(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting for ever"
        self.now += timeout
        return []


def run_virtually(main):
    """Run a coroutine function on a loop whose clock jumps to the next timer."""
    clock = _Clock()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(main())


def now():
    return asyncio.get_running_loop().time()


class Bucket:
    def __init__(self, per_minute, burst):
        self.per_minute, self.rate = per_minute, per_minute / 60
        self.level = self.size = self.rate * burst
        self.at = now()

    def wait_for(self, amount):
        self.level = min(self.size, self.level + (now() - self.at) * self.rate)
        self.at = now()
        return max(0.0, (min(amount, self.size) - self.level) / self.rate)


@dataclass
class Server:
    """Charges a request when it arrives, and tells of its quotas only in the reply."""

    rpm: float = 0
    tpm: float = 0
    burst: float = 1
    slots: float = float("inf")
    latency: float = 0.05
    spread: float = 0.5
    headers: str | None = "openai"
    lag: float = 0.002
    """Mean seconds each way on the wire."""
    seed: int = 0
    in_flight: int = 0
    peak: int = 0
    refused: int = 0
    admitted: list = field(default_factory=list)
    """The time, tokens and seconds of work of each request."""

    def __post_init__(self):
        self.random = random.Random(self.seed)
        self.buckets = None

    async def serve(self, tokens):
        """Whether it was answered, the readings, and the Retry-After."""
        await asyncio.sleep(self.random.expovariate(1 / self.lag))
        if self.buckets is None:
            limits = {"requests": self.rpm, "tokens": self.tpm}
            self.buckets = {name: Bucket(limit, self.burst) for name, limit in limits.items() if limit}
        price = {"requests": 1, "tokens": tokens}
        wait = max((bucket.wait_for(price[name]) for name, bucket in self.buckets.items()), default=0)
        readings = []
        for name, bucket in self.buckets.items():
            bucket.level -= 0 if wait else price[name]
            full_in = round((bucket.size - bucket.level) / bucket.rate - 0.0005, 3)
            remaining = max(0, int(bucket.level))
            if self.headers in ("openai", "anthropic"):
                readings.append(
                    Reading(name, bucket.per_minute, remaining, full_in if self.headers == "openai" else None)
                )
        answered = not wait and self.in_flight < self.slots
        if answered:
            seconds = self.latency * self.random.lognormvariate(0, self.spread)
            self.admitted.append((now(), tokens, seconds))
            self.in_flight += 1
            self.peak = max(self.peak, self.in_flight)
            await asyncio.sleep(seconds)
            self.in_flight -= 1
        self.refused += not answered
        await asyncio.sleep(self.random.expovariate(1 / self.lag))
        return answered, readings, int(wait) + 1 if wait and self.headers else None

    def used(self, start, end):
        """The share of the tightest limit that was used, a full bucket at the start included."""
        calls = [call for call in self.admitted if start <= call[0] <= end]
        span = end - start
        shares = [sum(min(seconds, end - at) for at, _, seconds in calls) / (self.slots * span)]
        if self.rpm:
            shares.append(len(calls) / (self.rpm / 60 * (span + self.burst)))
        if self.tpm:
            shares.append(sum(call[1] for call in calls) / (self.tpm / 60 * (span + self.burst)))
        return max(shares)
