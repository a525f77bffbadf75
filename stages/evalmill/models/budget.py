"""The cap on a run's cost. A call reserves the most it can cost before it is sent."""

import asyncio
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count

from evalmill.models.channel import Halt

_ROUNDING = 1e-9


class Budget:
    def __init__(self, cap: float, halt: Halt) -> None:
        self.cap = cap
        self.spent = 0.0
        self.unrecorded = 0.0
        """The part of `spent` that no reply shows: lost replies, and replies without usage."""
        self._reserved = 0.0
        self._holders = 0
        self._halt = halt
        self._waiting: list[
            tuple[int, int, asyncio.Future[float], Callable[[float, bool], float | None]]
        ] = []
        self._order = count()
        halt.tell(self._close)

    async def reserve(self, rank: int, ask: Callable[[float, bool], float | None]) -> float:
        """`ask` is told what is free and whether that is all there will be; it answers a sum, or None."""
        if self._halt.cause:
            raise self._halt.error()
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[float] = loop.create_future()
        heappush(self._waiting, (rank, next(self._order), turn, ask))
        self._serve()
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and not turn.exception():
                self.settle(turn.result(), 0)
            raise

    def hold(self, amount: float) -> None:
        """Reserve, whatever is free, for a call that has been sent already."""
        self._holders += 1
        self._reserved += amount

    def settle(self, reserved: float, cost: float) -> None:
        self._holders -= 1
        self._reserved = self._reserved - reserved if self._holders else 0.0
        self.spent += cost
        self._serve()

    def _serve(self) -> None:
        while self._waiting:
            _, _, turn, ask = self._waiting[0]
            if not turn.done():
                amount = ask(self.cap + _ROUNDING - self.spent - self._reserved, not self._holders)
                if amount is None:
                    if not self._holders:
                        self._run_out()
                    return
                self._holders += 1
                self._reserved += amount
                turn.set_result(amount)
            heappop(self._waiting)

    def _run_out(self) -> None:
        self._halt(
            "budget",
            f"${self.spent:.4g} of the ${self.cap:g} budget is spent, and the next call could cost more "
            "than is left. Raise --max-cost to go on.",
        )

    def _close(self, error: Callable[[], Exception]) -> None:
        waiting, self._waiting = self._waiting, []
        for _, _, turn, _ in waiting:
            if not turn.done():
                turn.set_exception(error())
