"""A test of a mean that stays valid however often it is looked at.

Several gamblers each stake a fixed share of their wealth on every value being above a level. If the mean
is not above it, the chance that their average wealth ever grows 1/alpha-fold is at most alpha, by Ville's
inequality.
"""

from collections.abc import Mapping
from math import exp, log

from evalmill.aggregate.stats import ALPHA, boundary

# The best stake grows with the true gap, which is unknown, so they span the gaps that can be told.
_STAKES = (0.015, 0.04, 0.1, 0.2, 0.4, 0.8)


class Bet:
    """That values from 0 to 1, drawn in random order from `population` of them, average above `level`."""

    def __init__(self, level: float, population: int, alpha: float) -> None:
        self._level = level
        self._goal = len(_STAKES) / alpha
        self._wealth = [1.0] * len(_STAKES)
        self._left = population
        self._owed = level * population
        self.won = False

    def add(self, value: float) -> None:
        # Low values so far raise the mean of those left. Betting against the higher of the two means
        # keeps the test valid both for these tasks and for the wider set that they stand for.
        level = max(self._level, self._owed / max(1, self._left))
        self._left -= 1
        self._owed -= value
        if not self.won and 0 < level < 1:
            gain = value / level - 1
            self._wealth = [
                wealth * (1 + stake * gain) for wealth, stake in zip(self._wealth, _STAKES, strict=True)
            ]
            self.won = sum(self._wealth) >= self._goal


def anytime_interval(values: Mapping[float, int]) -> list[float]:
    """A 95% interval for the mean of values given with their counts, valid whenever sampling was stopped."""
    mirrored = {1 - value: count for value, count in values.items()}
    return [_lower_end(values), 1 - _lower_end(mirrored)]


def _lower_end(values: Mapping[float, int]) -> float:
    def refuted(level: float) -> bool:
        logs = (
            sum(count * log(1 + stake * (value / level - 1)) for value, count in values.items())
            for stake in _STAKES
        )
        return sum(exp(min(each, 100.0)) for each in logs) >= len(_STAKES) / (ALPHA / 2)

    mean = sum(value * count for value, count in values.items()) / sum(values.values())
    return boundary(refuted, mean, 0.0) if mean else 0.0
