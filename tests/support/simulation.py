"""A provider's quotas in virtual time, so that minutes of traffic take a moment."""

import asyncio
import random
import selectors
from contextlib import suppress
from dataclasses import dataclass, field

from evalmill.config.limits import LimitSettings
from evalmill.errors import Halted, TaskError
from evalmill.models import Models
from evalmill.models.faults import sort_status
from evalmill.models.rate_limited import ChannelCall


class _Clock(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting for ever"
        self.now += max(timeout, 1e-7)  # a real clock never stands still, and aiolimiter counts on that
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
    """`openai`, `anthropic`, `retry-after` for that alone, or None."""
    refusal_headers: dict = field(default_factory=dict)
    lag: float = 0.002
    """Mean seconds each way on the wire, beyond `distance`. A busy machine adds to it."""
    distance: float = 0
    seed: int = 0
    in_flight: int = 0
    peak: int = 0
    refused: int = 0
    admitted: list = field(default_factory=list)
    """The time, tokens and seconds of work of each request."""

    def __post_init__(self):
        self.random = random.Random(self.seed)
        self.buckets = None

    async def attempt(self, request):
        await asyncio.sleep(self.distance + self.random.expovariate(1 / self.lag))
        wait, headers = self._charge({"requests": 1, "tokens": request.tokens})
        answered = not wait and self.in_flight < self.slots
        if answered:
            seconds = self.latency * self.random.lognormvariate(0, self.spread)
            self.admitted.append((now(), request.tokens, seconds))
            self.in_flight += 1
            self.peak = max(self.peak, self.in_flight)
            await asyncio.sleep(seconds)
            self.in_flight -= 1
        self.refused += not answered
        await asyncio.sleep(self.distance + self.random.expovariate(1 / self.lag))
        if not answered:
            raise sort_status(429, "Rate limit reached.", headers | self.refusal_headers)
        request.headers = headers

    def _charge(self, price):
        if self.buckets is None:
            limits = {"requests": self.rpm, "tokens": self.tpm}
            self.buckets = {name: Bucket(limit, self.burst) for name, limit in limits.items() if limit}
        wait = max((bucket.wait_for(price[name]) for name, bucket in self.buckets.items()), default=0)
        headers = {"retry-after": str(int(wait) + 1)} if wait and self.headers else {}
        for name, bucket in self.buckets.items():
            bucket.level -= 0 if wait else price[name]
            fields = {"limit": str(bucket.per_minute), "remaining": str(max(0, int(bucket.level)))}
            if self.headers == "openai":
                fields["reset"] = f"{int((bucket.size - bucket.level) / bucket.rate * 1000)}ms"
                headers |= {f"x-ratelimit-{field}-{name}": value for field, value in fields.items()}
            elif self.headers == "anthropic":
                headers |= {f"anthropic-ratelimit-{name}-{field}": value for field, value in fields.items()}
        return wait, headers

    @property
    def share_refused(self):
        return self.refused / (self.refused + len(self.admitted))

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


class Sized(ChannelCall):
    def __init__(self, tokens=100, role="agent"):
        super().__init__(role)
        self.tokens = tokens

    def amount(self, quota):
        return 1 if quota == "requests" else self.tokens


def virtual_models(**settings):
    return Models(LimitSettings(**settings), clock=now)


async def keep_busy(models, server, seconds, size=lambda: 100):
    """Offer as many calls as a stage would for this long. Returns the share of the quota used."""
    channel, start, workers = models.channel("server"), now(), set()

    async def work():
        with suppress(Halted):
            while len(workers) <= channel.width():
                await channel.run(server.attempt, Sized(size()))
        workers.discard(asyncio.current_task())

    while now() - start < seconds:
        workers.update(asyncio.create_task(work()) for _ in range(channel.width() - len(workers)))
        await asyncio.sleep(0.1)
    assert not models.halted
    for worker in workers:
        worker.cancel()
    return server.used(start, now())


def finish_tasks(server, count):
    """A whole run of `count` calls. Returns the share of the quota used, until its last call was admitted."""

    async def main():
        models = virtual_models()
        models.expected_calls = count
        assert set((await run_tasks(models.channel("server"), server.attempt, count)).values()) == {None}

    run_virtually(main)
    return server.used(server.admitted[0][0], server.admitted[-1][0])


async def run_tasks(channel, attempt, count):
    """Make `count` calls, no more under way than the channel asks for. Returns each one's result or trouble."""
    outcomes, todo, workers = {}, iter(range(count)), set()

    async def work():
        while len(workers) <= channel.width() and (task := next(todo, None)) is not None:
            request = Sized()
            request.task = task
            try:
                outcomes[task] = await channel.run(attempt, request)
            except TaskError as trouble:
                outcomes[task] = trouble
        workers.discard(asyncio.current_task())

    while len(outcomes) < count:
        wanted = min(channel.width(), count - len(outcomes))
        workers.update(asyncio.create_task(work()) for _ in range(wanted - len(workers)))
        await asyncio.sleep(0.1)
    return outcomes
