"""Users' own stages."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from evalmill._util.hooks import Hook, definition_of, describe, resolve
from evalmill._util.redaction import redact
from evalmill.context import Context
from evalmill.context.attempt import Attempt
from evalmill.context.session import Session
from evalmill.errors import Halted, TaskError, UsageError, own_error_behind
from evalmill.execute.agent import DEFAULT_CONCURRENCY
from evalmill.execute.stage import unanswered
from evalmill.records import Failure, Trace, Verdict
from evalmill_pipeline import stages as engine

_BUILT_IN = ("setup", "execute", "judge", "aggregate")


@dataclass(frozen=True)
class Stage:
    """A step of your own that each attempt passes through, with its own concurrency.

    The function gets what it names of `attempt`, `task` and `ctx`, and changes the attempt in place.
    """

    function: Callable[..., Any]
    after: Literal["setup", "execute", "judge"] = "execute"
    name: str | None = None
    concurrency: int = DEFAULT_CONCURRENCY


class UserStages:
    """The `stages` setting, validated."""

    def __init__(self, given: Iterable[Any]) -> None:
        self._stages: dict[str, tuple[Stage, Hook]] = {}
        for each in given:
            found = resolve(each, "stage") if isinstance(each, str) else each
            stage = found if isinstance(found, Stage) else Stage(found)
            hook = Hook(stage.function, ("attempt", "task", "ctx"), "stage")
            name = stage.name or definition_of(stage.function).__name__
            if stage.after not in _BUILT_IN[:-1]:
                raise UsageError(
                    f"The stage {name!r} can come after setup, execute or judge, not {stage.after!r}."
                )
            if name in (*_BUILT_IN, *self._stages):
                raise UsageError(
                    f"Two stages are called {name!r}. Rename one, as in Stage(function, name=...)."
                )
            self._stages[name] = stage, hook
        self.answer_identity = self._identity("setup")
        """What the stages add to every agent's identity."""
        self.verdict_identity = self._identity("execute", "judge")

    def _identity(self, *places: str) -> dict[str, Any]:
        if not (chosen := [stage for stage, _ in self._stages.values() if stage.after in places]):
            return {}
        from evalmill._util.code_fingerprint import source_fingerprint

        return {"stages": [[stage.after, source_fingerprint(stage.function)] for stage in chosen]}

    def after(self, built_in: str, session: Session) -> list[engine.Stage]:
        return [
            engine.Stage(name, partial(_work, name, built_in, hook, session), stage.concurrency)
            for name, (stage, hook) in self._stages.items()
            if stage.after == built_in
        ]


async def _work(name: str, after: str, hook: Hook, session: Session, attempt: Attempt) -> Attempt | None:
    """Run one stage on an attempt, unless that is an error already or needs no setting up."""
    trace, verdict = attempt.trace, attempt.verdict
    has_error = (trace and trace.failure and not trace.failure.by_agent) or (
        verdict and verdict.status == "error"
    )
    if has_error or (trace and after == "setup"):
        return attempt
    try:
        session.caller.admit_work()
    except Halted:  # A plan runs none of it, and goes on to count the later stages' calls.
        return attempt
    activity = attempt.judging_activity() if trace else attempt.activity
    ctx = Context(attempt.job, session, activity, "judge" if trace else "tool")
    ctx.environment = attempt.ctx.environment
    error: BaseException | None = TimeoutError(f"It had not finished after {session.settings.timeout:g} s.")
    with ctx.own_timeout():
        try:
            await hook(attempt=attempt, task=attempt.task, ctx=ctx)
            error = ctx.outage or _misuse(attempt, trace, verdict)
        except (Exception, SystemExit) as raised:
            error = raised
    ctx.count_reported()
    if trace:
        attempt.judge_events += [event for event in activity.events if event.model_call]
    if error is None:
        return attempt
    if isinstance(own_error_behind(error), Halted | UsageError):
        ctx.blame(error, "stage", f"The stage {name!r}")
        attempt.release()
        return None
    kind = error.kind if isinstance(error, TaskError) else "stage_error"
    failure = Failure(name, kind, redact(f"The stage {name!r} raised {describe(error)}"))
    attempt.trace, attempt.verdict = trace or unanswered(attempt, failure), Verdict("error", failure=failure)
    return attempt


def _misuse(attempt: Attempt, trace: Trace | None, verdict: Verdict | None) -> TypeError | None:
    """What is wrong with an attempt that had this trace and this verdict before a stage changed it."""
    now = attempt.trace
    if (now or trace) and not (
        isinstance(now, Trace) and now.messages and isinstance(now.output, str | None)
    ):
        return TypeError("attempt.trace must stay a Trace with its events, and text as its output.")
    if (attempt.verdict or verdict) and not (isinstance(attempt.verdict, Verdict) and now):
        return TypeError("attempt.verdict must be a Verdict, on an attempt that has a trace.")
    return None
