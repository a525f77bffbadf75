"""Lets calls through to one server as fast as its limits allow, given or learnt."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from evalmill_pipeline.ratelimit.limit_discovery import Prober
from evalmill_pipeline.ratelimit.quotas import MINUTE, Ceiling, Mirror
from evalmill_pipeline.ratelimit.tickets import Reading, Ticket
from evalmill_pipeline.ratelimit.waiting import WaitQueue
from evalmill_pipeline.ratelimit.window import QUICK, QueueWatch, Ramp, scout_gaps

if TYPE_CHECKING:
    from aiolimiter import AsyncLimiter

MAX_IN_FLIGHT = 16_384
_NO_DELAY = 1e-6
_MAX_PROBES = 4


class Pacer:
    """Every call that is let through must be reported back once: `answered`, `refused` or `failed`."""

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
        self.in_flight = self.sent = self.landed = self.refusals = 0
        self.mirrors: dict[str, Mirror] = {}
        self.prober = Prober()
        self.latency = math.inf
        """Of the latest answer."""
        self.probe_gap = 0.0
        """While above 0, the server is thought down, and calls go one at a time this many seconds apart."""
        self.held: dict[str, float] = defaultdict(float)
        """Seconds for which calls waited, by cause."""
        self._holder, self._held_since = "", 0.0
        self._queue: WaitQueue[Ticket] = WaitQueue(self._pump, self.failed)
        self._limiter = _even_limiter(per_minute) if per_minute else None
        self._limiting: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._free_below = 0  # with fewer in flight than this, there is nothing else to check
        self._watch = None if concurrency else QueueWatch(timeout, calls)
        gaps = () if concurrency or per_minute or ceiling else scout_gaps(calls)
        self._ramp = Ramp(gaps, steep=bool(concurrency))
        self._paused_until = -math.inf

    def try_enter(self, ticket: Ticket) -> bool:
        """Let the call through if that takes no waiting."""
        if self._queue:
            return False
        now = self.clock()
        if self.in_flight >= self._free_below and (
            self._queue.closed or self._limiter or self._delay(ticket, now)[0] > 0
        ):
            return False
        self._send(ticket, now)
        return True

    async def enter(self, ticket: Ticket) -> None:
        """Wait until the call may be sent."""
        ticket.place = ticket.place or self._queue.next_place()
        await self._queue.wait(ticket, ticket.rank, ticket.place)
        if error := self._queue.closed:
            self.failed(ticket)
            raise error()

    def close(self, error: Callable[[], Exception]) -> None:
        """Make calls that wait, and all that come later, raise this error."""
        self._queue.close(error)
        self._free_below = 0
        self._hold("", self.clock())
        for pending in (self._timer, self._limiting):
            if pending:
                pending.cancel()

    def answered(self, ticket: Ticket, readings: Sequence[Reading] = ()) -> None:
        now = self.clock()
        ticket.latency = now - ticket.sent_at
        for reading in readings:
            if mirror := self.mirrors.get(reading.name):
                mirror.answered(reading, ticket)
            else:
                self._mirror(reading, ticket, now, taken=True)
        if self._watch:
            first = self._watch.quickest == math.inf
            if first:
                self._ramp.stop_scouting(now)
            self._watch.answered(ticket, self.landed, self.sent, self.rate(ticket) if first else 0)
        if self.prober.pace:
            self.prober.answered(ticket)
        if self.in_flight + 1 > self._ramp.height:
            self._ramp.answered(ticket.latency, is_blind=not self.mirrors)
        self.latency = ticket.latency
        used = 0.0
        if self.ceiling:
            used = ticket.used(self.ceiling.name) or ticket.amount(self.ceiling.name)
        self._land(ticket, now, used)

    def refused(self, ticket: Ticket, readings: Sequence[Reading] = (), wait: float | None = None) -> float:
        """The server refused it for now. Returns seconds for this call to wait before it queues again."""
        now = self.clock()
        self.refusals += 1
        ticket.refusals += 1
        self._ramp.stop_scouting(now)
        explained = False
        for reading in readings:
            mirror = self.mirrors.get(reading.name) or self._mirror(reading, ticket, now, taken=False)
            explained |= mirror.refused(reading, ticket, now, self.sent)
        aside = 0.0
        if not explained:
            aside = self.prober.refused(ticket, now, self.sent, self.sent - self.refusals, wait or 0)
        self.prober.count(self.in_flight - 1, self.sent, self.sent - self.refusals)
        self.pause(wait or 0)
        self._land(ticket, now, 0)
        return aside

    def failed(self, ticket: Ticket, *, timed_out: bool = False) -> None:
        if timed_out and self._watch:
            self._watch.timed_out(ticket, self.landed)
        self._land(ticket, self.clock(), 0)

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, self.clock() + seconds)
        self._free_below = 0

    def resume(self) -> None:
        """The server is back."""
        self.probe_gap = 0
        self._paused_until = -math.inf
        self._ramp.restart(self.in_flight)
        self._pump()

    def limit_sockets(self, sockets: int) -> None:
        self.sockets, self._free_below = min(sockets, MAX_IN_FLIGHT), 0

    def rate(self, ticket: Ticket) -> float:
        """Calls like this one that the known quotas allow a second; 0 if none is known."""
        rates = [mirror.rate / max(1, ticket.amount(name)) for name, mirror in self.mirrors.items()]
        if self.prober.pace:
            rates.append(self.prober.pace.rate)
        return min(rates, default=0)

    def width(self) -> int:
        """How many calls should be under way, in flight or ready to go, to leave no room unused."""
        limit = min(self.concurrency or math.inf, self.sockets, self.prober.slots + 1)
        if self._watch:
            limit = min(limit, self._watch.limit if self._watched else math.inf, 2 * self.in_flight + 128)
        elif self.latency < QUICK + limit / 4000:  # the second term is our own work on a round of calls
            return int(limit)  # replies are so quick that queueing would cost more than it gains
        return int(limit + limit / 8 + 8)

    @property
    def has_waiters(self) -> bool:
        return bool(self._queue)

    @property
    def stretch(self) -> float:
        return self._watch.stretch if self._watch else 1

    @property
    def _watched(self) -> bool:
        """Until a reply shows how long calls take, a server that refuses is the better guide."""
        return self._watch is not None and (
            self._watch.quickest < math.inf or not (self.mirrors or self.refusals)
        )

    def _mirror(self, reading: Reading, ticket: Ticket, now: float, *, taken: bool) -> Mirror:
        mirror = self.mirrors[reading.name] = Mirror(reading, ticket, now, self.sent, taken=taken)
        if self._watch:
            self._watch.allow(self.rate(ticket))
        self._free_below = 0
        return mirror

    def _pump(self) -> None:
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
        ticket, now = self._queue.first(), self.clock()
        if ticket is None:
            self._hold("", now)
            return False
        if self.in_flight < self._free_below:
            return True
        delay, holder = self._delay(ticket, now)
        if delay <= 0:
            return True
        self._hold(holder, now)
        if now + delay < self._timer_at - _NO_DELAY:
            if self._timer:
                self._timer.cancel()
            self._timer_at = now + delay
            self._timer = asyncio.get_running_loop().call_later(max(delay, 0.001), self._wake)
        return False

    def _wake(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self._pump()

    def _hold(self, holder: str, now: float) -> None:
        if self._holder:
            self.held[self._holder] += now - self._held_since
        self._holder, self._held_since = holder, now

    def _delay(self, ticket: Ticket, now: float) -> tuple[float, str]:
        in_flight, prober = self.in_flight, self.prober
        self._free_below = 0
        if self.probe_gap and in_flight >= _MAX_PROBES:
            return math.inf, "outage"
        if now < self._paused_until:
            return self._paused_until - now, "outage" if self.probe_gap else "pause"
        if hit := prober.collision:
            if now < hit.over_at - _NO_DELAY:
                return hit.over_at - now, "ramp"
            prober.weigh(hit, now, self.latency)
            self._ramp.restart(prober.slots if prober.is_sure_of_slots else 0, hit.round_trip)
        limit, holder = self.sockets, "sockets"
        if self.concurrency and self.concurrency <= limit:
            limit, holder = self.concurrency, "concurrency"
        elif self._watch and self._watch.limit < limit and self._watched:
            limit, holder = int(self._watch.limit), "queue"
        if in_flight >= limit:
            return math.inf, holder
        if in_flight >= prober.slots and (delay := prober.slots_delay(now, self.sent - self.refusals)) > 0:
            return delay, "slots"
        delay, holder = self._quota_delay(ticket, now)
        if delay > _NO_DELAY:
            return delay, holder
        if not (self.mirrors or self.ceiling or prober.pace or self._limiter or self.probe_gap):
            self._free_below = int(min(limit, prober.slots, self._ramp.height))
        delay = 0 if prober.pace else self._ramp.delay(in_flight, now)
        return (delay, "ramp") if delay > _NO_DELAY else (0, "")

    def _quota_delay(self, ticket: Ticket, now: float) -> tuple[float, str]:
        delays = [(mirror.delay(ticket, now), name) for name, mirror in self.mirrors.items()]
        if self.ceiling:
            delays.append((self.ceiling.delay(ticket, now), "ceiling"))
        if self.prober.pace:
            delays.append((self.prober.pace.delay(now), "pace"))
        return max(delays, default=(0, ""))

    def _send(self, ticket: Ticket, now: float) -> None:
        if now >= self.prober.next_mark:
            self.prober.mark(now, self.sent - self.refusals)
            self._free_below = 0  # now and then, take in what has been learnt
            self._charge(ticket, now)
        elif self.in_flight >= self._free_below:
            self._charge(ticket, now)
        ticket.sent_at, ticket.others, ticket.landed = now, self.in_flight, self.landed
        ticket.admitted = self.sent - self.refusals
        ticket.number = self.sent = self.sent + 1
        self.in_flight += 1

    def _charge(self, ticket: Ticket, now: float) -> None:
        if self.mirrors or self.ceiling:
            ticket.marks = {name: mirror.take(ticket) for name, mirror in self.mirrors.items()}
            if self.ceiling:
                ticket.marks[self.ceiling.name] = self.ceiling.take(ticket)
        if self.prober.pace:
            self.prober.pace.take(now)
        if self.in_flight + 1 > self._ramp.height:
            self._ramp.rise(now)
        if self.probe_gap:
            self._paused_until = now + self.probe_gap

    def _land(self, ticket: Ticket, now: float, used: float) -> None:
        self.in_flight -= 1
        self.landed += 1
        if self.ceiling and ticket.marks:
            self.ceiling.settle(ticket.marks[self.ceiling.name].charge, used, now)
        if self._queue:
            self._pump()


def _even_limiter(per_minute: float) -> "AsyncLimiter":
    """A limiter lets a full bucket through on top of its rate, so the two together must fit in a minute."""
    from aiolimiter import AsyncLimiter

    burst = max(1.0, per_minute / MINUTE / 4)
    rate = (per_minute - burst + 1) / (MINUTE + 1)
    return AsyncLimiter(burst, burst / rate)
