"""`--until-decided`: tells when the gates and the ranking are settled.

Only an unbroken run of tasks from the start of the random order is used, so tasks that finish fast gain no
weight. An error counts against whichever conclusion is being tested.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any, Literal, NamedTuple

from evalmill.aggregate import stats
from evalmill.aggregate.confidence_sequence import Bet, anytime_interval
from evalmill.aggregate.types import EarlyDecision, PassRateEstimate
from evalmill.aggregate.variant_ref import baselines_for
from evalmill.config.gates import GateSettings
from evalmill.errors import UsageError
from evalmill.records import Status
from evalmill.store.manifest import VariantRecord

_GateKey = tuple[Literal["min_pass_rate", "baseline"], str]
"""A kind of gate, and a variant."""


class _TaskOutcome(NamedTuple):
    """How one variant's tries at one task went."""

    passes: int
    errors: int
    tries: int

    @property
    def worst(self) -> float:
        return self.passes / self.tries

    @property
    def best(self) -> float:
        return (self.passes + self.errors) / self.tries


class _RateGate:
    """The sequential test of `--min-pass-rate`."""

    def __init__(self, minimum: float, tasks: int, repeats: int, alpha: float) -> None:
        self._minimum = minimum
        self._above, self._below = Bet(minimum, tasks, alpha), Bet(1 - minimum, tasks, alpha)
        self._total = tasks * repeats
        self._fewest, self._most = 0, self._total

    def add(self, outcome: _TaskOutcome, task_id: str) -> None:
        self._above.add(outcome.worst)
        self._below.add(1 - outcome.best)
        self._fewest += outcome.passes
        self._most -= outcome.tries - outcome.passes - outcome.errors

    @property
    def met(self) -> bool | None:
        if self._fewest / self._total >= self._minimum:
            return True
        if self._most / self._total < self._minimum or self._below.won:
            return False
        return self._above.won or None


class _BaselineGate:
    """The sequential test of `--baseline`."""

    def __init__(self, rates: Mapping[str, float], tasks: int, alpha: float) -> None:
        self._rates = rates
        self._seen = self._paired = 0
        self._better, self._worse = Bet(0.5, tasks, alpha), Bet(0.5, tasks, alpha)

    def add(self, outcome: _TaskOutcome, task_id: str) -> None:
        before = self._rates.get(task_id)
        self._seen += 1
        self._paired += before is not None
        self._better.add(0.5 if before is None else (1 + outcome.worst - before) / 2)
        self._worse.add(0.5 if before is None else (1 + before - outcome.best) / 2)

    @property
    def met(self) -> bool | None:
        if self._seen > 2 * self._paired:  # With most tasks unpaired there is no comparison.
            return None
        return False if self._worse.won else self._better.won or None


class Decider:
    """Watches results until every gate is met or one is missed, and the best of several variants is known."""

    def __init__(
        self,
        gates: GateSettings,
        variants: list[str],
        tasks: int,
        repeats: int,
        records: Sequence[VariantRecord] = (),
    ) -> None:
        """`records` let the baseline's variants be matched by more than their names."""
        self._settings, self._variants, self._tasks, self._repeats = gates, variants, tasks, repeats
        minimum = gates.required_pass_rate
        # A minimum of 1 is settled by the first failure, with no chance of error to share out.
        gate_tests = len(variants) * ((0 < minimum < 1) + bool(gates.baseline))
        if not (minimum or gates.baseline or len(variants) > 1):
            raise UsageError(
                "--until-decided has nothing to decide. Give a --min-pass-rate above 0, a --baseline, "
                "or a second --model."
            )
        alpha = stats.ALPHA / max(1, 2 * gate_tests + len(variants) * (len(variants) > 1))
        self._gates: dict[_GateKey, _RateGate | _BaselineGate] = {}
        for variant in variants if minimum else ():
            self._gates["min_pass_rate", variant] = _RateGate(minimum, tasks, repeats, alpha)
        if gates.baseline:
            from evalmill.aggregate.pairing import task_rates

            sides, _ = baselines_for(gates.baseline, records or [VariantRecord(it, 0, {}) for it in variants])
            rates = {side: task_rates(side) for side in set(sides.values())}
            for variant, side in sides.items():
                self._gates["baseline", variant] = _BaselineGate(rates[side], tasks, alpha)
        self._duels = {pair: Bet(0.5, tasks, alpha) for pair in permutations(variants, 2)}
        self._waiting: dict[int, list[tuple[str, str, Status]]] = {}
        self._seen: dict[str, Counter[_TaskOutcome]] = {variant: Counter() for variant in variants}
        self._used = 0
        self._decision: dict[str, Any] | None = None

    def observe(self, position: int, variant: str, task_id: str, status: Status) -> dict[str, Any] | None:
        """Take one result, in any order. From the moment all is settled, return the decision."""
        if self._decision is None and position >= self._used:
            self._waiting.setdefault(position, []).append((variant, task_id, status))
            whole = len(self._variants) * self._repeats
            while self._decision is None and len(self._waiting.get(self._used, ())) >= whole:
                self._use(self._waiting.pop(self._used))
                self._used += 1
                self._decision = self._decide() if self._used < self._tasks else None
        return self._decision

    def _use(self, results: list[tuple[str, str, Status]]) -> None:
        outcomes = {}
        for variant, seen in self._seen.items():
            statuses = [status for name, _, status in results if name == variant]
            outcomes[variant] = _TaskOutcome(statuses.count("passed"), statuses.count("error"), len(statuses))
            seen[outcomes[variant]] += 1
        for (_, variant), gate in self._gates.items():
            gate.add(outcomes[variant], results[0][1])
        for (one, other), duel in self._duels.items():
            duel.add((1 + outcomes[one].worst - outcomes[other].best) / 2)

    def _decide(self) -> dict[str, Any] | None:
        met = {key: gate.met for key, gate in self._gates.items()}
        if None in met.values() and False not in met.values():
            return None
        beaten = {loser for (_, loser), duel in self._duels.items() if duel.won}
        for best in set(self._variants) - beaten:
            if all(duel.won for (winner, _), duel in self._duels.items() if winner == best):
                return dict(self._describe(met, best if self._duels else None))
        return None

    def _describe(self, met: Mapping[_GateKey, bool | None], best: str | None) -> EarlyDecision:
        return {
            "tasks_used": self._used,
            "tasks": self._tasks,
            "min_pass_rate": self._settings.required_pass_rate,
            "baseline": self._settings.baseline,
            "gates": [{"gate": gate, "variant": variant, "met": met[gate, variant]} for gate, variant in met],
            "best": best,
            "headlines": {variant: _headline(seen) for variant, seen in self._seen.items()},
        }


def _headline(seen: Counter[_TaskOutcome]) -> PassRateEstimate:
    tries: Counter[tuple[int, int]] = Counter()
    rates: dict[float, int] = Counter()
    for outcome, count in seen.items():
        if verdicts := outcome.tries - outcome.errors:
            tries[verdicts, outcome.passes] += count
            rates[outcome.passes / verdicts] += count
    rate = stats.pass_rate(tries)
    interval = anytime_interval(rates) if rates else None
    return {"pass_rate": rate.value, "interval": interval, "stderr": rate.stderr}
