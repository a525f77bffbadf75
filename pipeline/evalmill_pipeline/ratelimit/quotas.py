"""Quotas whose size is known: those a server reports, and a ceiling that the user sets."""

import math
from collections import deque

from evalmill_pipeline.ratelimit.tickets import Mark, Reading, Ticket

MINUTE = 60.0
JITTER = 0.025
"""Seconds by which two requests may arrive closer together than they were sent."""


class Mirror:
    """Our copy of a server's token bucket. It predicts the level, and each reply corrects it.

    A reply tells the level when its request arrived, which may be long ago. So it is compared with what
    was predicted for that moment, and only the difference is applied.
    """

    def __init__(self, reading: Reading, ticket: Ticket, now: float, sent: int, *, taken: bool) -> None:
        self.name = reading.name
        self.per_minute = reading.per_minute
        self.rate = reading.per_minute / MINUTE
        self._scale = 1.0  # what the server charges for each unit that we count
        self._size = self.rate  # a minute's quota may be enforced second by second
        self._jitter = JITTER
        self._counted = self._charged = self._corrected = self._lately = 0.0
        self._lesson: tuple[float, float, float] | None = None
        self._newest = sent
        self._at = self._taken_at = now
        self._level = reading.remaining
        if taken:
            self._measure(reading, ticket)
            charge = ticket.amount(self.name) * self._scale
            # A first request is slowed by connecting, so it may have arrived well after it was sent.
            refill = max(0.0, now - ticket.sent_at - 10 * JITTER) * self.rate
            then, since = min(reading.remaining, self._size - charge), (sent - ticket.number) * charge
            self._level = min(self._size, then + refill) - since
            if since and charge <= self._size:  # none of those was refused, so they left no debt
                self._level = max(0.0, self._level)

    def delay(self, ticket: Ticket, now: float) -> float:
        slack = self.rate * self._jitter
        self._level = min(self._size + slack, self._level + (now - self._at) * self.rate)
        self._at = now
        charge = min(ticket.amount(self.name) * self._scale, self._size)
        # Hovering above empty costs nothing, since the bucket goes on filling.
        reserve = max(slack, min((self._size - charge) / 4, self.rate))
        return (charge + reserve - self._level) / self.rate

    def take(self, ticket: Ticket) -> Mark:
        amount = ticket.amount(self.name)
        charge = amount * self._scale
        # Requests sent close together arrive in any order, which blurs what each is told.
        # A deep bucket allows bursts so large that they take a second to leave.
        together = max(4 * JITTER, self._size / self.per_minute)
        blur = self._lately * math.exp((self._taken_at - self._at) / together)
        self._lately, self._taken_at = blur + charge, self._at
        self._counted += amount
        self._charged += charge
        self._level = min(self._level, self._size) - charge
        return Mark(charge, self._level - self._corrected, blur, self._counted, self._charged)

    def answered(self, reading: Reading, ticket: Ticket) -> None:
        self._measure(reading, ticket)
        mark = ticket.marks and ticket.marks.get(self.name)
        if not mark:
            return
        if ticket.number > self._newest:
            self._newest = ticket.number
            self._jitter = max(JITTER, 0.99 * self._jitter)
            self._correct(reading.remaining, mark, ticket)
        if (used := ticket.used(self.name)) is not None:
            self._level += mark.charge - used * self._scale

    def refused(self, reading: Reading, ticket: Ticket, now: float, sent: int) -> bool:
        """Whether this quota explains the refusal."""
        self.delay(ticket, now)
        charge = ticket.amount(self.name) * self._scale
        mark = ticket.marks and ticket.marks.get(self.name)
        if mark:
            self._level += mark.charge
        # Our count of tokens is a guess, but one request is one request.
        if reading.remaining >= min(2 * charge, self._size) or reading.remaining >= charge == 1:
            return False
        if mark and ticket.number > self._newest:
            self._jitter = min(10 * JITTER, 2 * self._jitter)
            self._correct(reading.remaining - charge, mark._replace(blur=0), ticket)
            if mark.blur > self.rate / 4:  # a burst was too much, so the bucket is smaller than we thought
                self._size = max(self._size / 2, min(self._size, charge))
        self._level = min(self._level, reading.remaining)
        self._newest = sent
        return True

    def _measure(self, reading: Reading, ticket: Ticket) -> None:
        if reading.per_minute != self.per_minute:
            self._size *= reading.per_minute / self.per_minute
            self.per_minute, self.rate = reading.per_minute, reading.per_minute / MINUTE
        if not reading.remaining:
            return
        amount = ticket.amount(self.name)
        if reading.full_in and amount > 1:
            # What is missing from the bucket includes this request, so it cost no more than that.
            missing = max((reading.full_in + 0.001) * self.rate, self._size - reading.remaining, 1)
            if 1.1 * missing < amount * self._scale:
                self._scale = missing / amount
        size = reading.remaining + amount * min(1, self._scale)
        self._size = max(self._size, min(size, max(self.per_minute, reading.remaining)))

    def _correct(self, remaining: float, mark: Mark, ticket: Ticket) -> None:
        predicted = mark.level + self._corrected
        if predicted > remaining:
            error = min(0.0, remaining + 1 + min(mark.blur, max(0, remaining)) - predicted)
        elif remaining > 0:  # 0 may stand for less; and a request that was slow to arrive found more
            error = max(0.0, remaining - predicted - mark.blur - 4 * JITTER * self.rate)
        else:
            error = 0
        self._level += error
        self._corrected += error
        # Guessing too high wastes nothing until the bucket overflows, and one request is never less than one.
        may_fall = remaining + mark.charge > 0.8 * self._size and ticket.amount(self.name) > 1
        self._learn_scale(error, mark, may_fall=may_fall)

    def _learn_scale(self, error: float, mark: Mark, *, may_fall: bool) -> None:
        """Errors that keep one sign mean that we miscount, or that someone else shares the quota."""
        if self._lesson:
            counted, charged, errors = self._lesson
            errors, spent = errors + error, mark.charged - charged
            if spent < max(2 * self.rate, 8 * mark.charge) or mark.counted <= counted:
                self._lesson = (counted, charged, errors)
                return
            implied = (spent - errors) / (mark.counted - counted)
            least = max(0.01, self._scale / 2 if may_fall else min(1, self._scale))
            self._scale = max(least, min(8, 2 * self._scale, (self._scale + implied) / 2))
        self._lesson = (mark.counted, mark.charged, 0.0)


class Ceiling:
    """At most so much in any minute, counting calls in flight at what they reserved."""

    def __init__(self, name: str, per_minute: float) -> None:
        self.name = name
        self.per_minute = per_minute
        self._reserved = self._used = 0.0
        self._in_flight = 0
        self._uses: deque[tuple[float, float]] = deque()

    def delay(self, ticket: Ticket, now: float) -> float:
        while self._uses and self._uses[0][0] <= now:
            self._used -= self._uses.popleft()[1]
        amount = ticket.amount(self.name)
        if amount > self.per_minute:  # it can never fit, so it goes alone
            fits = not self._in_flight and self._used < self.per_minute / 2
        else:
            fits = self._used + self._reserved + amount <= self.per_minute + 1e-6
        if fits:
            return 0
        return self._uses[0][0] - now if self._uses else math.inf

    def take(self, ticket: Ticket) -> Mark:
        amount = ticket.amount(self.name)
        self._in_flight += 1
        self._reserved += amount
        return Mark(amount)

    def settle(self, reserved: float, used: float, now: float) -> None:
        self._in_flight -= 1
        self._reserved -= reserved
        if used > 0:
            self._used += used
            self._uses.append((now + MINUTE, used))
