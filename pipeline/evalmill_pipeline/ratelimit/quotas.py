"""Quotas whose size is known: those a server reports, and a ceiling that the user sets."""

import math
from collections import deque

from evalmill_pipeline.ratelimit.calls import PacedCall, QuotaCharge, QuotaReading

MINUTE = 60.0
JITTER = 0.025
"""Seconds by which two requests may arrive closer together than they were sent."""


class TokenBucketEstimate:
    """Our copy of a server's token bucket. It predicts the level, and each reply corrects it.

    A reply tells the level when its request arrived, which may be long ago. So it is compared with what
    was predicted for that moment, and only the difference is applied.
    """

    def __init__(self, reading: QuotaReading, call: PacedCall, now: float, sent: int, *, taken: bool) -> None:
        self.name = reading.name
        self.per_minute = reading.per_minute
        self.rate = reading.per_minute / MINUTE
        self._scale = 1.0  # what the server charges for each unit that we count
        self._size = self.rate  # a minute's quota may be enforced second by second
        self._jitter = JITTER
        self._counted = self._charged = self._corrected = self._recent_charges = 0.0
        self._sample: tuple[float, float, float] | None = None
        self._newest = sent
        self._at = self._taken_at = now
        self._level = reading.remaining
        if taken:
            self._measure(reading, call)
            charge = call.amount(self.name) * self._scale
            # A first request is slowed by connecting, so it may have arrived well after it was sent.
            refill = max(0.0, now - call.sent_at - 10 * JITTER) * self.rate
            then, since = min(reading.remaining, self._size - charge), (sent - call.number) * charge
            self._level = min(self._size, then + refill) - since
            if since and charge <= self._size:  # none of those was refused, so they left no debt
                self._level = max(0.0, self._level)

    def delay(self, call: PacedCall, now: float) -> float:
        """Seconds until the bucket has room for the call."""
        slack = self.rate * self._jitter
        self._level = min(self._size + slack, self._level + (now - self._at) * self.rate)
        self._at = now
        charge = min(call.amount(self.name) * self._scale, self._size)
        # Hovering above empty costs nothing, since the bucket goes on filling.
        reserve = max(slack, min((self._size - charge) / 4, self.rate))
        return (charge + reserve - self._level) / self.rate

    def take(self, call: PacedCall) -> QuotaCharge:
        amount = call.amount(self.name)
        charge = amount * self._scale
        # Requests sent close together arrive in any order, which blurs what each is told.
        # A deep bucket allows bursts so large that they take a second to leave.
        together = max(4 * JITTER, self._size / self.per_minute)
        uncertainty = self._recent_charges * math.exp((self._taken_at - self._at) / together)
        self._recent_charges, self._taken_at = uncertainty + charge, self._at
        self._counted += amount
        self._charged += charge
        self._level = min(self._level, self._size) - charge
        return QuotaCharge(charge, self._level - self._corrected, uncertainty, self._counted, self._charged)

    def answered(self, reading: QuotaReading, call: PacedCall) -> None:
        self._measure(reading, call)
        noted = call.marks and call.marks.get(self.name)
        if not noted:
            return
        if (used := call.used(self.name)) is not None:
            self._settle(reading.remaining, noted, used, call)
        elif call.number > self._newest:
            self._newest = call.number
            self._jitter = max(JITTER, 0.99 * self._jitter)
            self._correct(reading.remaining, noted, call)

    def _settle(self, remaining: float, noted: QuotaCharge, used: float, call: PacedCall) -> None:
        """Replace a guessed charge by the true one, for a quota that is drawn on while a reply is written.

        The reading may be from any moment of the call, and lacks what was not yet written. So it only gives bounds.
        """
        unwritten = self._charged - noted.charged + (call.others + 1) * max(noted.charge, used)
        level = min(self._level + noted.charge - used, remaining + self.rate * call.latency)
        self._level = max(level, remaining - unwritten if remaining else -self.per_minute)

    def refused(self, reading: QuotaReading, call: PacedCall, now: float, sent: int) -> bool:
        """Correct the level from a refusal. Returns whether this quota explains it."""
        self.delay(call, now)
        charge = call.amount(self.name) * self._scale
        noted = call.marks and call.marks.get(self.name)
        if noted:
            self._level += noted.charge
        # Our count of tokens is a guess, but one request is one request.
        if reading.remaining >= min(2 * charge, self._size) or reading.remaining >= charge == 1:
            return False
        if noted and call.number > self._newest:
            self._jitter = min(10 * JITTER, 2 * self._jitter)
            self._correct(reading.remaining - charge, noted._replace(uncertainty=0), call)
            if noted.uncertainty > self.rate / 4:  # a burst overran it, so it is smaller than we thought
                self._size = max(self._size / 2, min(self._size, charge))
        self._level = min(self._level, reading.remaining)
        self._newest = sent
        return True

    def _measure(self, reading: QuotaReading, call: PacedCall) -> None:
        """Update the bucket's rate, size and scale from a reading."""
        if reading.per_minute != self.per_minute:
            self._size *= reading.per_minute / self.per_minute
            self.per_minute, self.rate = reading.per_minute, reading.per_minute / MINUTE
        if not reading.remaining:
            return
        amount = call.amount(self.name)
        if reading.full_in and amount > 1:
            # What is missing from the bucket includes this request, so it cost no more than that.
            missing = max((reading.full_in + 0.001) * self.rate, self._size - reading.remaining, 1)
            if 1.1 * missing < amount * self._scale:
                self._scale = missing / amount
        size = reading.remaining + amount * min(1, self._scale)
        self._size = max(self._size, min(size, max(self.per_minute, reading.remaining)))

    def _correct(self, remaining: float, noted: QuotaCharge, call: PacedCall) -> None:
        """Move the level by the part of a prediction's error that timing cannot explain."""
        predicted = noted.level + self._corrected
        if predicted > remaining:
            error = min(0.0, remaining + 1 + min(noted.uncertainty, max(0, remaining)) - predicted)
        elif remaining > 0:  # 0 may stand for less; and a request that was slow to arrive found more
            error = max(0.0, remaining - predicted - noted.uncertainty - 4 * JITTER * self.rate)
        else:
            error = 0
        self._level += error
        self._corrected += error
        # Guessing too high wastes nothing until the bucket overflows, and one request is never less than one.
        may_fall = remaining + noted.charge > 0.8 * self._size and call.amount(self.name) > 1
        self._learn_scale(error, noted, may_fall=may_fall)

    def _learn_scale(self, error: float, noted: QuotaCharge, *, may_fall: bool) -> None:
        """Adjust the scale when errors keep one sign: we miscount, or someone else shares the quota."""
        if self._sample:
            counted, charged, errors = self._sample
            errors, spent = errors + error, noted.charged - charged
            if spent < max(2 * self.rate, 8 * noted.charge) or noted.counted <= counted:
                self._sample = (counted, charged, errors)
                return
            implied = (spent - errors) / (noted.counted - counted)
            least = max(0.01, self._scale / 2 if may_fall else min(1, self._scale))
            self._scale = max(least, min(8, 2 * self._scale, (self._scale + implied) / 2))
        self._sample = (noted.counted, noted.charged, 0.0)


class Ceiling:
    """A user's limit on the use in any minute. Calls in flight count at what they reserved."""

    def __init__(self, name: str, per_minute: float) -> None:
        self.name = name
        self.per_minute = per_minute
        self._reserved = self._used = 0.0
        self._in_flight = 0
        self._uses: deque[tuple[float, float]] = deque()

    def delay(self, call: PacedCall, now: float) -> float:
        while self._uses and self._uses[0][0] <= now:
            self._used -= self._uses.popleft()[1]
        amount = call.amount(self.name)
        if amount > self.per_minute:  # it can never fit, so it goes alone
            fits = not self._in_flight and self._used < self.per_minute / 2
        else:
            fits = self._used + self._reserved + amount <= self.per_minute + 1e-6
        if fits:
            return 0
        return self._uses[0][0] - now if self._uses else math.inf

    def take(self, call: PacedCall) -> QuotaCharge:
        amount = call.amount(self.name)
        self._in_flight += 1
        self._reserved += amount
        return QuotaCharge(amount)

    def settle(self, reserved: float, used: float, now: float) -> None:
        self._in_flight -= 1
        self._reserved -= reserved
        if used > 0:
            self._used += used
            self._uses.append((now + MINUTE, used))
