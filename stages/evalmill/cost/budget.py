"""The cap on a run's cost. A call reserves the most it can cost before it is sent."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from evalmill._util.halt import Halt
from evalmill.errors import Halted
from evalmill.records import Usage
from evalmill_pipeline.ratelimit.waiting import WaitQueue

_ROUNDING = 1e-9
_REAL_SHARE = 0.3
_RATE_HEADROOM = 2
"""A router may send the next call to a dearer host."""
_MOST_OUTPUT_RATIO = 10
"""An output token is taken to cost from one to this many input tokens."""


AskAmount = Callable[[float, bool], float | None]
"""Given the USD that are free, and whether that is all there will be, returns a sum to reserve or None to wait."""


@dataclass(slots=True)
class _Claim:
    ask: AskAmount
    amount: float = 0.0


class Budget:
    """What a run has spent and reserved under --max-cost, and the calls that wait for room."""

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
        self.seen_rates: dict[str, tuple[float, float]] = {}
        """For each model, the most that its replies' costs suggest an input and an output token may cost."""
        self.waited_s = 0.0
        """Seconds during which some call was waiting."""
        self._served_at: float | None = None
        self._reserved = 0.0
        self._holders = 0
        self._halt = halt
        self._queue: WaitQueue[_Claim] = WaitQueue(self._serve, lambda claim: self.settle(claim.amount, 0))
        halt.subscribe(self._queue.close)

    async def reserve(self, rank: int, ask: AskAmount) -> float:
        """Wait until `ask` names a sum, then reserve and return it. Halts the run if it never can."""
        claim = _Claim(ask)
        await self._queue.wait(claim, rank)
        return claim.amount

    def hold(self, amount: float) -> None:
        """Reserve this much without waiting, as for a call that has been sent already."""
        self._holders += 1
        self._reserved += amount

    def settle(self, reserved: float, cost: float) -> None:
        """Release a reservation, and count what the call cost."""
        self._holders -= 1
        self._reserved = self._reserved - reserved if self._holders else 0.0
        self.spent += cost
        self._serve()

    def charge(self, cost: float) -> None:
        """Count a cost that nothing was reserved for."""
        self.spent += cost

    def learn_rates(self, model: str, usage: Usage) -> None:
        """Bound a model's rates by what one reply cost."""
        if usage.cost_usd is None or not usage.input_tokens:
            return
        tokens_in = max(1, usage.input_tokens - (usage.cached_tokens or 0))
        tokens_out, cost = usage.output_tokens or 0, _RATE_HEADROOM * usage.cost_usd
        per_input, per_output = self.seen_rates.get(model, (0.0, 0.0))
        self.seen_rates[model] = (
            max(per_input, cost / (tokens_in + tokens_out)),
            max(per_output, cost / (tokens_in / _MOST_OUTPUT_RATIO + tokens_out)),
        )

    def bottleneck(self, seconds: float) -> tuple[str, str] | None:
        """The option's name and advice, if calls waited for much of a run this long."""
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
        while claim := self._queue.first():
            amount = claim.ask(self.cap + _ROUNDING - self.spent - self._reserved, not self._holders)
            if amount is None:
                if not self._holders:
                    self.run_out()
                break
            self.hold(amount)
            self._queue.release().amount = amount
        self._served_at = now if self._queue else None

    @property
    def is_spent(self) -> bool:
        """Whether the costs that are known have reached the cap."""
        return self.spent - self.unrecorded >= self.cap - _ROUNDING

    def run_out(self) -> Halted:
        """Stop the run."""
        assumed = f" and ${self.unrecorded:.4g} more is held for requests of unknown cost"
        return self._halt(
            "budget",
            f"${max(0, round(self.spent - self.unrecorded, 12)):.4g} of the ${self.cap:g} budget is spent"
            f"{assumed if self.unrecorded else ''}, and the next call could cost more than is left. "
            "Raise --max-cost to go on.",
        )
