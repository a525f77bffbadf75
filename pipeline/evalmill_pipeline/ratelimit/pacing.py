"""Lets calls through to one server as fast as its limits allow, given or learnt."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from evalmill_pipeline.ratelimit.calls import PacedCall, QuotaReading
from evalmill_pipeline.ratelimit.limit_discovery import LimitDiscovery
from evalmill_pipeline.ratelimit.quotas import MINUTE, Ceiling, TokenBucketEstimate
from evalmill_pipeline.ratelimit.waiting import WaitQueue
from evalmill_pipeline.ratelimit.window import QUICK_REPLY_S, Ramp, ServerQueueLimit, first_gaps

if TYPE_CHECKING:
    from aiolimiter import AsyncLimiter

MAX_IN_FLIGHT = 16_384
_NO_DELAY = 1e-6
_MAX_PROBES = 4


class Pacer:
    """Decides when each call to one server may be sent. docs/rate-limiter.md explains how.

    A call gets through by `try_enter` or `enter`, and must then be reported once: `answered`, `refused` or `failed`.
    """

    def __init__(
        self,
        *,
        concurrency: int | None = None,
        per_minute: float | None = None,
        ceiling: Ceiling | None = None,
        timeout: float = math.inf,
        calls: int | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`calls` is about how many there will be, which decides how boldly to start."""
        self.clock = clock
        self.per_minute = per_minute
        self.concurrency = concurrency
        self.ceiling = ceiling
        self.sockets = MAX_IN_FLIGHT
        self.in_flight = self.sent = self.finished = self.refusals = 0
        self.buckets: dict[str, TokenBucketEstimate] = {}
        self.discovery = LimitDiscovery()
        self.latency = math.inf
        """The latest answer's, in seconds."""
        self.probe_gap = 0.0
        """While above 0, the server is thought down, and calls go one at a time this many seconds apart."""
        self.held: dict[str, float] = defaultdict(float)
        """Seconds for which calls waited, by cause."""
        self._cause, self._held_since = "", 0.0
        self._queue: WaitQueue[PacedCall] = WaitQueue(self._serve, self.failed)
        self._limiter = _even_limiter(per_minute) if per_minute else None
        self._limiting: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._free_below = 0  # with fewer in flight than this, there is nothing else to check
        self._backlog = None if concurrency else ServerQueueLimit(timeout, calls, self.rate)
        gaps = () if concurrency or per_minute or ceiling else first_gaps(calls)
        self._ramp = Ramp(gaps, steep=bool(concurrency))
        self._paused_until = -math.inf

    def try_enter(self, call: PacedCall) -> bool:
        """Let the call through if that takes no waiting."""
        if self._queue:
            return False
        now = self.clock()
        if self.in_flight >= self._free_below and (
            self._queue.closed or self._limiter or self._delay(call, now)[0] > 0
        ):
            return False
        self._send(call, now)
        return True

    async def enter(self, call: PacedCall) -> None:
        """Wait until the call may be sent."""
        call.place = call.place or self._queue.next_place()
        await self._queue.wait(call, call.rank, call.place)
        if error := self._queue.closed:
            self.failed(call)
            raise error()

    def close(self, error: Callable[[], Exception]) -> None:
        """Make calls that wait, and all that come later, raise this error."""
        self._queue.close(error)
        self._free_below = 0
        self._hold("", self.clock())
        for pending in (self._timer, self._limiting):
            if pending:
                pending.cancel()

    def answered(self, call: PacedCall, readings: Sequence[QuotaReading] = ()) -> None:
        """Report an answer, with what its headers said of the quotas."""
        now = self.clock()
        call.latency = now - call.sent_at
        for reading in readings:
            if bucket := self.buckets.get(reading.name):
                bucket.answered(reading, call)
            else:
                self._add_bucket(reading, call, now, taken=True)
        if self._backlog:
            if self._backlog.quickest == math.inf:
                self._ramp.skip_first_gaps(now)
            self._backlog.answered(call, self.finished, self.sent)
            if self._backlog.limit < self._free_below:
                self._free_below = 0
        if self.discovery.pace:
            self.discovery.answered(call)
        if self.in_flight + 1 > self._ramp.height:
            self._ramp.answered(call.latency, limit_unknown=not self.buckets)
        self.latency = call.latency
        used = 0.0
        if self.ceiling:
            used = call.used(self.ceiling.name) or call.amount(self.ceiling.name)
        self._finish(call, now, used)

    def refused(
        self, call: PacedCall, readings: Sequence[QuotaReading] = (), wait: float | None = None
    ) -> float:
        """Report a 429. Returns seconds for this call to wait before it queues again."""
        now = self.clock()
        self.refusals += 1
        call.refusals += 1
        self._ramp.skip_first_gaps(now)
        explained = False
        for reading in readings:
            bucket = self.buckets.get(reading.name) or self._add_bucket(reading, call, now, taken=False)
            explained |= bucket.refused(reading, call, now, self.sent)
        aside = 0.0
        if not explained:
            aside = self.discovery.refused(call, now, self.sent, self.sent - self.refusals, wait or 0)
        self.discovery.count(self.in_flight - 1, self.sent, self.sent - self.refusals)
        self.pause(wait or 0)
        self._finish(call, now, 0)
        return aside

    def failed(self, call: PacedCall, *, timed_out: bool = False) -> None:
        """Report a call that ended with neither an answer nor a refusal."""
        if timed_out and self._backlog:
            self._backlog.timed_out(call, self.finished)
        self._finish(call, self.clock(), 0)

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, self.clock() + seconds)
        self._free_below = 0

    def resume(self) -> None:
        """End an outage, and ramp up again from the calls now in flight."""
        self.probe_gap = 0
        self._paused_until = -math.inf
        self._ramp.restart(self.in_flight)
        self._serve()

    def limit_sockets(self, sockets: int) -> None:
        self.sockets, self._free_below = min(sockets, MAX_IN_FLIGHT), 0

    def rate(self, call: PacedCall) -> float:
        """Calls like this one that the known quotas allow a second; 0 if none is known."""
        if not (self.buckets or self.discovery.pace):
            return 0
        rates = [bucket.rate / max(1, call.amount(name)) for name, bucket in self.buckets.items()]
        if self.discovery.pace:
            rates.append(self.discovery.pace.rate)
        return min(rates)

    def width(self) -> int:
        """How many calls should be under way, in flight or ready to go, to leave no room unused."""
        limit = min(self.concurrency or math.inf, self.sockets, self.discovery.slots + 1)
        if self._backlog:
            backlog = self._backlog.limit if self._limits_backlog else math.inf
            limit = min(limit, backlog, 2 * self.in_flight + 128)
        elif self.latency < QUICK_REPLY_S + limit / 4000:  # the second term is our own work on those calls
            return int(limit)  # replies are so quick that queueing would cost more than it gains
        return int(limit + limit / 8 + 8)

    @property
    def has_waiters(self) -> bool:
        return bool(self._queue)

    @property
    def server_queues(self) -> bool:
        return self._backlog is not None and self._backlog.is_found

    @property
    def stretch(self) -> float:
        """How many times longer calls take, for queueing at the server behind our other calls."""
        return self._backlog.stretch if self._backlog else 1

    @property
    def _limits_backlog(self) -> bool:
        """Whether the backlog limit applies. Before any answer, a server's refusals are the better guide."""
        return self._backlog is not None and (
            self._backlog.quickest < math.inf or not (self.buckets or self.refusals)
        )

    def _add_bucket(
        self, reading: QuotaReading, call: PacedCall, now: float, *, taken: bool
    ) -> TokenBucketEstimate:
        bucket = self.buckets[reading.name] = TokenBucketEstimate(reading, call, now, self.sent, taken=taken)
        self._free_below = 0
        return bucket

    def _serve(self) -> None:
        while self._next_is_due():
            if self._limiter:
                self._limiting = self._limiting or asyncio.create_task(self._release_evenly(self._limiter))
                self._hold("per_minute", self.clock())
                return
            self._send(self._queue.release(), self.clock())

    async def _release_evenly(self, limiter: "AsyncLimiter") -> None:
        try:
            while self._next_is_due():
                self._hold("per_minute", self.clock())
                await limiter.acquire()
                if self._next_is_due():
                    self._send(self._queue.release(), self.clock())
        finally:
            self._limiting = None

    def _next_is_due(self) -> bool:
        """Whether the first in the queue may go now. If not, a timer or the next call to finish asks again."""
        call, now = self._queue.first(), self.clock()
        if call is None:
            self._hold("", now)
            return False
        if self.in_flight < self._free_below:
            return True
        delay, cause = self._delay(call, now)
        if delay <= 0:
            return True
        self._hold(cause, now)
        if now + delay < self._timer_at - _NO_DELAY:
            if self._timer:
                self._timer.cancel()
            self._timer_at = now + delay
            self._timer = asyncio.get_running_loop().call_later(max(delay, 0.001), self._wake)
        return False

    def _wake(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self._serve()

    def _hold(self, cause: str, now: float) -> None:
        if self._cause:
            self.held[self._cause] += now - self._held_since
        self._cause, self._held_since = cause, now

    def _delay(self, call: PacedCall, now: float) -> tuple[float, str]:
        """Seconds until this call may go, and the cause of the wait."""
        in_flight, discovery = self.in_flight, self.discovery
        self._free_below = 0
        if self.probe_gap and in_flight >= _MAX_PROBES:
            return math.inf, "outage"
        if now < self._paused_until:
            return self._paused_until - now, "outage" if self.probe_gap else "pause"
        if burst := discovery.burst:
            if now < burst.over_at - _NO_DELAY:
                return burst.over_at - now, "ramp"
            discovery.conclude(burst, now, self.latency)
            self._ramp.restart(discovery.slots if discovery.is_sure_of_slots else 0, burst.round_trip)
        limit, cause, patience = self.sockets, "sockets", math.inf
        if self.concurrency and self.concurrency <= limit:
            limit, cause = self.concurrency, "concurrency"
        elif self._backlog and self._limits_backlog:
            patience = self._backlog.patience(now)
            if self._backlog.limit < limit:
                limit, cause = int(self._backlog.limit), "queue"
        if in_flight >= limit:
            return patience, cause
        admitted = self.sent - self.refusals
        if in_flight >= discovery.slots and (delay := discovery.slots_delay(now, admitted)) > 0:
            return delay, "slots"
        delay, cause = self._quota_delay(call, now)
        if delay > _NO_DELAY:
            return delay, cause
        if not (self.buckets or self.ceiling or discovery.pace or self._limiter or self.probe_gap):
            self._free_below = int(min(limit, discovery.slots, self._ramp.height))
        delay = 0 if discovery.pace else self._ramp.delay(in_flight, now)
        return (delay, "ramp") if delay > _NO_DELAY else (0, "")

    def _quota_delay(self, call: PacedCall, now: float) -> tuple[float, str]:
        delays = [(bucket.delay(call, now), name) for name, bucket in self.buckets.items()]
        if self.ceiling:
            delays.append((self.ceiling.delay(call, now), "ceiling"))
        if self.discovery.pace:
            delays.append((self.discovery.pace.delay(now), "pace"))
        return max(delays, default=(0, ""))

    def _send(self, call: PacedCall, now: float) -> None:
        if now >= self.discovery.next_sample:
            self.discovery.sample(now, self.sent - self.refusals)
            self._free_below = 0  # now and then, take in what has been learnt
            self._charge(call, now)
        elif self.in_flight >= self._free_below:
            self._charge(call, now)
        call.sent_at, call.others, call.finished = now, self.in_flight, self.finished
        call.admitted = self.sent - self.refusals
        call.number = self.sent = self.sent + 1
        self.in_flight += 1

    def _charge(self, call: PacedCall, now: float) -> None:
        if self.buckets or self.ceiling:
            call.marks = {name: bucket.take(call) for name, bucket in self.buckets.items()}
            if self.ceiling:
                call.marks[self.ceiling.name] = self.ceiling.take(call)
        if self.discovery.pace:
            self.discovery.pace.take(now)
        if self.in_flight + 1 > self._ramp.height:
            self._ramp.rise(now)
        if self.probe_gap:
            self._paused_until = now + self.probe_gap

    def _finish(self, call: PacedCall, now: float, used: float) -> None:
        self.in_flight -= 1
        self.finished += 1
        if self.ceiling and call.marks:
            self.ceiling.settle(call.marks[self.ceiling.name].charge, used, now)
        if self._queue:
            self._serve()


def _even_limiter(per_minute: float) -> "AsyncLimiter":
    """A limiter whose rate and full bucket together stay within `per_minute` in any minute."""
    from aiolimiter import AsyncLimiter

    burst = max(1.0, per_minute / MINUTE / 4)
    rate = (per_minute - burst + 1) / (MINUTE + 1)
    return AsyncLimiter(burst, burst / rate)
