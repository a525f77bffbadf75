"""The one retry layer, and telling a call's own failures from a server that is down."""

import asyncio
import math
import random
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from anyio import move_on_after

from evalmill_pipeline.ratelimit.pacing import Pacer
from evalmill_pipeline.ratelimit.tickets import Ticket

T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 4.0
_WITNESSES = 16
"""Different calls, sent one after another, that must fail before the server is blamed."""
_FIRST_PROBE, _LONGEST_PROBE = 0.25, 3.0


async def retry(
    attempt: Callable[[], Awaitable[T]],
    first_error: Exception,
    deserves_another: Callable[[Exception], Awaitable[bool]],
    sleep: Callable[[float], Awaitable[None]],
) -> T:
    """Go on after a first failure, with growing and jittered waits. A call that succeeds never pays for this."""
    from tenacity import AsyncRetrying, RetryCallState, wait_random_exponential

    async def again() -> T:  # tenacity awaits only what is declared async
        return await attempt()

    async def should_retry(state: RetryCallState) -> bool:
        error = state.outcome and state.outcome.exception()
        return isinstance(error, Exception) and await deserves_another(error)  # never a cancellation

    if not await deserves_another(first_error):
        raise first_error
    await sleep(random.triangular(0, _FIRST_WAIT))
    half = wait_random_exponential(_FIRST_WAIT, _LONGEST_WAIT / 2)
    return await AsyncRetrying(sleep=sleep, retry=should_retry, wait=half + half, reraise=True)(again)


class Alarm:
    """Sleep that ends at once, for all sleepers, when it rings."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()
        self.ring = self._rung.set
        self.has_rung = self._rung.is_set

    async def sleep(self, seconds: float) -> None:
        with move_on_after(seconds):
            await self._rung.wait()


class Outage:
    """Holds a pacer's calls back, but for a probe now and then, while its server is down.

    Only first attempts are evidence: a call that keeps failing says nothing more about the server.
    """

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self.since = math.inf
        self.newest_answer = 0
        """The number of the latest-sent request that the server has dealt with properly."""
        self._began_at = 0
        self._witnesses: deque[tuple[int, int]] = deque(maxlen=_WITNESSES)

    @property
    def is_on(self) -> bool:
        return self.since < math.inf

    @property
    def seconds(self) -> float:
        return self._pacer.clock() - self.since

    def answered(self, ticket: Ticket) -> bool:
        """Whether this ends an outage."""
        if ticket.number > self.newest_answer:
            self.newest_answer = ticket.number
        if self.since == math.inf or ticket.number <= self._began_at:
            return False
        self.since = math.inf
        self._pacer.resume()
        return True

    def failed(self, ticket: Ticket, *, first: bool, unreachable: bool) -> None:
        """Call it before the pacer hears of the failure, so that no more calls slip through."""
        pacer = self._pacer
        if self.is_on:
            if ticket.number > self._began_at:
                pacer.probe_gap = min(_LONGEST_PROBE, pacer.probe_gap * 1.5)
            return
        if first or unreachable:
            self._witnesses.append((ticket.number, ticket.first_number))
        alone = unreachable and pacer.in_flight == 1 and ticket.number > self.newest_answer
        if alone or self._all_fail():
            self.since, self._began_at = pacer.clock(), pacer.sent
            self._witnesses.clear()
            pacer.probe_gap = _FIRST_PROBE
            pacer.pause(_FIRST_PROBE)

    def _all_fail(self) -> bool:
        if len(self._witnesses) < _WITNESSES:
            return False
        numbers, calls = [number for number, _ in self._witnesses], [call for _, call in self._witnesses]
        # Failures come back sooner than answers, so the calls between them must have failed too.
        return min(numbers) > self.newest_answer and max(calls) - min(calls) < _WITNESSES + 4
