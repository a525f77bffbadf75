"""From a report's evaluations to evalmill's verdict."""

from collections import Counter
from typing import Any, TypeGuard

import msgspec

from evalmill.context import Context
from evalmill.errors import Fault
from evalmill.records import Call, Score, Trace

_VERDICTS = ("passed", "correct", "success")


async def evaluators(trace: Trace, ctx: Context) -> Score:
    """They have run already, since they need the live agents and environment."""
    if calls := trace.state.get("judge_calls"):
        ctx.activity.calls += msgspec.convert(calls, list[Call])
    given = trace.state["report"]["eval"]
    results = [each for each in (given if isinstance(given, list) else [given]) if isinstance(each, dict)]
    findings = [
        finding for result in results if (finding := _finding(result, ctx.session.settings.threshold))
    ]
    if not findings:
        raise Fault(
            "no_verdict",
            "No evaluator returned `passed`, or a `score` from 0 to 1. Their values are in the task's report.",
        )
    score = sum(score for _, score in findings) / len(findings)
    return Score(score, all(passed for passed, _ in findings), metrics=_metrics(results))


def _finding(result: dict[str, Any], threshold: float) -> tuple[bool, float] | None:
    passed = bool(result["passed"]) if result.get("passed") in (0, 1) else None
    if passed is None:
        passed = next((result[name] for name in _VERDICTS if isinstance(result.get(name), bool)), None)
    if _is_share(score := result.get("score")):
        return (score >= threshold if passed is None else passed), float(score)
    return None if passed is None else (passed, float(passed))


def _is_share(score: Any) -> TypeGuard[float]:
    return isinstance(score, int | float) and 0 <= score <= 1


def _metrics(results: list[dict[str, Any]]) -> dict[str, Any]:
    """A name that several evaluators use gets each one's number, as in `score_2`."""
    if len(results) == 1:
        used = ("passed", "score") if _is_share(results[0].get("score")) else ("passed",)
        return {name: value for name, value in results[0].items() if name not in used}
    uses = Counter(name for result in results for name in result)
    return {
        name if uses[name] == 1 else f"{name}_{number}": value
        for number, result in enumerate(results, 1)
        for name, value in result.items()
    }
