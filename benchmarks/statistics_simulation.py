"""Seeded simulations: how often intervals cover the truth, and how often and how soon --until-decided errs.

python benchmarks/statistics_simulation.py [--trials N]
"""

import argparse
import random
import statistics
import sys
from collections import Counter
from collections.abc import Sequence

from evalmill.aggregate import stats
from evalmill.aggregate.sequential import Decider
from evalmill.config.gates import GateSettings
from evalmill.records import Status


def _passes(rng: random.Random, chance: float, tries: int) -> int:
    return sum(rng.random() < chance for _ in range(tries))


def rate_coverage(rate: float, tasks: int, repeats: int, trials: int, likeness: float = 0.5) -> float:
    """`likeness` is the correlation between two tries of one task."""
    rng, size, covered = random.Random(1), 1 / likeness - 1, 0
    for _ in range(trials):
        chances = (
            rng.betavariate(rate * size, (1 - rate) * size) if repeats > 1 else rate for _ in range(tasks)
        )
        interval = stats.pass_rate(
            Counter((repeats, _passes(rng, each, repeats)) for each in chances)
        ).interval
        covered += interval is not None and interval[0] <= rate <= interval[1]
    return covered / trials


def difference_coverage(only_a: float, only_b: float, tasks: int, repeats: int, trials: int) -> float:
    """A task favours A or B with these chances; under repeats, a fifth of its tries are a coin's toss."""
    rng, covered = random.Random(2), 0
    noise = 0.2 if repeats > 1 else 0.0
    for _ in range(trials):
        kinds = rng.choices([(1, 0), (0, 1), (1, 1)], [only_a, only_b, 1 - only_a - only_b], k=tasks)
        if repeats == 1:
            interval = stats.mcnemar(kinds.count((1, 0)), kinds.count((0, 1)), tasks).interval
        else:
            passes = ([_passes(rng, abs(side - noise / 2), repeats) for side in kind] for kind in kinds)
            interval = stats.paired_t(Counter((b - a) / repeats for a, b in passes)).interval
        covered += interval is not None and interval[0] <= (only_b - only_a) * (1 - noise) <= interval[1]
    return covered / trials


def decisions(rates: Sequence[float], gate: float, tasks: int, trials: int) -> tuple[float, float, float]:
    """The share of wrong decisions, and the median and the 95th percentile of the share of calls made.

    Results arrive as 64 workers would deliver them if a failure took ten times as long as a pass.
    """
    rng, wrong, used = random.Random(3), 0, []
    names = [f"m{number}" for number in range(len(rates))]
    best = [name for name, rate in zip(names, rates, strict=True) if rate == max(rates)]
    for _ in range(trials):
        decider = Decider(GateSettings(min_pass_rate=gate), names, tasks, 1)
        arrivals: list[tuple[float, int, str, Status]] = []
        for name, rate in zip(names, rates, strict=True):
            passes = round(rate * tasks)
            order = rng.sample(range(tasks), tasks)
            arrivals += [
                (at + 64, at, name, "passed") if task < passes else (at + 640, at, name, "failed")
                for at, task in enumerate(order)
            ]
        last = tasks
        for time, position, name, status in sorted(arrivals):
            if decision := decider.observe(position, name, str(position), status):
                truths = [rate >= gate for rate in rates] if gate else []
                misjudged = [
                    each["met"] not in (None, truth)
                    for each, truth in zip(decision["gates"], truths, strict=True)
                ]
                wrong += any(misjudged) or (decision["best"] is not None and [decision["best"]] != best)
                last = min(tasks, int(time))  # All that was started by then is paid for.
                break
        used.append(last / tasks)
    return wrong / trials, statistics.median(used), statistics.quantiles(used, n=20)[-1]


def main() -> None:
    from harness import print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--trials", type=int, default=1000, help="for coverage; decisions take a fifth as many"
    )
    trials = parser.parse_args().trials
    sizes = [(100, 1), (1000, 1), (100, 5), (300, 3)]
    coverages = [
        (f"pass rate {rate}", tasks, repeats, rate_coverage(rate, tasks, repeats, trials))
        for rate in (0.1, 0.5, 0.8, 0.95)
        for tasks, repeats in sizes
    ] + [
        (f"difference {b} - {a}", tasks, repeats, difference_coverage(a, b, tasks, repeats, trials))
        for a, b in ((0.1, 0.1), (0.05, 0.15), (0.2, 0.3))
        for tasks, repeats in sizes[:3]
    ]
    print_table({"interval of": a, "tasks": b, "repeats": c, "covers %": 100 * d} for a, b, c, d in coverages)
    questions = [((0.9,), 0.8), ((0.7,), 0.8), ((0.6,), 0.5), ((0.8,), 0.8), ((0.795,), 0.8)]
    outcomes = [
        (rates, gate, *decisions(rates, gate, 10_000, trials // 5))
        for rates, gate in [*questions, ((0.45, 0.55), 0), ((0.8, 0.9), 0), ((0.7, 0.7), 0)]
    ]
    print_table(
        {
            "true rates": " and ".join(map(str, rates)),
            "gate": str(gate or "none"),
            "wrong %": 100 * wrong,
            "calls %, median": 100 * median,
            "calls %, 95th percentile": 100 * high,
        }
        for rates, gate, wrong, median, high in outcomes
    )
    met = all(abs(row[3] - 0.95) <= 0.02 for row in coverages) and all(row[2] <= 0.05 for row in outcomes)
    sys.exit(0 if met else "A coverage is outside 93 to 97%, or decisions are wrong over 5% of the time.")


if __name__ == "__main__":
    main()
