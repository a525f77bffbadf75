"""How many calls to keep in flight when nobody has said, and how fast to get there."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from evalmill_pipeline.ratelimit.calls import PacedCall

_GENTLE_RAMP, _STEEP_RAMP = (25.0, 5.0), (500.0, 300.0)
"""Calls added a second, and more for each one in flight."""
_HEADROOM = 3
_MIN_LIMIT = 4
_MAX_STRETCH = 10
_HARMLESS_QUEUE = 0.005
_QUEUED_BELOW = 0.7
"""A drain shows a queue if latency falls to less than this share."""
_FIRST_ROUNDS, _MOST_ROUNDS = 2, 16
_FEW_SLOTS = 8
_ENOUGH_REPLIES = 16
QUICK_REPLY_S = 0.05
"""The latency below which any queue is at our own CPU, not at the server."""


def first_gaps(calls: int | None) -> tuple[float, ...]:
    """Seconds between a run's first requests while none is answered, in the hope that a reply states the limit.

    Waiting saves a refusal or two. A short run would lose much of its time to that, and a long one can afford them.
    """
    if calls is None or 30 <= calls < 400:
        return 1.15, 1.03, 0.12  # even 60 a minute allows the first two
    return () if calls < 30 else (0.15,)


class Ramp:
    """Raises the calls allowed in flight (`height`) one by one, so that few follow a first refusal."""

    def __init__(self, gaps: Sequence[float], *, steep: bool) -> None:
        self.height = self._floor = 0.0
        self._base, self._fastest = _STEEP_RAMP if steep else _GENTLE_RAMP
        self._growth = self._fastest / 2 if gaps else self._fastest
        self._eager_until = 64
        self._gaps = list(gaps)
        self._next = -math.inf

    def delay(self, in_flight: int, now: float) -> float:
        return 0 if in_flight + 1 <= self.height else self._next - now

    def rise(self, now: float) -> None:
        """Raise the height for a call that was sent beyond it."""
        self.height += 1
        if self._gaps:
            self._next = now + self._gaps.pop(0)
        else:
            gap = 1 / (self._base + self._growth * (self.height - self._floor))
            self._next = max(self._next, now - 0.002) + gap

    def skip_first_gaps(self, now: float) -> None:
        self._gaps.clear()
        self._next = min(self._next, now + 1 / self._base)

    def answered(self, latency: float, *, limit_unknown: bool) -> None:
        """Adjust the growth for an answer that came while the whole height was in use."""
        if self._base > _GENTLE_RAMP[0]:
            self.height = math.inf if limit_unknown else self.height
        else:
            # With quick replies each call in flight is many a second, and all would hit an unseen limit.
            self._growth = min(self._fastest, max(1, 20 * latency)) if limit_unknown else self._fastest
        if self.height < (self._eager_until if latency < 0.01 else self._eager_until / 4):
            self.height += 0.5

    def restart(self, height: float, round_trip: float = 0) -> None:
        """Climb again from here, slowly enough to hear of a first refusal before risking a second."""
        per_trip = 1 / max(1.5 * round_trip, 1e-3)
        self._base = min(_GENTLE_RAMP[0], max(1, per_trip))
        self._fastest = min(_GENTLE_RAMP[1], max(1, per_trip / 2))
        self._growth = min(self._growth, self._fastest)
        self._eager_until = 0
        self.height = self._floor = height


@dataclass
class _Drain:
    """A spell with few calls in flight, which shows whether slow replies come from a queue or from slower work.

    It compares the last calls sent before it with the first sent in it, since neighbours are alike in work.
    """

    last_before: int
    """The number of the last call sent before it."""
    samples: int
    limit_before: float
    gives_up_at: float = 0.0
    before: list[tuple[float, int]] = field(default_factory=list)
    """Latencies, each with the calls that were in flight."""
    during: list[float] = field(default_factory=list)

    def extend(self, call: PacedCall) -> None:
        self.gives_up_at = max(self.gives_up_at, call.sent_at + 4 * call.latency + 1)

    def add(self, call: PacedCall) -> bool:
        """Note an answer. Returns whether there are enough."""
        self.extend(call)
        if call.number > self.last_before:
            self.during.append(call.latency)
        elif call.number > self.last_before - 2 * self.samples and len(self.before) < self.samples:
            self.before.append((call.latency, call.others + 1))
        return len(self.during) >= self.samples


class ServerQueueLimit:
    """Keeps a server that queues rather than refuses busy, without piling work on it.

    Each reply proves some parallelism: by the earlier calls that it overtook, or by being about as quick
    as the quickest although others were in flight. The limit is a few times the most that was proved.
    Replies that prove little have either queued or had more to do. A queue never slows the rate of replies,
    so the limit rises when that falls; and it is lowered only once a `_Drain` has shown a queue.
    """

    def __init__(self, timeout: float, calls: int | None, rate: Callable[[PacedCall], float]) -> None:
        """`rate` gives the calls like this one that known quotas allow a second, or 0."""
        self._timeout, self._calls, self._rate = timeout, calls or 0, rate
        # Before any reply, all of these may be queueing, and time out. Only a long run can afford many.
        self.limit = max(8.0, min(timeout / 2, 300), min(self._calls / 12, 4 * timeout, 4096))
        self.quickest = math.inf
        self.is_found = False
        """Whether the server was last seen to queue."""
        self.stretch = 1.0
        """How many times longer calls have been seen to take, for waiting behind our other calls."""
        self._drain: _Drain | None = None
        self._proved = 0.0
        self._best_rate = 0.0  # replies a second, over the life of one call
        self._next_drain = math.inf
        self._rounds_between_drains = _FIRST_ROUNDS

    def answered(self, call: PacedCall, finished: int, sent: int) -> None:
        latency, in_flight, served = call.latency + 1e-6, call.others + 1, finished - call.finished
        if latency < self.quickest:
            if self.quickest == math.inf:
                stated = _HEADROOM * min(self._rate(call) * latency, 5000)
                self.limit = max(_MIN_LIMIT, min(self._timeout / 4 / latency, 64), stated)
            self.quickest = latency
        if served > self._best_rate * latency and served >= _ENOUGH_REPLIES:
            self._best_rate = served / latency
        if in_flight > self._proved or self._drain or self.is_found:  # Otherwise it can prove nothing new.
            self._weigh(call, served, finished, sent)

    def _weigh(self, call: PacedCall, served: int, finished: int, sent: int) -> None:
        latency, in_flight = call.latency + 1e-6, call.others + 1
        if in_flight > 2 * self._proved > 0 and self.quickest > QUICK_REPLY_S:
            self.stretch = max(self.stretch, min(in_flight / self._proved, _MAX_STRETCH))
        if self._drain:
            if self._drain.add(call):
                self._conclude(self._drain, sent)
            return
        by_speed = in_flight * (self.quickest + _HARMLESS_QUEUE) / (latency + _HARMLESS_QUEUE)
        proved = max(in_flight - served, by_speed)
        if self.is_found:
            # One at a time, since calls sent in a burst arrive in any order, which would pass for more proof.
            self.limit += _HEADROOM * proved > self.limit
            if call.number > self._next_drain:
                self._start_drain(call, sent, sent - finished)
            return
        is_safe = latency < self._timeout / 16
        if is_safe and 0 < self._rate(call) * latency <= 2 * in_flight:
            proved = in_flight  # Replies keep up with a known quota, some of which a drain would waste.
        if proved > self._proved:
            self._proved, self._next_drain = proved, math.inf
            self.limit = max(self.limit, _HEADROOM * proved)
        if in_flight > 2 * self._proved:
            self._explain(call, served, sent, sent - finished)

    def _explain(self, call: PacedCall, served: int, sent: int, in_flight: int) -> None:
        """Act on a reply that proved little: raise the limit if the work is slower, or else look for a queue."""
        # In a queue, this call waited for no longer than the others took at the best rate seen.
        slowdown = (call.latency - self.quickest) * self._best_rate / max(served, _ENOUGH_REPLIES)
        is_small = self._proved < _FEW_SLOTS and self.quickest > QUICK_REPLY_S
        is_early = sent < self._calls / 4  # A drain now costs less than it would on slower work.
        if slowdown > (2 if is_early else 1.2) and not is_small and call.latency > 2 * QUICK_REPLY_S:
            wanted = call.others * min(slowdown**4, self._timeout / 8 / call.latency)
            if wanted > self.limit:
                self.limit, self._next_drain = wanted, sent + wanted / 2
        if self._next_drain == math.inf:
            self._next_drain = 0 if is_small or is_early else sent + self.limit / 2
        if call.number > self._next_drain and not sent <= self._calls <= sent + self.limit:
            self._start_drain(call, sent, in_flight)

    def _start_drain(self, call: PacedCall, sent: int, in_flight: int) -> None:
        if in_flight > self.limit / 2:  # Otherwise the limit holds nothing back.
            depth = max(1, min(in_flight / 4, self._proved))
            self._drain, self.limit = _Drain(sent, min(8, max(3, int(depth))), self.limit), depth
            self._drain.extend(call)

    def patience(self, now: float) -> float:
        """Seconds until a drain that gets no replies is given up, since calls that hang would stall it."""
        if (drain := self._drain) and now >= drain.gives_up_at:
            self._drain, self.limit = None, drain.limit_before
            self._next_drain = drain.last_before + self.limit
        return self._drain.gives_up_at - now if self._drain else math.inf

    def _conclude(self, drain: _Drain, sent: int) -> None:
        self._drain, self._best_rate = None, 0
        if drain.before:
            latency, in_flight = sorted(drain.before)[len(drain.before) // 2]
            drained = sorted(drain.during)[len(drain.during) // 2]
            share = min(1, (drained + _HARMLESS_QUEUE) / (latency + _HARMLESS_QUEUE))
            if self.is_found and in_flight < 2 * _FEW_SLOTS:  # So few replies are too noisy to overturn that.
                share = min(share, 0.5)
            self.is_found = share < _QUEUED_BELOW
            self._proved = max(self.limit, in_flight * share)
        self.limit = max(_MIN_LIMIT, _HEADROOM * self._proved)
        if self.is_found:
            self._next_drain = sent + self._rounds_between_drains * max(8, self.limit)
            self._rounds_between_drains = min(2 * self._rounds_between_drains, _MOST_ROUNDS)
            return
        self._next_drain, self._rounds_between_drains = math.inf, _FIRST_ROUNDS
        self.quickest = min(drain.during) + 1e-6
        if self._proved >= 2 * _FEW_SLOTS and self.quickest > QUICK_REPLY_S:
            # The work is getting slower, so replies will go on proving little.
            self.limit = max(self.limit, self._proved * min(self._proved, self._timeout / 4 / self.quickest))
            self.stretch = 1

    def timed_out(self, call: PacedCall, finished: int) -> None:
        served = finished - call.finished
        if served <= call.others:  # it may never have reached the head of the queue
            self.limit, self._drain = max(2, min(self.limit, (call.others + 1) / 4)), None
            self._proved = min(self._proved, self.limit / _HEADROOM)
