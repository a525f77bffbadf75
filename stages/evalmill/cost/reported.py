"""Holds to --max-cost an agent that tells what a turn cost only afterwards."""

import asyncio
from collections.abc import Iterable

from evalmill.cost.budget import Budget
from evalmill.records import Call

HEADROOM = 100
"""Times the dearest turn so far, for which each turn has room unless it goes alone."""

_RANK = 2
"""A turn waits behind the model calls of tasks that have started."""


class ReportedCosts:
    """Admits one agent's turns. Each is charged the dearest so far until its own cost is known.

    The first goes alone, no more are in flight than have shown their cost, and near the cap they go one at a
    time. `stated` is the most that the user says a turn can cost, which lifts those three rules.
    """

    def __init__(
        self,
        budget: Budget,
        earlier: Iterable[tuple[float, bool]] = (),
        stated: float | None = None,
        *,
        calls_models: bool = False,
    ) -> None:
        self._budget = budget
        self._is_stated = stated is not None
        self.dearest = stated or 0.0
        self._known_turns = 0
        self._in_flight = 0
        # Calls that find no room wait for whoever holds a reservation, and must not wait for their own turn.
        self._holds = not calls_models
        self._next_in_line = asyncio.Lock()
        self._one_ended = asyncio.Event()
        for cost, is_whole in earlier:
            self._learn(cost, is_whole)

    @property
    def has_estimate(self) -> bool:
        return self._is_stated or self._known_turns > 0

    async def admit(self) -> float:
        """Wait for room, and return the provisional charge, for `settle`. Raises Halted if there will be none."""
        budget = self._budget
        async with self._next_in_line:
            while self._in_flight and not self._has_room_for_another():
                self._one_ended.clear()
                await self._one_ended.wait()
            reserved = await budget.reserve(_RANK, self._needed)
            self._in_flight += 1
            if self._holds:
                budget.hold(0)
            budget.unrecorded += reserved  # So it is what the turn counts as if the process is killed.
            budget.settle(reserved, reserved)
            budget.before_send()
            return reserved

    def settle(self, charged: float, calls: list[Call], unpriced: int = 0) -> None:
        """End a turn, whose receipts have been charged. Each `unpriced` request counts as the dearest turn so far."""
        cost, is_whole = known_cost(calls)
        self._learn(cost, is_whole)
        assumed = max(0.0, unpriced * self.dearest - (0 if is_whole else cost))
        if not self._holds:
            self._budget.hold(0)
        self._budget.unrecorded = max(0.0, round(self._budget.unrecorded + assumed - charged, 12))
        self._budget.settle(0, assumed - charged)
        self._in_flight -= 1
        self._one_ended.set()

    def _learn(self, cost: float, is_whole: bool) -> None:
        self.dearest = max(self.dearest, cost)
        self._known_turns += is_whole

    def _has_room_for_another(self) -> bool:
        left = self._budget.cap - self._budget.spent
        if self._is_stated:
            return self.dearest <= left
        return self._in_flight < self._known_turns and (self._in_flight + 1) * HEADROOM * self.dearest <= left

    def _needed(self, free: float, _: bool) -> float | None:
        return self.dearest if self.dearest <= max(0, free) else None


def known_cost(calls: list[Call]) -> tuple[float, bool]:
    """The sum of the costs that are known, and whether there are calls and all their costs are."""
    costs = [call.usage.cost_usd for call in calls]
    return sum(filter(None, costs)), bool(costs) and None not in costs
