"""Finds a limit that the server does not state, from its refusals alone."""

import math
from collections import deque
from typing import NamedTuple

from evalmill_pipeline.quotas import MINUTE
from evalmill_pipeline.tickets import Ticket

_MARK_GAP = 0.05
_USUAL_LEAST = 0.97
"""Requests a second. Few quotas are below 60 a minute, so a lower guess needs proof."""
_CYCLE = 70
"""Requests to get through for each one that is refused in looking for more room."""
_QUIET = 1.03
_LONGEST_PAUSE = 8.0
_DEAF_SECONDS = 10.0


class Refusal(NamedTuple):
    ticket: Ticket
    at: float
    sent: int
    admitted: int
    """Sent and not refused so far, some of which will be."""
    fewest: int
    most: int
    """Other calls that the server can have been working on."""
    blur: float
    """How many of those may have ended while the refusal travelled."""
    wait: float | None


class Belief(NamedTuple):
    """What the refusals so far point to."""

    is_slots: bool = False
    level: int = 0
    """The calls in flight at which the last refusals came."""
    agreeing: int = 0
    """Earlier refusals that came at that level too."""
    pace: "Pace | None" = None
    depth: float = 1.0
    """Seconds of quota that the server is thought to let be spent at once."""
    surprises: int = 0
    fruitless: int = 0
    """Refusals in a row with nothing admitted between them."""


class Prober:
    """A server refuses either beyond some number in flight, or beyond some rate.

    Refusals that all come at one level of concurrency mean slots; any others mean a rate. The first is
    taken for slots, since that guess is the quicker to prove wrong. Requests sent before a refusal came
    back are one event with it.
    """

    def __init__(self) -> None:
        self.slots = math.inf
        self.pace: Pace | None = None
        self.busiest = -1
        """The most calls in flight beside one that was answered, since the last refusal."""
        self.next_mark = -math.inf
        self._marks: deque[tuple[float, int]] = deque(maxlen=int(MINUTE / _MARK_GAP))
        self._empty: deque[tuple[float, int]] = deque(maxlen=8)
        self._belief = self._earlier = Belief()
        self._event: Refusal | None = None
        self._event_size = self._event_busiest = 0
        self._was_trying = True
        self._next_try = (0.0, 0.0, 0)
        self._hasty, self._patience = 0, 8
        self._deaf_until, self._unheard, self._heard = -math.inf, 0, 0

    def mark(self, now: float, admitted: int) -> None:
        self._marks.append((now, admitted))
        self.next_mark = now + _MARK_GAP

    @property
    def is_unsure(self) -> bool:
        return self._belief.is_slots and not self._belief.agreeing

    def slots_delay(self, now: float, admitted: int) -> float:
        """Seconds until it is worth trying for more slots, which then lifts the limit."""
        soonest, latest, enough = self._next_try
        if admitted - self._empty[-1][1] < 8:  # after a quiet second, a rate cannot be the cause
            latest = max(latest, self._marks[-1][0] + _QUIET)
        delay = (soonest if admitted >= enough else latest) - now
        if delay <= 0:
            self.slots = math.inf
        return delay

    def refused(self, refusal: Refusal) -> float:
        """Learn from a refusal. Returns seconds for this call alone to stand aside."""
        if refusal.at < self._deaf_until and self._stays_deaf(refusal):
            return min(_LONGEST_PAUSE, 0.05 * (1 << min(refusal.ticket.refusals, 10)))
        event = self._event
        if event and refusal.ticket.number <= event.sent:
            self._empty.pop()
            self._event_size += 1
            event = event._replace(
                admitted=min(event.admitted, refusal.admitted - (refusal.sent - event.sent)),
                fewest=min(event.fewest, refusal.fewest),
                most=min(event.most, refusal.most),
            )
        else:
            event, self._earlier, self._event_size = refusal, self._belief, 1
            self._event_busiest, self.busiest = self.busiest, -1
            self._was_trying = self.slots == math.inf
            if self.pace and (progress := refusal.ticket.admitted - self._empty[-1][1]) > 0:
                self._hasty = self._hasty + 1 if progress < _CYCLE / 5 else max(0, self._hasty - 1)
        self._event = event
        self._adopt(self._weigh(event, self._earlier), event)
        self._empty.append((event.at, event.admitted))
        return 0

    def _adopt(self, belief: Belief, event: Refusal) -> None:
        if self._hasty >= self._patience:
            # Slowing down has not helped, so these refusals are not about our pace.
            self._deaf_until, self._unheard, self._heard = event.at + _DEAF_SECONDS, 0, event.admitted
            belief, self._hasty = Belief(), self._patience
        self._belief, self.pace = belief, belief.pace
        self.slots = belief.level if belief.is_slots else math.inf
        soonest = max(_QUIET, 10 * (event.wait or 0) * bool(belief.agreeing))
        latest = max(soonest, (_QUIET, 15, 2 * MINUTE)[min(belief.agreeing, 2)])
        self._next_try = (event.at + soonest, event.at + latest, event.admitted + _CYCLE * self._event_size)

    def _weigh(self, event: Refusal, before: Belief) -> Belief:
        fewest, level = event.fewest, before.level
        if fewest and not self._empty:
            return Belief(True, fewest)
        if before.is_slots and not self._was_trying:
            # Refused within the limit: once may be a miscount, but soon again it is not slots.
            progress = event.ticket.admitted - self._empty[-1][1]
            excusable = progress > _CYCLE or (progress > 0 and event.blur > 0.05 and not before.surprises)
            if excusable and level > 1 and fewest:
                return before._replace(level=min(level - 1, event.most), surprises=1)
            return self._as_rate(event, before)._replace(level=fewest)
        slack = level / 50 + (1 + event.blur if event.blur > 0.05 else 0)
        could_be_busy = fewest > 0 or (before.is_slots and event.ticket.others > 0)
        agrees = could_be_busy and fewest - slack <= level <= event.most + slack
        if not before.is_slots and self._event_busiest >= event.most + max(slack - 0.5, 0):
            agrees = False  # more than that have been at work at once
        if not agrees:
            if before.is_slots and before.agreeing and fewest > level:
                return Belief(True, fewest)
            return self._as_rate(event, before)._replace(level=fewest)
        belief = Belief(True) if before.is_slots or before.agreeing else self._as_rate(event, before)
        return belief._replace(level=min(max(level, fewest), event.most), agreeing=before.agreeing + 1)

    def _as_rate(self, event: Refusal, before: Belief) -> Belief:
        at, admitted, pace = event.ticket.sent_at, event.ticket.admitted, before.pace
        then, admitted_then = self._empty[-1] if self._empty else (at, admitted)
        progress, depth, surprises = admitted - admitted_then, before.depth, 0
        fruitless = before.fruitless + 1 if progress <= 0 and self._empty else 0
        if pace and pace.was_surprised():
            surprises = before.surprises + (depth > 1 and progress > 0)
            depth = min(MINUTE, max(2 * depth, admitted if fruitless or admitted > 0.8 * MINUTE else 0))
        elif pace and pace.was_far_too_slow():
            depth = 1.0
        low, high = self._bounds(at, admitted, depth)
        if pace and surprises >= 3 and progress > 0 and at > then:  # the quota has shrunk
            low = min(low, max(progress / (at - then), pace.low / 2))
            high = 1.25 * low
            self._forget(then)
        elif low < _USUAL_LEAST and (not self._empty or at - self._empty[0][0] < 10):
            low, high = _USUAL_LEAST, max(high, _USUAL_LEAST)
        elif pace and not pace.was_surprised():
            low = max(low, min(pace.low, high))
        if fruitless and pace:  # the pause backs off, so that the pace need not recover afterwards
            low = max(low, min(pace.low, _USUAL_LEAST))
        if not admitted:  # nothing has been learnt
            high = 100 * low
        elif fruitless or depth > before.depth:
            high = max(high, 1.25 * low)
        pause = min(_LONGEST_PAUSE, ((1 << min(fruitless, 20)) - 1) / low) if pace else 0
        pace = Pace(low, high, event, pause, self._event_size)
        return Belief(pace=pace, depth=depth, surprises=surprises, fruitless=fruitless)

    def _bounds(self, now: float, admitted: int, depth: float) -> tuple[float, float]:
        """The bucket is empty now. It was at most full at any earlier time, and empty at each refusal."""
        marks = [(at, admitted - before) for at, before in self._marks if at <= now]
        last = max((at for at, count in marks[-4:] if count == 1), default=now)
        low = max((count / (last - at + depth) for at, count in marks if at <= last), default=0)
        high = max(((count + 1) / (now - at + depth) for at, count in marks), default=0)
        for at, before in self._empty:
            if 0.2 < now - at < 2 * MINUTE:
                low = max(low, (admitted - before - 1) / (now - at))
        low = max(low, 1 / MINUTE)
        return low, max(low, high)

    def _forget(self, before: float) -> None:
        for history in (self._marks, self._empty):
            while len(history) > 1 and history[0][0] < before:
                history.popleft()

    def _stays_deaf(self, refusal: Refusal) -> bool:
        """It hears again once most requests are refused."""
        self._unheard += 1
        if self._unheard < max(8, refusal.admitted - self._heard):
            return True
        self._deaf_until = -math.inf
        self._hasty, self._patience = 0, 2 * self._patience
        self._forget(refusal.at - 1)
        return False


class Pace:
    """Starts just under a rate known to be allowed, creeps up to the most it may be, then speeds up."""

    def __init__(self, low: float, high: float, event: Refusal, pause: float, refused: int) -> None:
        is_sure = high < 1.2 * low
        self.low, self._high = low, low if is_sure else high
        self._start = self.rate = low * (0.94 if is_sure else 1)
        self._requests = _CYCLE * (1 + refused) / 2 if is_sure else _CYCLE / 7
        self._seconds = max(2.0, 5 * (event.wait or 0)) if is_sure else 0.5
        self._began = self._at = event.at
        self._level = -pause * self.rate if event.wait is None else 1.0
        self._sent = 0

    def delay(self, now: float) -> float:
        self._level = min(max(1.01, self.rate / 2), self._level + (now - self._at) * self.rate)
        self._at = now
        return (1 - self._level) / self.rate

    def take(self, now: float) -> None:
        self._level -= 1
        self._sent += 1
        progress = min(self._sent / self._requests, (now - self._began) / self._seconds, 100)
        beyond = max(0.0, progress - 1)
        self.rate = (self._start + (self._high - self._start) * progress) * (1 + 0.5 * beyond**3)

    def was_surprised(self) -> bool:
        """Whether a refusal now comes at a rate that seemed safe."""
        return self._sent <= 1 or (self.rate <= self.low * 0.98 and self._sent < _CYCLE / 5)

    def was_far_too_slow(self) -> bool:
        return self.rate > 2 * self._high
