"""Weighted scores: a case's `min_score` and weights, applied only to what the case asserts."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec

from evalmill.errors import UsageError, did_you_mean
from evalmill.judge.base import Check
from evalmill.judge.steps import Step, combined
from evalmill.records import Score, Verdict

OUTPUT = "output_quality"
_WEIGHTS = {"tool_accuracy": 0.3, OUTPUT: 0.5, "sequence_correctness": 0.2}
_DIMENSIONS = {
    "tools": "tool_accuracy",
    "tool_sequence": "sequence_correctness",
    **dict.fromkeys(("contains", "not_contains", "regex", "json", "quality"), OUTPUT),
}


def dimension_of(check: object) -> str | None:
    return _DIMENSIONS.get(check.kind) if isinstance(check, Check) else None


def merged_weights(*layers: Mapping[str, float]) -> dict[str, float]:
    weights = _WEIGHTS | {name: weight for layer in layers for name, weight in layer.items()}
    for name, weight in weights.items():
        if name not in _WEIGHTS:
            raise UsageError(f"There is no weight {name!r}. {did_you_mean(name, _WEIGHTS)}")
        if not 0 <= weight <= 1:
            raise UsageError(f"The weight {name} is {weight}. Give a number from 0 to 1.")
    return weights


class Weighting(msgspec.Struct, forbid_unknown_fields=True):
    """Combines the verdicts of a case's checks into one weighted score, and holds it to `min_score`."""

    min_score: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None
    weights: dict[str, float] = {}

    @classmethod
    def of(cls, scoring: dict[str, Any], run_weights: Mapping[str, float]) -> "Weighting":
        try:
            own = msgspec.convert(scoring, cls)
        except msgspec.ValidationError as error:
            raise UsageError(f"The case's scoring is not valid: {error}.") from error
        return cls(own.min_score, merged_weights(run_weights, own.weights))

    def combine(self, steps: Sequence[Step], verdicts: list[Verdict]) -> Verdict:
        together = combined(verdicts)
        if together.score is None:
            return together
        found: dict[str, list[float]] = {}
        for step, verdict in zip(steps, verdicts, strict=True):
            if step.turn is None and (dimension := dimension_of(step.check)) and self.weights[dimension]:
                found.setdefault(dimension, []).append(verdict.score or 0.0)
        # The output's weakest score counts, so that text checks which all pass cannot lift the judge's mark.
        parts = {name: min(each) if name == OUTPUT else sum(each) / len(each) for name, each in found.items()}
        weighted = sum(self.weights[name] * part for name, part in parts.items())
        score = weighted / sum(self.weights[name] for name in parts) if parts else together.score
        points, needed = round(100 * score, 2), self.min_score or 0
        reason = f"{points:g} of 100; {needed:g} needed."
        total = Score(score, points >= needed, reason, "min_score", parts)
        status = together.status if total.passed else "failed"
        return Verdict(status, score, [*together.scores, total], together.failure)
