"""Finds a limit that the server does not state, from its refusals alone."""

import math
from collections import deque
from dataclasses import dataclass

from evalmill_pipeline.ratelimit.calls import PacedCall
from evalmill_pipeline.ratelimit.quotas import MINUTE

_SAMPLE_GAP = 0.05
_BUCKET_SECONDS = (1.0, 10.0, MINUTE)
"""Seconds of quota that servers let be spent at once."""
_USUAL_MIN_RATE = 0.97
"""The lowest rate guessed without proof, in requests a second: few quotas are below 60 a minute."""
_CYCLE = 70
"""Requests to get through for each one that is refused in looking for more room."""
_FIT, _LOOSE_FIT = 1.15, 1.4
"""Requests differ in size and in travel time, so a bucket need only fit within these factors."""
_QUIET_SECONDS = 1.03
_MAX_ROUND_TRIP = 0.6
"""Seconds beyond which a refusal was held up on the way, and says nothing of the next."""
_MAX_PAUSE = 8.0
_IGNORE_SECONDS = 10.0


@dataclass
class RefusalBurst:
    """A refusal, and those of all requests that were sent before it came back."""

    sent: int
    received_at: float
    answers: int = 1 << 62
    """Calls that had come back unrefused when the first of the refused was sent."""
    size: int = 0
    at: float = -math.inf
    number: int = 0
    """When the last of the refused was sent, and its number."""
    round_trip: float = 0.0
    wait: float = 0.0
    admitted: int = 0
    """Requests admitted until `at`."""
    fewest: int = 0
    most: int = 0
    """Calls that the server can have been working on."""

    @property
    def over_at(self) -> float:
        """The time by which any request that has not been refused must have been admitted."""
        return self.received_at + 1.5 * self.round_trip


class LimitDiscovery:
    """Infers whether a server limits calls in flight (`slots`) or their rate (`pace`), and at what level.

    Bursts of refusals that all come at one concurrency mean slots; any others mean a rate. The first is taken
    for slots, since that guess is the quicker to disprove. Nothing is sent or concluded until all of a burst's
    refusals are back, since until then they look like calls at work.
    """

    def __init__(self) -> None:
        self.slots = math.inf
        self.pace: RateEstimate | None = None
        self.burst: RefusalBurst | None = None
        """The burst under way, from which nothing has been concluded yet."""
        self.next_sample = -math.inf
        self._history = AdmissionHistory()
        self._last = RefusalBurst(0, -math.inf)
        self._level = 0
        self._agreeing = 0  # earlier bursts that came at that level too
        self._busiest = -1.0  # calls at work beside one that was admitted, since the last burst
        self._miscounted = False
        self._stalled_bursts = 0  # in a row, with nothing admitted between them
        self._next_try = (0.0, 0.0, 0)  # for more slots: the soonest time, the latest, and the count to reach
        self._sampled_at = -math.inf
        self._early_bursts, self._max_early_bursts = 0, 8  # those that came well before `_CYCLE` requests
        self._ignore_until, self._ignored = -math.inf, 0

    def sample(self, now: float, admitted: int) -> None:
        self._history.samples.append((now, admitted))
        self._sampled_at, self.next_sample = now, now + _SAMPLE_GAP

    def answered(self, call: PacedCall) -> None:
        if call.others > self._busiest and call.number > self._last.sent and not self.burst:
            at_work = 1 - self._last.round_trip / (call.latency + 1e-6)  # the rest is on the wire
            self._busiest = max(self._busiest, call.others * at_work)

    @property
    def is_sure_of_slots(self) -> bool:
        return self.slots < math.inf and self._agreeing > 0

    def slots_delay(self, now: float, admitted: int) -> float:
        """Seconds until it is worth trying for more slots, which then lifts the limit."""
        soonest, latest, enough = self._next_try
        if admitted - self._last.admitted < 8:  # after a quiet second, a rate cannot be the cause
            latest = max(latest, self._sampled_at + _QUIET_SECONDS)
        delay = (soonest if admitted >= enough else latest) - now
        if delay <= 0:
            self.slots = math.inf
        return delay

    def refused(self, call: PacedCall, now: float, sent: int, admitted: int, wait: float) -> float:
        """Note a refusal. Returns seconds for this call alone to stand aside."""
        if now < self._ignore_until and self._keeps_ignoring(admitted):
            return min(_MAX_PAUSE, 0.05 * (1 << min(call.refusals, 10)))
        if call.number <= self._last.sent:  # a straggler, which was counted as admitted and at work
            self._history.discount()
            self._level, self.slots = max(1, self._level - 1), max(1, self.slots - 1)
            return 0
        burst = self.burst = self.burst or RefusalBurst(sent, now)
        burst.size += 1
        burst.answers = min(burst.answers, call.admitted - call.others)
        burst.at, burst.number = max(burst.at, call.sent_at), max(burst.number, call.number)
        burst.round_trip = min(_MAX_ROUND_TRIP, max(burst.round_trip, now - call.sent_at))
        burst.wait = max(burst.wait, wait)
        return 0

    def count(self, in_flight: int, sent: int, admitted: int) -> None:
        """Note the totals just after a refusal."""
        if burst := self.burst:
            burst.admitted = max(0, admitted - (sent - burst.number))
            burst.most = admitted - burst.answers
            # About as many as came back meanwhile had already ended, and were on their way.
            burst.fewest = max(0, in_flight - max(0, burst.most - in_flight - 1))

    def conclude(self, burst: RefusalBurst, now: float, latency: float) -> None:
        """Set `slots` or `pace` from a burst that is over."""
        progress = burst.admitted - self._last.admitted
        if self.pace and progress > 0:
            self._early_bursts = max(0, self._early_bursts + (1 if progress < _CYCLE / 5 else -1))
        self._stalled_bursts = self._stalled_bursts + 1 if progress <= 0 and self._last.sent else 0
        if self._early_bursts >= self._max_early_bursts:
            # Slowing down has not helped, so these refusals are not about our pace.
            self._ignore_until, self._ignored = now + _IGNORE_SECONDS, 0
            self._early_bursts = self._max_early_bursts
            self.slots, self.pace, self._history = math.inf, None, AdmissionHistory()
        elif self._means_slots(burst, progress, latency):
            self.slots, self.pace = self._level, None
            soonest = max(_QUIET_SECONDS, 10 * burst.wait * bool(self._agreeing))
            # A rate too low to show in a quiet second could still pass for a few slots, but not for many.
            may_be_rate = self._agreeing == 1 and self._level < 4
            latest = max(soonest, 15 if may_be_rate else 5 * MINUTE * bool(self._agreeing))
            self._next_try = (burst.at + soonest, burst.at + latest, burst.admitted + _CYCLE * burst.size)
        else:
            self.slots, self.pace = math.inf, self._pace_after(burst)
        self._history.empty.append((burst.at, burst.admitted))
        self._last, self.burst, self._busiest = burst, None, -1

    def _means_slots(self, burst: RefusalBurst, progress: int, latency: float) -> bool:
        """Whether the burst came at the same concurrency as the last. Keeps that level for the next."""
        level, agreeing, miscounted = self._level, self._agreeing, self._miscounted
        self._level, self._agreeing, self._miscounted = burst.fewest, 0, False
        uncertainty = burst.most - burst.fewest
        if not self._last.sent:
            return burst.fewest > 0
        if self.slots < math.inf:
            # Refused within the limit: once may be a miscount, but soon again it is not slots.
            may_be_miscount = progress > _CYCLE or (not miscounted and (agreeing or progress > level))
            if not (may_be_miscount and burst.most >= level > 1):
                return False
            self._level, self._agreeing, self._miscounted = max(1, level - burst.size), agreeing, True
            return True
        if uncertainty > max(2, burst.fewest):  # so many came and went that their number says little
            if self.pace or agreeing < 2:
                return False
            self._level, self._agreeing = level, agreeing - 1
            return True
        on_the_wire = round(level * min(0.25, 3 * burst.round_trip / (latency + 1e-6)))
        slack = max(on_the_wire, 1 + level / 20 if agreeing and not self.pace else 0)
        agrees = burst.most >= max(1, level - slack) and burst.fewest <= self._last.most + slack
        if not agrees or self._busiest > burst.most + uncertainty - 0.5:
            return not self.pace and agreeing > 0 and burst.fewest > level  # it has been given more
        self._level, self._agreeing = min(max(level, burst.fewest, 1), burst.most), min(agreeing + 1, 4)
        return not self.pace or agreeing > 0 or (level >= 4 and progress > _CYCLE / 2)

    def _pace_after(self, burst: RefusalBurst) -> "RateEstimate":
        low, high = self._history.bounds(burst.at, burst.admitted, jitter=burst.round_trip / 4)
        if not self._history.empty:  # it rests on a guess at the bucket's size, so a wrong one must be cheap
            low = min(low, 2 / (burst.round_trip + 1e-6))
        if self._stalled_bursts or self._history.age(burst.at) < 10:  # pauses back off, so the pace need not
            earlier = self.pace.low if self.pace and self._stalled_bursts else math.inf
            low = max(low, min(_USUAL_MIN_RATE, earlier))
        if not burst.admitted:  # nothing has been learnt
            high = 100 * low
        elif self._stalled_bursts:
            high = max(high, 1.25 * low)
        if self.pace:
            pause = min(_MAX_PAUSE, ((1 << min(self._stalled_bursts, 20)) - 1) / low)
        else:  # A deep bucket looks like a high rate. A quiet second tells them apart with one refusal.
            pause = _QUIET_SECONDS if low > 3 and self._history.age(burst.at) < 1 else 0
        return RateEstimate(low, high, burst, pause)

    def _keeps_ignoring(self, admitted: int) -> bool:
        """Whether to ignore this refusal too. Refusals count again once most requests are refused."""
        self._ignored += 1
        if self._ignored < max(8, admitted - self._last.admitted):
            return True
        self._ignore_until = -math.inf
        self._early_bursts, self._max_early_bursts = 0, 2 * self._max_early_bursts
        return False


class AdmissionHistory:
    """How many requests had been admitted at each time, and what rates a token bucket could then have."""

    def __init__(self) -> None:
        self.samples: deque[tuple[float, int]] = deque(maxlen=int(MINUTE / _SAMPLE_GAP))
        """The time and the count of admitted requests, just before a request was sent."""
        self.empty: deque[tuple[float, int]] = deque(maxlen=6)
        """The same at each burst of refusals, when the bucket was empty."""

    def age(self, now: float) -> float:
        return now - self.empty[0][0] if self.empty else 0

    def discount(self) -> None:
        """Take back a request that the last burst counted as admitted, and that was refused after all."""
        if self.empty:
            at, admitted = self.empty.pop()
            self.empty.append((at, admitted - 1))

    def bounds(self, now: float, admitted: int, jitter: float) -> tuple[float, float]:
        """The lowest and highest rate, for the smallest bucket that fits.

        If none fits, the quota has changed, and the oldest history is dropped.
        """
        while True:
            for depth in _BUCKET_SECONDS:
                low, high = self._bounds(now, admitted, depth, jitter)
                if low <= (_LOOSE_FIT if depth == MINUTE else _FIT) * high:
                    return min(low, high), max(low, high)
            if not self._forget_oldest():
                return high, high

    def _bounds(self, now: float, admitted: int, depth: float, jitter: float) -> tuple[float, float]:
        """The rates for a bucket of `depth` seconds that is empty now and at each burst, and never overfull."""
        samples = [(at, admitted - before) for at, before in self.samples if at <= now]
        last = max((at for at, count in samples[-4:] if count == 1), default=now)
        low = max((count / (last - at + depth + jitter) for at, count in samples if at <= last), default=0)
        if_full = [(at, (count + 1) / (now - at + depth)) for at, count in samples]
        high = max((rate for _, rate in if_full), default=_USUAL_MIN_RATE)
        highs = []
        for then, before in self.empty:
            count, seconds = admitted - before, max(now - then, 1e-3)
            low = max(low, (count - 1) / (seconds + jitter))
            since = max((rate for at, rate in if_full if at > then), default=0)
            highs.append(max(since, (max(count, 0) + 1) / max(seconds - jitter, seconds / 2)))
        return max(low, 1 / MINUTE), max(min(highs, default=high), 1 / MINUTE)

    def _forget_oldest(self) -> bool:
        if self.empty and self.samples and self.samples[0][0] < self.empty[0][0]:
            while self.samples and self.samples[0][0] < self.empty[0][0]:
                self.samples.popleft()
        elif len(self.empty) > 1:
            self.empty.popleft()
        else:
            return False
        return True


class RateEstimate:
    """A sending rate that starts just under `low`, creeps up to `high`, and then grows ever faster."""

    def __init__(self, low: float, high: float, burst: RefusalBurst, pause: float) -> None:
        is_sure = high < 1.2 * low
        self.low, self._high = low, low if is_sure else high
        self._start = self.rate = low * (0.94 if is_sure else 1)
        self._requests = _CYCLE * (1 + min(burst.size, 20)) / 2 if is_sure else _CYCLE / 7
        self._seconds = max(2.0, 5 * burst.wait) if is_sure else max(0.5, 10 * burst.round_trip)
        self._doubling = max(0.1, 3 * burst.round_trip)
        self._began = self._at = self._taken_at = burst.received_at + burst.wait
        self._level = 1.0 if burst.wait else -pause * self.rate
        self._sent = 0

    def delay(self, now: float) -> float:
        self._level = min(max(1.01, self.rate / 2), self._level + (now - self._at) * self.rate)
        self._at = now
        return (1 - self._level) / self.rate

    def take(self, now: float) -> None:
        self._level -= 1
        self._sent += 1
        progress = min(self._sent / self._requests, max(0, now - self._began) / self._seconds, 100)
        beyond = max(0.0, progress - 1)
        planned = (self._start + (self._high - self._start) * progress) * (1 + 0.5 * beyond**3)
        # A refusal takes a round trip to arrive, so the rate must not run far ahead in that time.
        self.rate = min(planned, self.rate * (1 + max(0, now - self._taken_at) / self._doubling))
        self._taken_at = now
