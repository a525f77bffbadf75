"""Prices what an agent reports, and holds it to --max-cost."""

import time
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from evalmill.context import Context
from evalmill.execute.remote.options import ModelOption
from evalmill.jsonio import fingerprint
from evalmill.models import catalog
from evalmill.models.budget import Budget
from evalmill.models.prices import Price
from evalmill.records import Call, Trace, total_usage
from evalmill.settings import Settings
from evalmill.store.checkpoint import Checkpoint, Entry
from evalmill.terminal import say

_BOOKED = fingerprint("an agent's reported usage")


class Prices:
    """A stated cost stands. Tokens are priced only by the user's figures, or by a model that is listed."""

    def __init__(self, model: ModelOption, settings: Settings) -> None:
        self._model = model
        self._given = {name: Price.parse(name, given) for name, given in settings.prices.items()}
        self._price_of = lru_cache(64)(self._find)

    def priced(self, call: Call) -> Call:
        usage = call.usage
        if usage.cost_usd is not None or usage.input_tokens is None or usage.output_tokens is None:
            return call
        name = call.model or self._model.name or None
        if not (price := self._price_of(name or "")):
            return replace(call, model=name)
        return replace(call, model=name, usage=price.applied(usage))

    def _find(self, name: str) -> Price | None:
        model = self._model
        if stated := model.pricing:
            cached = [] if stated.cached_per_1m is None else [stated.cached_per_1m]
            return Price.parse(name, [stated.input_per_1m, stated.output_per_1m, *cached])
        # A provider answers a request for a model with that model's name and a date.
        bare = model.name.rpartition("/")[2]
        names = [name, model.name] if bare and name.startswith(f"{bare}-20") else [name]
        for known in filter(None, names):
            for given, price in self._given.items():
                if known in (given, given.partition("/")[2]) or given == known.partition("/")[2]:
                    return price
        return next(filter(None, (_listed(known, model.provider) for known in names if known)), None)


def _listed(name: str, provider: str | None) -> Price | None:
    provider, bare = name.split("/", 1) if "/" in name else (provider, name)
    row = catalog.describe(provider, bare) if provider else catalog.lookup(name)
    return Price.listed(row) if row else None


def book(ctx: Context, calls: list[Call], turn_so_far: list[Call]) -> None:
    """Add to the run's spend at once, since the task may never have an answer to store these calls with."""
    receipt = Trace(calls=calls, state=_known_cost(turn_so_far), started_at=time.time())
    ctx.session.checkpoint.keep(ctx.job, _BOOKED, Entry(answer=receipt))


def _dearest_booked(checkpoint: Checkpoint) -> float | None:
    receipts = (
        msgspec.json.decode(part["value"][place].as_py())["answer"]
        for part in checkpoint.memory.scan(["key", "value"])
        for place, key in enumerate(part["key"].to_pylist())
        if key == _BOOKED
    )
    return max((receipt["state"] for receipt in receipts), default=None)


def _known_cost(calls: list[Call]) -> float:
    return sum(call.usage.cost_usd or 0 for call in calls)


class Allowance:
    """An agent's cost is known only afterwards, so each turn reserves as much as the dearest so far."""

    def __init__(self, budget: Budget, checkpoint: Checkpoint) -> None:
        self._budget = budget
        self._dearest = _dearest_booked(checkpoint) if budget.spent else None
        self._has_warned = False

    async def reserve(self, ctx: Context) -> float:
        ctx.activity.clock.call_started()
        try:
            return await self._budget.reserve(1 if ctx.turn else 2, self._needed)
        finally:
            ctx.activity.clock.call_ended(0)

    def _needed(self, free: float, is_all: bool) -> float | None:
        if self._dearest is None:  # The first goes alone.
            return free if is_all and free > 0 else None
        return self._dearest if self._dearest <= free else None

    def settle(self, reserved: float, calls: list[Call]) -> None:
        cost = _known_cost(calls)
        if calls:
            self._dearest = max(self._dearest or 0, cost)
            if total_usage([call.usage for call in calls]).cost_usd is None and not self._has_warned:
                self._has_warned = True
                say(
                    "The agent does not report all that it costs, and --max-cost can count only what is known."
                )
        self._budget.settle(reserved, cost)
