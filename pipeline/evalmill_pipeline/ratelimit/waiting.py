"""The queue in which calls wait for their turn, and the record of what held them."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from heapq import heappop, heappush
from typing import TYPE_CHECKING

from evalmill_pipeline.ratelimit.quotas import MINUTE
from evalmill_pipeline.ratelimit.tickets import Ticket

if TYPE_CHECKING:
    from aiolimiter import AsyncLimiter

SOON = 1e-6


class WaitingLine(ABC):
    """Calls go by rank and then by age, so that a large one is never starved. A subclass says when."""

    def __init__(self, per_minute: float | None, clock: Callable[[], float]) -> None:
        self.per_minute = per_minute
        self.clock = clock
        self.in_flight = 0
        self.held: dict[str, float] = defaultdict(float)
        """Seconds for which calls waited, by what held them."""
        self._limiter = _even_limiter(per_minute) if per_minute else None
        self._limiting: asyncio.Task[None] | None = None
        self._waiting: list[tuple[int, int, asyncio.Future[None], Ticket]] = []
        self._places = 0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._holder, self._held_since = "", 0.0
        self._free_below = 0.0  # with fewer in flight than this, there is nothing else to check
        self._closed: Callable[[], Exception] | None = None

    @abstractmethod
    def _delay(self, ticket: Ticket, now: float) -> tuple[float, str]:
        """Seconds until this call may go, and what holds it."""

    @abstractmethod
    def _send(self, ticket: Ticket, now: float) -> None:
        """Count the call as in flight."""

    @abstractmethod
    def failed(self, ticket: Ticket) -> None:
        """Count it as back, with no answer."""

    def try_enter(self, ticket: Ticket) -> bool:
        """Let the call through if that takes no waiting."""
        if self._waiting:
            return False
        now = self.clock()
        if self.in_flight >= self._free_below and (
            self._closed or self._limiter or self._delay(ticket, now)[0] > 0
        ):
            return False
        self._send(ticket, now)
        return True

    async def enter(self, ticket: Ticket) -> None:
        if self._closed:
            raise self._closed()
        if not ticket.place:
            ticket.place = self._places = self._places + 1
        turn = asyncio.get_running_loop().create_future()
        heappush(self._waiting, (ticket.rank, ticket.place, turn, ticket))
        if self._waiting[0][2] is turn:
            self._pump()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and not turn.exception():
                self.failed(ticket)
            else:
                self._pump()
            raise
        if self._closed:
            self.failed(ticket)
            raise self._closed()

    def close(self, error: Callable[[], Exception]) -> None:
        """From now on, calls that wait or arrive raise this error."""
        self._closed, self._free_below = error, 0
        waiting, self._waiting = self._waiting, []
        for _, _, turn, _ in waiting:
            if not turn.done():
                turn.set_exception(error())
        self._hold("", self.clock())
        for pending in (self._timer, self._limiting):
            if pending:
                pending.cancel()

    def _pump(self) -> None:
        while self._next_is_due():
            if not self._limiter:
                self._release()
            else:
                self._limiting = self._limiting or asyncio.create_task(self._release_evenly(self._limiter))
                self._hold("per_minute", self.clock())
                return

    async def _release_evenly(self, limiter: "AsyncLimiter") -> None:
        try:
            while self._next_is_due():
                self._hold("per_minute", self.clock())
                await limiter.acquire()
                if self._next_is_due():
                    self._release()
        finally:
            self._limiting = None

    def _next_is_due(self) -> bool:
        """Whether the first in the queue may go now. If not, a timer or the next landing will ask again."""
        waiting, now = self._waiting, self.clock()
        while waiting and waiting[0][2].done():
            heappop(waiting)
        if not waiting:
            self._hold("", now)
            return False
        if self.in_flight < self._free_below:
            return True
        delay, holder = self._delay(waiting[0][3], now)
        if delay <= 0:
            return True
        self._hold(holder, now)
        if now + delay < self._timer_at - SOON:
            if self._timer:
                self._timer.cancel()
            self._timer_at = now + delay
            self._timer = asyncio.get_running_loop().call_later(max(delay, 0.001), self._wake)
        return False

    def _release(self) -> None:
        _, _, turn, ticket = heappop(self._waiting)
        self._send(ticket, self.clock())
        turn.set_result(None)

    def _wake(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self._pump()

    def _hold(self, holder: str, now: float) -> None:
        if self._holder:
            self.held[self._holder] += now - self._held_since
        self._holder, self._held_since = holder, now


def _even_limiter(per_minute: float) -> "AsyncLimiter":
    """A limiter lets a full bucket through on top of its rate, so the two together must fit in a minute."""
    from aiolimiter import AsyncLimiter

    burst = max(1.0, per_minute / MINUTE / 4)
    rate = (per_minute - burst + 1) / (MINUTE + 1)
    return AsyncLimiter(burst, burst / rate)
