import asyncio
import sys
import threading
from decimal import Decimal

import numpy as np
import pytest

from evalmill import Eval, Score, Task, Trace
from support.grading import context, grade, grader, verdict_on


@pytest.mark.parametrize(
    ("value", "score", "passed"),
    [
        (True, 1, True),
        (False, 0, False),
        (0.8, 0.8, True),
        (0, 0, False),
        (np.True_, 1, True),
        (np.float32(0.5), 0.5, False),
        (Decimal("0.9"), 0.9, True),
        (Score(0.1, True), 0.1, True),
        (Score(passed=False), 0, False),
        (Score(0.9), 0.9, True),
    ],
)
def test_what_a_check_may_return(value, score, passed):
    (found,) = grade(lambda output: value, "a").scores
    assert (found.score, type(found.score)) == (score, float)
    assert found.passed is passed


@pytest.mark.parametrize(
    "value", [None, "false", float("nan"), 7, -1, 10**400, [], {"score": 1}, Score(), Score(1, "no")]
)
def test_anything_else_is_an_error(value):
    verdict = grade(lambda output: value, "a")
    assert (verdict.status, verdict.score, verdict.failure.kind) == ("error", None, "check_error")


@pytest.mark.parametrize(
    "check", [lambda output: 1 / 0, lambda output: sys.exit(1), lambda output: next(iter(()))]
)
def test_a_check_that_raises_keeps_the_other_scores(check):
    verdict = grade([check, "exact"], "a", "a")
    assert (verdict.status, verdict.score, verdict.failure.stage) == ("error", None, "judge")
    assert [(score.score, score.passed) for score in verdict.scores] == [(None, None), (1, True)]


def test_a_check_gets_what_it_names():
    async def inspects(answer, expected, task, trace, state, environment):
        return Score(1, metrics={"seen": (answer, expected, task.input, trace.output, state, environment)})

    judging = grader(inspects)
    trace = Trace("<think>hm</think>a", state={"open": True})
    (score,) = verdict_on(judging, Task("q", "e"), trace, context(environment="env")).scores
    assert score.name == "inspects"
    assert score.metrics == {"seen": ["a", "e", "q", "<think>hm</think>a", {"open": True}, "env"]}
    assert judging.needs_environment and judging.runs_user_code


def test_a_plan_runs_no_check():
    calls = []
    assert (
        Eval(
            [{"input": "q", "output": "a"}], agent="recorded", checks=lambda output: calls.append(output)
        ).plan()["total"]
        == 1
    )
    assert not calls


def grade_all(judging, outputs):
    return asyncio.gather(*(judging.grade(Task("q"), Trace(output), context()) for output in outputs))


@pytest.mark.anyio
async def test_blocking_checks_run_side_by_side_even_after_many_cheap_ones():
    everyone = threading.Barrier(40)
    judging = grader(lambda output: output == "cheap" or everyone.wait(30) >= 0)
    verdicts = [*await grade_all(judging, ["cheap"] * 2000), *await grade_all(judging, ["blocks"] * 40)]
    assert {verdict.status for verdict in verdicts} == {"passed"}


@pytest.mark.anyio
async def test_a_stuck_check_holds_up_neither_the_others_nor_a_stop():
    release = threading.Event()
    judging = grader(lambda output: release.wait() if output == "stuck" else int(output) % 2 == 0)
    stuck = grade_all(judging, ["stuck"])
    verdicts = await grade_all(judging, map(str, range(500)))
    assert [verdict.status for verdict in verdicts] == ["passed", "failed"] * 250
    stuck.cancel()
    with pytest.raises(asyncio.CancelledError):
        await stuck
    release.set()
