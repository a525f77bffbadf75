"""Quotas whose size is known: those a server reports, and a ceiling that the user sets."""

import math
from collections import deque

from evalmill_pipeline.tickets import Reading, Ticket

MINUTE = 60.0
JITTER = 0.025
"""Seconds by which two requests may arrive closer together than they were sent."""


class Mirror:
    """Our copy of a server's token bucket. It predicts the level, and each reply corrects it.

    A reply tells the level when its request arrived, which may be long ago. So it is compared with what
    was predicted for that moment, and only the difference is applied.
    """

    def __init__(self, reading: Reading, ticket: Ticket, now: float, sent: int) -> None:
        self.name = reading.name
        self.per_minute = reading.per_minute
        self.rate = reading.per_minute / MINUTE
        self._scale = 1.0  # what the server charges for each unit that we count
        self._size = self.rate  # a minute's quota may be enforced second by second
        self._counted = self._charged = self._corrected = 0.0
        self._lately, self._taken_at = 0.0, now
        self._lesson = (0.0, 0.0, 0.0)
        self._newest = sent
        self._measure(reading, ticket)
        charge = ticket.amount(self.name) * self._scale
        # A first request is slowed by connecting, so it may have arrived well after it was sent.
        age = max(0.0, now - ticket.sent_at - 10 * JITTER)
        level = min(reading.remaining, self._size - charge) + age * self.rate
        self._level = level - (sent - ticket.number) * charge
        self._at = now
        if sent > ticket.number and age:
            self._level = min(self._level, self._size / 2 - charge)

    def delay(self, ticket: Ticket, now: float) -> float:
        slack = self.rate * JITTER
        self._level = min(self._size + slack, self._level + (now - self._at) * self.rate)
        self._at = now
        charge = min(ticket.amount(self.name) * self._scale, self._size)
        # Hovering above empty costs nothing, since the bucket goes on filling.
        reserve = max(slack, min((self._size - charge) / 2, self.rate))
        return (charge + reserve - self._level) / self.rate

    def take(self, ticket: Ticket) -> tuple[float, ...]:
        amount = ticket.amount(self.name)
        # Requests sent close together arrive in any order, which blurs what each is told.
        blur = self._lately * math.exp((self._taken_at - self._at) / (4 * JITTER))
        self._lately, self._taken_at = blur + amount * self._scale, self._at
        self._counted += amount
        self._charged += amount * self._scale
        self._level = min(self._level, self._size) - amount * self._scale
        return self._level - self._corrected, blur, self._counted, self._charged

    def answered(self, reading: Reading, ticket: Ticket) -> None:
        self._measure(reading, ticket)
        mark = ticket.marks and ticket.marks.get(self.name)
        if not mark:
            return
        if ticket.number > self._newest:
            self._newest = ticket.number
            self._correct(reading.remaining, *mark)
        if (used := ticket.used(self.name)) is not None:
            self._level += (ticket.amount(self.name) - used) * self._scale

    def refused(self, reading: Reading, ticket: Ticket, now: float, sent: int) -> bool:
        """Whether this quota explains the refusal."""
        self.delay(ticket, now)
        charge = ticket.amount(self.name) * self._scale
        mark = ticket.marks and ticket.marks.get(self.name)
        if mark:
            self._level += charge
        if reading.remaining >= min(2 * charge, self._size) or reading.remaining >= charge == 1:
            return False
        if mark and ticket.number > self._newest:
            self._correct(reading.remaining - charge, *mark)
        self._level = min(self._level, reading.remaining)
        self._newest = sent
        return True

    def _measure(self, reading: Reading, ticket: Ticket) -> None:
        if reading.per_minute != self.per_minute:
            self._size *= reading.per_minute / self.per_minute
            self.per_minute, self.rate = reading.per_minute, reading.per_minute / MINUTE
        amount = ticket.amount(self.name)
        if reading.full_in and amount:
            # What is missing from the bucket includes this request, so it cost no more than that.
            missing = max((reading.full_in + 0.001) * self.rate * 1.1, 1)
            if reading.remaining and missing < amount * self._scale:
                self._scale = missing / 1.1 / amount
        if reading.remaining:
            size = reading.remaining + amount * min(1, self._scale)
            self._size = max(self._size, min(size, max(self.per_minute, reading.remaining)))

    def _correct(
        self, remaining: float, predicted: float, blur: float, counted: float, charged: float
    ) -> None:
        predicted += self._corrected
        if predicted > remaining:
            error = min(0.0, remaining + 1 + min(blur, remaining) - predicted)
        else:
            # A request that was slow to arrive found more than we predicted; and 0 may stand for less.
            error = max(0.0, remaining - predicted - blur - 4 * JITTER * self.rate) if remaining > 0 else 0.0
        self._level += error
        self._corrected += error
        counted_before, charged_before, errors = self._lesson
        errors += error
        if charged - charged_before < 2 * self.rate:
            self._lesson = (counted_before, charged_before, errors)
            return
        implied = (charged - charged_before - errors) / (counted - counted_before)
        self._scale = min(8, max(0.01, self._scale / 2, min(2 * self._scale, (self._scale + implied) / 2)))
        self._lesson = (counted, charged, 0.0)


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

    def take(self, ticket: Ticket) -> tuple[float, ...]:
        amount = ticket.amount(self.name)
        self._in_flight += 1
        self._reserved += amount
        return (amount,)

    def settle(self, reserved: float, used: float, now: float) -> None:
        self._in_flight -= 1
        self._reserved -= reserved
        if used > 0:
            self._used += used
            self._uses.append((now + MINUTE, used))
