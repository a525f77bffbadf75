"""How many calls to keep in flight when nobody has said, and how fast to get there."""

import math
from collections.abc import Sequence

from evalmill_pipeline.ratelimit.calls import PacedCall

_GENTLE_RAMP, _STEEP_RAMP = (25.0, 5.0), (500.0, 300.0)
"""Calls added a second, and more for each one in flight."""
_HEADROOM = 3
_MIN_LIMIT = 4
_MAX_STRETCH = 10
_HARMLESS_QUEUE = 0.005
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


class ServerQueueLimit:
    """Keeps a server that queues rather than refuses busy, without piling work on it.

    Each reply proves some parallelism: by the earlier calls that it overtook, or by being about as quick
    as the quickest although others were in flight. The limit is a few times the most that was proved lately.
    """

    def __init__(self, timeout: float, calls: int | None) -> None:
        self._timeout = timeout
        # Before any reply, all of these may be queueing, and time out. Only a long run can afford many.
        self.limit = max(8.0, min(timeout / 2, 300), min((calls or 0) / 12, 4 * timeout, 4096))
        self.quickest = math.inf
        self.stretch = 1.0
        """How many times longer calls have been seen to take, for waiting behind our other calls."""
        self._min_limit: float = _MIN_LIMIT
        self._round_ends = 0
        self._proved = self._most_proved = self._peak = 0.0
        self._round_quickest = math.inf

    def answered(self, call: PacedCall, finished: int, sent: int, rate: float) -> None:
        latency, in_flight = call.latency + 1e-6, call.others + 1
        if latency < self._round_quickest:
            if self.quickest == math.inf:
                self.limit = max(
                    _MIN_LIMIT, min(self._timeout / 4 / latency, 64), _HEADROOM * min(rate * latency, 5000)
                )
            self._round_quickest = latency
            self.quickest = min(self.quickest, latency)
        proved: float = in_flight - (finished - call.finished)
        by_speed = in_flight * (self.quickest + _HARMLESS_QUEUE) / (latency + _HARMLESS_QUEUE)
        if by_speed > proved:
            proved = by_speed
        if proved > self._proved:
            self._proved, self._most_proved = proved, max(proved, self._most_proved)
            self.limit = max(self.limit, _HEADROOM * proved)
        if in_flight > self._peak:
            self._peak = in_flight
            if in_flight > 2 * self._most_proved and self.quickest > QUICK_REPLY_S:
                self.stretch = max(self.stretch, min(in_flight / self._most_proved, _MAX_STRETCH))
        if call.number > self._round_ends:
            self._end_round(sent)

    def _end_round(self, sent: int) -> None:
        if self._peak > _HEADROOM * self._proved + 1:
            self.limit = max(self._min_limit, self.limit / 2, _HEADROOM * self._proved)
        if self._round_quickest > 1.5 * self._peak * (self.quickest + _HARMLESS_QUEUE):
            self.quickest = self._round_quickest  # no queue explains it: the work itself has become slower
        self._round_ends = sent + max(16, int(self._peak))
        self._proved = self._peak = 0.0
        self._round_quickest = math.inf

    def allow(self, rate: float) -> None:
        """Keep the limit above a second's worth of a stated quota, which cannot be a backlog."""
        self._min_limit = max(_MIN_LIMIT, min(rate, 1000))

    def timed_out(self, call: PacedCall, finished: int) -> None:
        served = finished - call.finished
        if served <= call.others:  # it may never have reached the head of the queue
            self.limit = max(2, min(self.limit, (call.others + 1) / 4))
