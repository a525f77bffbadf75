"""The one list of stages that every attempt travels through."""

import dataclasses
import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Protocol, runtime_checkable

from evalmill._util.jsonio import encode
from evalmill.context.attempt import Attempt
from evalmill.context.session import Announce, Session
from evalmill.records import Job
from evalmill.run.evaluation import Evaluation
from evalmill.run.runner import Runner
from evalmill_pipeline.memory import MemoryLimit
from evalmill_pipeline.stages import Pipeline, Stage, StageStats

MAX_BYTES = 140_000_000
"""The size of all tasks under way. Each is in memory two or three times: as itself, as a request, and translated."""
MAX_JUDGED_BYTES = 100_000_000
"""Less, since a judge's prompt is another copy."""
MAX_BATCHED_BYTES = 256_000_000
"""More, since a task that is held back then waits hours for another batch."""


@runtime_checkable
class DeferringCaller(Protocol):
    """A caller whose replies take hours, so that far more attempts wait than work."""

    def widened(self, stage: Stage) -> Stage:
        """The stage, with room for the attempts that only wait."""

    def opened(self, stats: Callable[[], list[StageStats]]) -> AbstractAsyncContextManager[None]:
        """A context in which it sends calls and collects replies."""

    def waiting_for(self) -> str:
        """What it is waiting for, in words."""


class Flow:
    """Takes jobs through setup, execute, judge and aggregate, with users' own stages between them."""

    def __init__(
        self,
        evaluation: Evaluation,
        session: Session,
        runner: Runner,
        jobs: Iterable[Job],
        aggregate: Callable[[Attempt], Awaitable[None]],
        metered: Callable[[Stage], Stage] | None = None,
    ) -> None:
        self._runner = runner
        self.deferring = session.caller if isinstance(session.caller, DeferringCaller) else None
        stages: list[Stage] = []
        for name, work in (("setup", runner.set_up), ("execute", runner.execute), ("judge", runner.judge)):
            stages += [
                Stage(name, work, partial(runner.concurrency, name)),
                *evaluation.stages.after(name, session),
            ]
        stages.append(Stage("aggregate", aggregate))
        if not (session.announce or self.deferring):
            stages[0].is_inline, stages[-1].is_inline = not evaluation.resources, True
        if metered:
            stages = [*map(metered, stages)]
        if session.announce:
            stages = [_announced(stage, session.announce) for stage in stages]
        if self.deferring:
            stages[1:-1] = map(self.deferring.widened, stages[1:-1])
        shared = len(session.settings.system or "")
        most = MAX_JUDGED_BYTES if evaluation.grader.models else MAX_BYTES
        self.memory = MemoryLimit(MAX_BATCHED_BYTES if self.deferring else most, partial(_size, shared))
        self.pipeline = Pipeline((Attempt(job, session) for job in jobs), stages, self.memory)

    async def run(self, agents_have_work: bool) -> None:
        async with (
            self._runner.opened(agents_have_work),
            self.deferring.opened(self.pipeline.stats) if self.deferring else nullcontext(),
        ):
            await self.pipeline.run()


def _size(shared: int, attempt: Attempt) -> int:
    """One emoji makes Python take four bytes for each character of a text, so that may be more than its JSON."""
    task = attempt.job.task
    return shared + max(len(encode(task)), sys.getsizeof(task.input))


def _announced(stage: Stage, announce: Announce) -> Stage:
    """The stage, with callbacks told of it."""

    async def work(attempt: Attempt) -> Attempt | None:
        if stage.name == "setup":
            await announce("task_start", attempt.job)
        await announce("stage_start", attempt.job, stage=stage.name)
        going_on: Attempt | None = await stage.work(attempt)
        await announce("stage_end", attempt.job, stage=stage.name)
        if stage.name == "aggregate":
            await announce("task_end", attempt.job, result=attempt.result)
        return going_on

    return dataclasses.replace(stage, work=work)
