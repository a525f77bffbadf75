"""Finds a limit that the server does not state, from its refusals alone."""

import math
from collections import deque
from dataclasses import dataclass

from evalmill_pipeline.ratelimit.quotas import MINUTE
from evalmill_pipeline.ratelimit.tickets import Ticket

_MARK_GAP = 0.05
_DEPTHS = (1.0, 10.0, MINUTE)
"""Seconds of quota that servers let be spent at once."""
_USUAL_LEAST = 0.97
"""Requests a second. Few quotas are below 60 a minute, so a lower guess needs proof."""
_CYCLE = 70
"""Requests to get through for each one that is refused in looking for more room."""
_FIT, _LOOSE_FIT = 1.15, 1.4
"""Requests differ in size and in travel time, so a bucket need only fit within these factors."""
_QUIET = 1.03
_SLOWEST_TRIP = 0.6
"""A refusal that took longer was held up on the way, and says nothing of the next."""
_LONGEST_PAUSE = 8.0
_DEAF_SECONDS = 10.0


@dataclass
class Collision:
    """One meeting with the limit: a refusal, and those of all requests sent before it came back."""

    sent: int
    heard_at: float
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
        """By then, whatever has not been refused was admitted."""
        return self.heard_at + 1.5 * self.round_trip


class Prober:
    """A server refuses either beyond some number in flight, or beyond some rate.

    Collisions that all come at one level of concurrency mean slots; any others mean a rate. The first is
    taken for slots, since that guess is the quicker to prove wrong. Nothing is sent or concluded until all
    of a collision's refusals are back, since until then they look like calls at work.
    """

    def __init__(self) -> None:
        self.slots = math.inf
        self.pace: Pace | None = None
        self.collision: Collision | None = None
        """One that is not yet weighed."""
        self.next_mark = -math.inf
        self._history = History()
        self._last = Collision(0, -math.inf)
        self._level = 0
        self._agreeing = 0  # earlier collisions that came at that level too
        self._busiest = -1.0  # calls at work beside one that was admitted, since the last collision
        self._excused = False
        self._fruitless = 0
        self._next_try = (0.0, 0.0, 0)
        self._marked_at = -math.inf
        self._hasty, self._patience = 0, 8
        self._deaf_until, self._unheard = -math.inf, 0

    def mark(self, now: float, admitted: int) -> None:
        self._history.marks.append((now, admitted))
        self._marked_at, self.next_mark = now, now + _MARK_GAP

    def answered(self, ticket: Ticket) -> None:
        if ticket.others > self._busiest and ticket.number > self._last.sent and not self.collision:
            at_work = 1 - self._last.round_trip / (ticket.latency + 1e-6)  # the rest is on the wire
            self._busiest = max(self._busiest, ticket.others * at_work)

    @property
    def is_sure_of_slots(self) -> bool:
        return self.slots < math.inf and self._agreeing > 0

    def slots_delay(self, now: float, admitted: int) -> float:
        """Seconds until it is worth trying for more slots, which then lifts the limit."""
        soonest, latest, enough = self._next_try
        if admitted - self._last.admitted < 8:  # after a quiet second, a rate cannot be the cause
            latest = max(latest, self._marked_at + _QUIET)
        delay = (soonest if admitted >= enough else latest) - now
        if delay <= 0:
            self.slots = math.inf
        return delay

    def refused(self, ticket: Ticket, now: float, sent: int, admitted: int, wait: float) -> float:
        """Note a refusal. Returns seconds for this call alone to stand aside."""
        if now < self._deaf_until and self._stays_deaf(admitted):
            return min(_LONGEST_PAUSE, 0.05 * (1 << min(ticket.refusals, 10)))
        if ticket.number <= self._last.sent:  # a straggler, which was counted as admitted and at work
            self._history.discount()
            self._level, self.slots = max(1, self._level - 1), max(1, self.slots - 1)
            return 0
        hit = self.collision = self.collision or Collision(sent, now)
        hit.size += 1
        hit.answers = min(hit.answers, ticket.admitted - ticket.others)
        hit.at, hit.number = max(hit.at, ticket.sent_at), max(hit.number, ticket.number)
        hit.round_trip = min(_SLOWEST_TRIP, max(hit.round_trip, now - ticket.sent_at))
        hit.wait = max(hit.wait, wait)
        return 0

    def count(self, in_flight: int, sent: int, admitted: int) -> None:
        """The totals just after a refusal."""
        if hit := self.collision:
            hit.admitted = max(0, admitted - (sent - hit.number))
            hit.most = admitted - hit.answers
            # About as many as came back meanwhile had already ended, and were on their way.
            hit.fewest = max(0, in_flight - max(0, hit.most - in_flight - 1))

    def weigh(self, hit: Collision, now: float, latency: float) -> None:
        progress = hit.admitted - self._last.admitted
        if self.pace and progress > 0:
            self._hasty = self._hasty + 1 if progress < _CYCLE / 5 else max(0, self._hasty - 1)
        self._fruitless = self._fruitless + 1 if progress <= 0 and self._last.sent else 0
        if self._hasty >= self._patience:
            # Slowing down has not helped, so these refusals are not about our pace.
            self._deaf_until, self._unheard, self._hasty = now + _DEAF_SECONDS, 0, self._patience
            self.slots, self.pace, self._history = math.inf, None, History()
        elif self._means_slots(hit, progress, latency):
            self.slots, self.pace = self._level, None
            soonest = max(_QUIET, 10 * hit.wait * bool(self._agreeing))
            # A rate too low to show in a quiet second could still pass for a few slots, but not for many.
            may_be_rate = self._agreeing == 1 and self._level < 4
            latest = max(soonest, 15 if may_be_rate else 5 * MINUTE * bool(self._agreeing))
            self._next_try = (hit.at + soonest, hit.at + latest, hit.admitted + _CYCLE * hit.size)
        else:
            self.slots, self.pace = math.inf, self._pace_after(hit)
        self._history.empty.append((hit.at, hit.admitted))
        self._last, self.collision, self._busiest = hit, None, -1

    def _means_slots(self, hit: Collision, progress: int, latency: float) -> bool:
        """Compare its level with the last collision's, and keep the result for the next."""
        level, agreeing, excused = self._level, self._agreeing, self._excused
        self._level, self._agreeing, self._excused = hit.fewest, 0, False
        blur = hit.most - hit.fewest
        if not self._last.sent:
            return hit.fewest > 0
        if self.slots < math.inf:
            # Refused within the limit: once may be a miscount, but soon again it is not slots.
            excusable = progress > _CYCLE or (not excused and (agreeing or progress > level))
            if not (excusable and hit.most >= level > 1):
                return False
            self._level, self._agreeing, self._excused = max(1, level - hit.size), agreeing, True
            return True
        if blur > max(2, hit.fewest):  # so many came and went that their number says little
            if self.pace or agreeing < 2:
                return False
            self._level, self._agreeing = level, agreeing - 1
            return True
        on_the_wire = round(level * min(0.25, 3 * hit.round_trip / (latency + 1e-6)))
        slack = max(on_the_wire, 1 + level / 20 if agreeing and not self.pace else 0)
        agrees = hit.most >= max(1, level - slack) and hit.fewest <= self._last.most + slack
        if not agrees or self._busiest > hit.most + blur - 0.5:
            return not self.pace and agreeing > 0 and hit.fewest > level  # it has been given more
        self._level, self._agreeing = min(max(level, hit.fewest, 1), hit.most), min(agreeing + 1, 4)
        return not self.pace or agreeing > 0 or (level >= 4 and progress > _CYCLE / 2)

    def _pace_after(self, hit: Collision) -> "Pace":
        low, high = self._history.bounds(hit.at, hit.admitted, blur=hit.round_trip / 4)
        if not self._history.empty:  # it rests on a guess at the bucket's size, so a wrong one must be cheap
            low = min(low, 2 / (hit.round_trip + 1e-6))
        if self._fruitless or self._history.age(hit.at) < 10:  # pauses back off, so the pace need not
            low = max(low, min(_USUAL_LEAST, self.pace.low if self.pace and self._fruitless else math.inf))
        if not hit.admitted:  # nothing has been learnt
            high = 100 * low
        elif self._fruitless:
            high = max(high, 1.25 * low)
        if self.pace:
            pause = min(_LONGEST_PAUSE, ((1 << min(self._fruitless, 20)) - 1) / low)
        else:  # A deep bucket looks like a high rate. A quiet second tells them apart with one refusal.
            pause = _QUIET if low > 3 and self._history.age(hit.at) < 1 else 0
        return Pace(low, high, hit, pause)

    def _stays_deaf(self, admitted: int) -> bool:
        """It hears again once most requests are refused."""
        self._unheard += 1
        if self._unheard < max(8, admitted - self._last.admitted):
            return True
        self._deaf_until = -math.inf
        self._hasty, self._patience = 0, 2 * self._patience
        return False


class History:
    """How many requests had been admitted at each time, and what rates a token bucket could then have."""

    def __init__(self) -> None:
        self.marks: deque[tuple[float, int]] = deque(maxlen=int(MINUTE / _MARK_GAP))
        """Just before a request was sent."""
        self.empty: deque[tuple[float, int]] = deque(maxlen=6)
        """At each collision."""

    def age(self, now: float) -> float:
        return now - self.empty[0][0] if self.empty else 0

    def discount(self) -> None:
        """A request that was counted at the last collision has been refused after all."""
        if self.empty:
            at, admitted = self.empty.pop()
            self.empty.append((at, admitted - 1))

    def bounds(self, now: float, admitted: int, blur: float) -> tuple[float, float]:
        """For the smallest bucket that fits. If none does, the quota has changed, and the past is dropped."""
        while True:
            for depth in _DEPTHS:
                low, high = self._bounds(now, admitted, depth, blur)
                if low <= (_LOOSE_FIT if depth == MINUTE else _FIT) * high:
                    return min(low, high), max(low, high)
            if not self._forget_oldest():
                return high, high

    def _bounds(self, now: float, admitted: int, depth: float, blur: float) -> tuple[float, float]:
        """The bucket is empty now, as at each collision. In between it was at most full."""
        marks = [(at, admitted - before) for at, before in self.marks if at <= now]
        last = max((at for at, count in marks[-4:] if count == 1), default=now)
        low = max((count / (last - at + depth + blur) for at, count in marks if at <= last), default=0)
        if_full = [(at, (count + 1) / (now - at + depth)) for at, count in marks]
        high = max((rate for _, rate in if_full), default=_USUAL_LEAST)
        highs = []
        for then, before in self.empty:
            count, seconds = admitted - before, max(now - then, 1e-3)
            low = max(low, (count - 1) / (seconds + blur))
            since = max((rate for at, rate in if_full if at > then), default=0)
            highs.append(max(since, (max(count, 0) + 1) / max(seconds - blur, seconds / 2)))
        return max(low, 1 / MINUTE), max(min(highs, default=high), 1 / MINUTE)

    def _forget_oldest(self) -> bool:
        if self.empty and self.marks and self.marks[0][0] < self.empty[0][0]:
            while self.marks and self.marks[0][0] < self.empty[0][0]:
                self.marks.popleft()
        elif len(self.empty) > 1:
            self.empty.popleft()
        else:
            return False
        return True


class Pace:
    """Starts just under a rate known to be allowed, creeps up to the most it may be, then speeds up."""

    def __init__(self, low: float, high: float, hit: Collision, pause: float) -> None:
        is_sure = high < 1.2 * low
        self.low, self._high = low, low if is_sure else high
        self._start = self.rate = low * (0.94 if is_sure else 1)
        self._requests = _CYCLE * (1 + min(hit.size, 20)) / 2 if is_sure else _CYCLE / 7
        self._seconds = max(2.0, 5 * hit.wait) if is_sure else max(0.5, 10 * hit.round_trip)
        self._doubling = max(0.1, 3 * hit.round_trip)
        self._began = self._at = self._taken_at = hit.heard_at + hit.wait
        self._level = 1.0 if hit.wait else -pause * self.rate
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
        # Its news is a round trip old, so the rate must not run far ahead in that time.
        self.rate = min(planned, self.rate * (1 + max(0, now - self._taken_at) / self._doubling))
        self._taken_at = now
