"""The cap on a run's cost. A call reserves the most it can cost before it is sent."""

import asyncio
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from time import monotonic

from evalmill._util.halt import Halt

_ROUNDING = 1e-9
_REAL_SHARE = 0.3


class Budget:
    def __init__(self, cap: float, halt: Halt) -> None:
        self.cap = cap
        self.spent = 0.0
        self.unrecorded = 0.0
        """The part of `spent` that is assumed: for lost requests, and replies without usage."""
        self.at_risk = 0.0
        """What the requests now at a provider would count as, if they were lost."""
        self.before_send: Callable[[], None] = lambda: None
        self.least_prompts: dict[str, int] = {}
        """The fewest input tokens that each model has billed in earlier invocations."""
        self.waited_s = 0.0
        """For how long any call has been kept waiting."""
        self._served_at: float | None = None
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

    def bottleneck(self, seconds: float) -> tuple[str, str] | None:
        if self.waited_s <= _REAL_SHARE * seconds:
            return None
        return (
            f"--max-cost {self.cap:g}",
            f"Calls waited {min(1, self.waited_s / seconds):.0%} of the time for room in the budget, since each "
            "reserves the most that it could cost. Raise --max-cost, or lower --max-tokens; "
            "for an HTTP agent, give --adapter-option max_turn_cost=USD.",
        )

    def _serve(self) -> None:
        now = monotonic()
        if self._served_at is not None:
            self.waited_s += now - self._served_at
        self._grant()
        self._served_at = now if self._waiting else None

    def _grant(self) -> None:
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
        assumed = (
            f" and ${self.unrecorded:.4g} more is held for requests of unknown cost"
            if self.unrecorded
            else ""
        )
        self._halt(
            "budget",
            f"${max(0, round(self.spent - self.unrecorded, 12)):.4g} of the ${self.cap:g} budget is spent"
            f"{assumed}, and the next call could cost more than is left. Raise --max-cost to go on.",
        )

    def _close(self, error: Callable[[], Exception]) -> None:
        waiting, self._waiting = self._waiting, []
        for _, _, turn, _ in waiting:
            if not turn.done():
                turn.set_exception(error())
