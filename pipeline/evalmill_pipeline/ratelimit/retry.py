"""The one retry layer, and telling a call's own failures from a server that is down."""

import asyncio
import math
import random
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from anyio import move_on_after

from evalmill_pipeline.ratelimit.calls import PacedCall
from evalmill_pipeline.ratelimit.pacing import Pacer

T = TypeVar("T")

_FIRST_WAIT, _MAX_WAIT = 0.1, 4.0
_OUTAGE_FAILURES = 16
"""Different calls, sent one after another, that must fail before the server is blamed."""
_FIRST_PROBE_GAP, _MAX_PROBE_GAP = 0.25, 3.0


async def retry(
    attempt: Callable[[], Awaitable[T]],
    first_error: Exception,
    deserves_another: Callable[[Exception], Awaitable[bool]],
    sleep: Callable[[float], Awaitable[None]],
) -> T:
    """Retry after `first_error`, with growing, jittered waits. Starting here keeps tenacity off calls that succeed."""
    from tenacity import AsyncRetrying, RetryCallState, wait_random_exponential

    async def again() -> T:  # tenacity awaits only what is declared async
        return await attempt()

    async def should_retry(state: RetryCallState) -> bool:
        error = state.outcome and state.outcome.exception()
        return isinstance(error, Exception) and await deserves_another(error)  # never a cancellation

    if not await deserves_another(first_error):
        raise first_error
    await sleep(random.triangular(0, _FIRST_WAIT))
    half = wait_random_exponential(_FIRST_WAIT, _MAX_WAIT / 2)
    return await AsyncRetrying(sleep=sleep, retry=should_retry, wait=half + half, reraise=True)(again)


class Alarm:
    """A sleep that ends at once, for all sleepers, when the alarm rings."""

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
        self._recent_failures: deque[tuple[int, int]] = deque(maxlen=_OUTAGE_FAILURES)

    @property
    def is_on(self) -> bool:
        return self.since < math.inf

    @property
    def seconds(self) -> float:
        return self._pacer.clock() - self.since

    def answered(self, call: PacedCall) -> bool:
        """Note an answer. Returns whether it ends an outage."""
        if call.number > self.newest_answer:
            self.newest_answer = call.number
        if self.since == math.inf or call.number <= self._began_at:
            return False
        self.since = math.inf
        self._pacer.resume()
        return True

    def failed(self, call: PacedCall, *, first: bool, unreachable: bool) -> None:
        """Note a failure, before the pacer hears of it, so that no more calls slip through."""
        pacer = self._pacer
        if self.is_on:
            if call.number > self._began_at:
                pacer.probe_gap = min(_MAX_PROBE_GAP, pacer.probe_gap * 1.5)
            return
        if first or unreachable:
            self._recent_failures.append((call.number, call.first_number))
        alone = unreachable and pacer.in_flight == 1 and call.number > self.newest_answer
        if alone or self._all_fail():
            self.since, self._began_at = pacer.clock(), pacer.sent
            self._recent_failures.clear()
            pacer.probe_gap = _FIRST_PROBE_GAP
            pacer.pause(_FIRST_PROBE_GAP)

    def _all_fail(self) -> bool:
        if len(self._recent_failures) < _OUTAGE_FAILURES:
            return False
        numbers = [number for number, _ in self._recent_failures]
        calls = [first_number for _, first_number in self._recent_failures]
        # Failures come back sooner than answers, so the calls between them must have failed too.
        return min(numbers) > self.newest_answer and max(calls) - min(calls) < _OUTAGE_FAILURES + 4
