"""Lets calls through to one server as fast as its limits allow, given or learnt."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from typing import TYPE_CHECKING

from evalmill_pipeline.probing import Prober
from evalmill_pipeline.quotas import MINUTE, Ceiling, Mirror
from evalmill_pipeline.tickets import Reading, Ticket
from evalmill_pipeline.window import QueueWatch, Ramp, scout_gaps

if TYPE_CHECKING:
    from aiolimiter import AsyncLimiter

MOST_IN_FLIGHT = 16_384
_MOST_PROBES = 4
_SOON = 1e-6


class Pacer:
    """Calls wait in one queue, by rank and then by age, so that a large one is never starved.

    Every call that is let through must be reported back once: `answered`, `refused` or `failed`.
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
        self.concurrency = concurrency
        self.per_minute = per_minute
        self.ceiling = ceiling
        self.clock = clock
        self.sockets = MOST_IN_FLIGHT
        self.in_flight = self.sent = self.landed = self.refusals = 0
        self.mirrors: dict[str, Mirror] = {}
        self.prober = Prober()
        self.held: dict[str, float] = defaultdict(float)
        """Seconds for which calls waited, by what held them."""
        self.latency = math.inf
        """Of the latest answer."""
        self.probe_gap = 0.0
        """While above 0, the server is thought down, and calls go one at a time this many seconds apart."""
        self._watch = None if concurrency else QueueWatch(timeout, calls)
        gaps = () if concurrency or per_minute or ceiling else scout_gaps(calls)
        self._ramp = Ramp(gaps, steep=bool(concurrency))
        self._limiter = _even_limiter(per_minute) if per_minute else None
        self._limiting: asyncio.Task[None] | None = None
        self._waiting: list[tuple[int, int, asyncio.Future[None], Ticket]] = []
        self._places = 0
        self._paused_until = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._holder, self._held_since = "", 0.0
        self._free_below = 0.0  # with fewer in flight than this, there is nothing else to check
        self._closed: Callable[[], Exception] | None = None

    def try_enter(self, ticket: Ticket) -> bool:
        """Let the call through if that takes no waiting."""
        if self._waiting:
            return False
        now = self.clock()
        if self.in_flight >= self._free_below and (
            self._closed or self._limiter or self._delay(ticket, now)[0] > 0
        ):
            return False
        self._send(ticket, now)
        return True

    async def enter(self, ticket: Ticket) -> None:
        if self._closed:
            raise self._closed()
        if not ticket.place:
            ticket.place = self._places = self._places + 1
        turn = asyncio.get_running_loop().create_future()
        heappush(self._waiting, (ticket.rank, ticket.place, turn, ticket))
        if self._waiting[0][2] is turn:
            self._pump()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and not turn.exception():
                self.failed(ticket)
            else:
                self._pump()
            raise
        if self._closed:
            self.failed(ticket)
            raise self._closed()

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
        self.sockets, self._free_below = min(sockets, MOST_IN_FLIGHT), 0

    def close(self, error: Callable[[], Exception]) -> None:
        """From now on, calls that wait or arrive raise this error."""
        self._closed, self._free_below = error, 0
        waiting, self._waiting = self._waiting, []
        for _, _, turn, _ in waiting:
            if not turn.done():
                turn.set_exception(error())
        self._hold("", self.clock())
        for pending in (self._timer, self._limiting):
            if pending:
                pending.cancel()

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
        elif self.latency < 0.05 + limit / 4000:  # the second term is our own work on a round of calls
            return int(limit)  # replies are so quick that queueing would cost more than it gains
        return int(limit + limit / 8 + 8)

    @property
    def _watched(self) -> bool:
        """Until a reply shows how long calls take, a known rate is the better guide."""
        return self._watch is not None and (
            self._watch.quickest < math.inf or not (self.mirrors or self.prober.pace)
        )

    def _mirror(self, reading: Reading, ticket: Ticket, now: float, *, taken: bool) -> Mirror:
        mirror = self.mirrors[reading.name] = Mirror(reading, ticket, now, self.sent, taken=taken)
        if self._watch:
            self._watch.allow(self.rate(ticket))
        self._free_below = 0
        return mirror

    def _delay(self, ticket: Ticket, now: float) -> tuple[float, str]:
        """Seconds until this call may go, and what holds it."""
        in_flight, prober = self.in_flight, self.prober
        self._free_below = 0
        if self.probe_gap and in_flight >= _MOST_PROBES:
            return math.inf, "outage"
        if now < self._paused_until:
            return self._paused_until - now, "outage" if self.probe_gap else "pause"
        if hit := prober.collision:
            if now < hit.over_at - _SOON:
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
        if delay > _SOON:
            return delay, holder
        if not (self.mirrors or self.ceiling or prober.pace or self._limiter or self.probe_gap):
            self._free_below = int(min(limit, prober.slots, self._ramp.height))
        delay = 0 if prober.pace else self._ramp.delay(in_flight, now)
        return (delay, "ramp") if delay > _SOON else (0, "")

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
        if self._waiting:
            self._pump()

    def _pump(self) -> None:
        while self._next_is_due():
            if not self._limiter:
                self._release()
            else:
                self._limiting = self._limiting or asyncio.create_task(self._release_evenly(self._limiter))
                self._hold("per_minute", self.clock())
                return

    async def _release_evenly(self, limiter: "AsyncLimiter") -> None:
        try:
            while self._next_is_due():
                self._hold("per_minute", self.clock())
                await limiter.acquire()
                if self._next_is_due():
                    self._release()
        finally:
            self._limiting = None

    def _next_is_due(self) -> bool:
        """Whether the first in the queue may go now. If not, a timer or the next landing will ask again."""
        waiting, now = self._waiting, self.clock()
        while waiting and waiting[0][2].done():
            heappop(waiting)
        if not waiting:
            self._hold("", now)
            return False
        if self.in_flight < self._free_below:
            return True
        delay, holder = self._delay(waiting[0][3], now)
        if delay <= 0:
            return True
        self._hold(holder, now)
        if now + delay < self._timer_at - _SOON:
            if self._timer:
                self._timer.cancel()
            self._timer_at = now + delay
            self._timer = asyncio.get_running_loop().call_later(max(delay, 0.001), self._wake)
        return False

    def _release(self) -> None:
        _, _, turn, ticket = heappop(self._waiting)
        self._send(ticket, self.clock())
        turn.set_result(None)

    def _wake(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self._pump()

    def _hold(self, holder: str, now: float) -> None:
        if self._holder:
            self.held[self._holder] += now - self._held_since
        self._holder, self._held_since = holder, now


def _even_limiter(per_minute: float) -> "AsyncLimiter":
    """A limiter lets a full bucket through on top of its rate, so the two together must fit in a minute."""
    from aiolimiter import AsyncLimiter

    burst = max(1.0, per_minute / MINUTE / 4)
    rate = (per_minute - burst + 1) / (MINUTE + 1)
    return AsyncLimiter(burst, burst / rate)
