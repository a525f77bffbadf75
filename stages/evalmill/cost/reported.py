"""Holding to --max-cost what a Python agent says it has spent through clients of its own."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from evalmill.context import Context
from evalmill.cost.budget import Budget
from evalmill.records import Call

_LAST_IN_LINE = 3


class ReportedCosts:
    """They are known only afterwards, so the first turn goes alone, and the others if the dearest would fit.

    Nothing is reserved in the budget itself, or the agent's calls through `ctx` would wait for their own task.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._dearest: float | None = None
        self._under_way = 0
        self._door = asyncio.Lock()
        self._one_ended = asyncio.Event()

    @asynccontextmanager
    async def turn(self, ctx: Context) -> AsyncIterator[list[Call]]:
        """Gives a list for the calls that the agent returns, as against those that it records."""
        await self._wait_for_room(ctx)
        returned, before = list[Call](), len(ctx.activity.calls)
        try:
            yield returned
        finally:
            calls = [*ctx.activity.calls[before:], *returned]
            cost = sum(call.usage.cost_usd or 0 for call in calls if call.reported)
            self._dearest = max(self._dearest or 0, cost)
            self._budget.hold(0)
            self._budget.settle(0, cost)
            self._under_way -= 1
            self._one_ended.set()

    async def _wait_for_room(self, ctx: Context) -> None:
        budget = self._budget
        ctx.activity.clock.call_started()
        try:
            async with self._door:
                while self._under_way and not self._fits(budget.cap - budget.spent):
                    self._one_ended.clear()
                    await self._one_ended.wait()
                if ctx.session.models.halted or (self._dearest and not self._fits(budget.cap - budget.spent)):
                    # This stops the run, unless a call in flight turns out cheap enough.
                    budget.settle(await budget.reserve(_LAST_IN_LINE, self._ask), 0)
                self._under_way += 1
        finally:
            ctx.activity.clock.call_ended(0)

    def _fits(self, free: float) -> bool:
        return self._dearest is not None and (self._under_way + 1) * self._dearest <= max(0, round(free, 9))

    def _ask(self, free: float, _: bool) -> float | None:
        return 0 if self._fits(free) else None
