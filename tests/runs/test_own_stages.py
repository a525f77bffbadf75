"""Users' own stages and Agent classes."""

import time
from pathlib import Path

import anyio
import pytest

from evalmill import Agent, Eval, Stage, UsageError, Verdict
from support.driving import calls_made, rows, sum_cases, write_cases


def test_stages_run_in_their_places_with_their_own_concurrency(provider):
    provider()
    at_once, seen = [0, 0], []

    def retrieve(task, ctx):
        ctx.scratch["note"] = task.expected

    async def shout(attempt, ctx):
        at_once[0] += 1
        at_once[1] = max(at_once)
        await anyio.sleep(0.01)
        await ctx.chat("openai/editor", "Hello")
        attempt.trace.output += "!"
        at_once[0] -= 1

    def overrule(attempt):
        seen.append(attempt.verdict.status)
        attempt.verdict = Verdict("failed", 0.0) if attempt.task.id == "sum-0" else attempt.verdict

    stages = [Stage(overrule, "judge"), Stage(shout, concurrency=2), Stage(retrieve, "setup", "lookup")]
    run = Eval(
        sum_cases(6),
        agent=lambda ctx: ctx.scratch["note"],
        stages=stages,
        checks=lambda output, expected: output == f"{expected}!",
    ).run("run")
    assert [stage["name"] for stage in run.summary["stages"]] == [
        "setup",
        "lookup",
        "execute",
        "shout",
        "judge",
        "overrule",
        "aggregate",
    ]
    assert (seen, at_once[1]) == (["passed"] * 6, 2)
    assert [row["status"] for row in rows("run")] == ["failed"] + ["passed"] * 5
    assert sum(row["name"] == "openai/editor" for row in rows("run", "traces")) == 6


def test_an_edited_stage_sees_the_stored_answers_and_pays_nothing(provider, evalmill):
    server = provider()
    command = ["run", write_cases("c.jsonl", sum_cases(3)), "--model", "openai/a", "--check", "number"]
    for mark, paid in (("!", 3), ("???", 0)):
        Path("mine.py").write_text(f"def mark(attempt):\n    attempt.trace.output += {mark!r}\n")
        with calls_made(server) as made:
            evalmill("plan", *command[1:], "--stage", "mine:mark", "--out", "run")
            evalmill(*command, "--stage", "mine:mark", "--out", "run")
        assert (made["agent"], rows("run")[1]["output"]) == (paid, f"The answer is 8.{mark}")


@pytest.mark.parametrize("after", ["setup", "execute", "judge"])
@pytest.mark.parametrize(
    "fault",
    [lambda attempt: 1 / 0, lambda attempt: time.sleep(1), lambda attempt: setattr(attempt, "trace", "text")],
)
def test_a_stage_that_breaks_is_an_error_and_never_a_score(after, fault):
    stage = Stage(fault, after, "mine")
    run = Eval(sum_cases(1), agent=lambda input: "7", stages=[stage], checks="number", timeout=0.3).run("run")
    assert (run.exit_code, rows("run")[0]["status"], rows("run")[0]["error_stage"]) == (3, "error", "mine")


@pytest.mark.parametrize(
    "stage", [Stage(print, "aggregate", "mine"), Stage(lambda attempt: None, name="judge")]
)
def test_a_stage_with_no_place_or_a_taken_name_is_refused(stage):
    with pytest.raises(UsageError, match="stage"):
        Eval(sum_cases(1), agent=lambda input: "7", stages=[stage], checks="number").run("run")


def test_an_agent_class_is_run_again_when_its_identity_changes():
    class Fixed(Agent):
        name = "fixed"

        def __init__(self, text):
            self.identity, self.calls = {"text": text}, 0

        async def answer(self, task, ctx):
            self.calls += 1
            return self.identity["text"]

    for text, calls, status in (("7", 1, "passed"), ("7", 0, "passed"), ("8", 1, "failed")):
        Eval(sum_cases(1), agent=(agent := Fixed(text)), checks="number", version="1").run("run")
        assert (agent.calls, rows("run")[0]["variant"], rows("run")[0]["status"]) == (calls, "fixed", status)
