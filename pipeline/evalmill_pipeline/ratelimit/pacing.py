"""Lets calls through to one server as fast as its limits allow, given or learnt."""

import math
import time
from collections.abc import Callable, Sequence

from evalmill_pipeline.ratelimit.limit_discovery import Prober
from evalmill_pipeline.ratelimit.quotas import Ceiling, Mirror
from evalmill_pipeline.ratelimit.tickets import Reading, Ticket
from evalmill_pipeline.ratelimit.waiting import SOON, WaitingLine
from evalmill_pipeline.ratelimit.window import QUICK, QueueWatch, Ramp, scout_gaps

MAX_IN_FLIGHT = 16_384
_MAX_PROBES = 4


class Pacer(WaitingLine):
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
        super().__init__(per_minute, clock)
        self.concurrency = concurrency
        self.ceiling = ceiling
        self.sockets = MAX_IN_FLIGHT
        self.sent = self.landed = self.refusals = 0
        self.mirrors: dict[str, Mirror] = {}
        self.prober = Prober()
        self.latency = math.inf
        """Of the latest answer."""
        self.probe_gap = 0.0
        """While above 0, the server is thought down, and calls go one at a time this many seconds apart."""
        self._watch = None if concurrency else QueueWatch(timeout, calls)
        gaps = () if concurrency or per_minute or ceiling else scout_gaps(calls)
        self._ramp = Ramp(gaps, steep=bool(concurrency))
        self._paused_until = -math.inf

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

    def _delay(self, ticket: Ticket, now: float) -> tuple[float, str]:
        in_flight, prober = self.in_flight, self.prober
        self._free_below = 0
        if self.probe_gap and in_flight >= _MAX_PROBES:
            return math.inf, "outage"
        if now < self._paused_until:
            return self._paused_until - now, "outage" if self.probe_gap else "pause"
        if hit := prober.collision:
            if now < hit.over_at - SOON:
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
        if delay > SOON:
            return delay, holder
        if not (self.mirrors or self.ceiling or prober.pace or self._limiter or self.probe_gap):
            self._free_below = int(min(limit, prober.slots, self._ramp.height))
        delay = 0 if prober.pace else self._ramp.delay(in_flight, now)
        return (delay, "ramp") if delay > SOON else (0, "")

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
