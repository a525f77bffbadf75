"""Holds an agent to --max-cost, though it tells what a turn cost only afterwards."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from evalmill.cost.budget import Budget
from evalmill.http_agents.pricing import booked_turns, known_cost
from evalmill.http_agents.turn_accounting import Meter
from evalmill.session import Session

HEADROOM = 100
"""Times the dearest turn so far, for which each turn has room unless it goes alone."""

_CANNOT_BE_KEPT = (
    "--max-cost cannot be kept, since the agent's cost is unknown. Have it report `cost`, or its input and "
    "output tokens and a model with a price (--adapter-option model=NAME, --price). Or tell `evalmill run` "
    "what to count for each turn: --adapter-option max_turn_cost=USD, which is 0 for an agent that costs nothing."
)


class Allowance:
    def __init__(self, budget: Budget, session: Session, stated: float | None) -> None:
        """`stated` is the most that the user says a turn can cost."""
        self._budget = budget
        self._halt = session.models.halt
        self._is_stated = stated is not None
        self._dearest = stated or 0.0
        self._turns = 0
        """Whose cost is known."""
        for cost, is_whole in booked_turns(session.checkpoint) if budget.spent else ():
            self._dearest, self._turns = max(self._dearest, cost), self._turns + is_whole

    @asynccontextmanager
    async def turn(self, meter: Meter) -> AsyncIterator[None]:
        budget, clock = self._budget, meter.ctx.activity.clock
        clock.call_started()
        try:
            reserved = await budget.reserve(1 if meter.ctx.turn else 2, self._needed)
        finally:
            clock.call_ended(0)
        risk = self._dearest  # What it counts as if the process is killed.
        budget.at_risk += risk
        try:
            budget.before_send()
            yield
            if meter.unpriced and not (self._is_stated or self._turns):
                self._halt("unknown_cost", _CANNOT_BE_KEPT)
        finally:
            budget.at_risk -= risk
            self._settle(reserved, meter)

    def _needed(self, free: float, is_alone: bool) -> float | None:
        needed = self._dearest
        if not self._is_stated:  # No more turns are in flight than have shown their cost.
            left = self._budget.cap - self._budget.spent
            needed = max(HEADROOM * needed, left / max(1, self._turns))
        if is_alone and self._dearest <= free:
            return min(needed, free)
        return needed if needed <= free else None

    def _settle(self, reserved: float, meter: Meter) -> None:
        cost, is_whole = known_cost(meter.paid)
        self._dearest = max(self._dearest, cost)
        self._turns += is_whole
        assumed = max(0.0, meter.unpriced * self._dearest - (0 if is_whole else cost))
        self._budget.unrecorded += assumed
        self._budget.settle(reserved, cost + assumed)
