"""The four stages, joined."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio

from evalmill.context import Context
from evalmill.errors import Halted
from evalmill.execute.agent import DEFAULT_CONCURRENCY
from evalmill.execute.stage import Executor
from evalmill.records import Failure, Job, Result, Task, Trace, Verdict
from evalmill.run.prepared_run import PreparedRun
from evalmill.session import Session
from evalmill.setup.jobs import Ticket, make_job
from evalmill_pipeline.stages import Pipeline, Stage


class Flow:
    def __init__(
        self,
        work: PreparedRun,
        session: Session,
        is_kept: bytes,
        aggregate: Callable[[Result], Awaitable[None]],
        executor: Executor | None = None,
    ) -> None:
        self._work = work
        self._session = session
        session.settings = work.settings
        user = work.equipment.user if work.equipment else None
        self._executor = executor or Executor(work.agents, session, user)
        # Built-in checks cannot hang: their calls and their patterns have timeouts of their own.
        self._grade = self._grade_in_time if work.grader.runs_user_code else work.grader.grade
        stages = [
            Stage("setup", self._set_up),
            Stage("execute", self._executor.execute, self._executor.concurrency),
            Stage("judge", self.judge, self._judge_concurrency if work.grader.waits else 1),
            Stage("aggregate", aggregate),
        ]
        self._scenes = None
        if work.equipment or work.callbacks:
            from evalmill.run.scenes import Scenes

            self._scenes = Scenes(work, session, self._executor, self.judge, aggregate)
            stages = self._scenes.in_place_of(stages)
        self.stages = stages
        self._gating = None
        if session.batches:
            from evalmill.batch.stages import Gating

            self._gating = Gating(work, session.batches)
            stages = self._gating.in_place_of(stages)
        self.pipeline = Pipeline(work.tickets(is_kept), stages)

    async def run(self, agents_have_work: bool) -> None:
        async with self.opened(agents_have_work):
            await self.pipeline.run()

    @asynccontextmanager
    async def opened(self, agents_have_work: bool) -> AsyncIterator[None]:
        """The stages can work for as long as the block lasts."""
        models, work = self._session.models, self._work
        agents_have_work |= work.grader.needs_environment and not self._session.planned
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(models)
            for agent in work.agents if agents_have_work else ():
                await stack.enter_async_context(agent.opened(models))
            if self._scenes:
                await stack.enter_async_context(self._scenes.opened())
            if self._gating:
                await stack.enter_async_context(self._gating.opened(self.pipeline.stats))
            async with alongside(self._executor.enforce_timeouts):
                yield

    async def _set_up(self, ticket: Ticket) -> Job:
        return make_job(ticket)

    async def judge(self, answered: tuple[Job, Trace], environment: Any = None) -> Result | None:
        job, trace = answered
        ctx = Context(job, self._session, "judge")
        ctx.environment = environment
        try:
            verdict = await self._grade(job.task, trace, ctx)
        except Halted:
            return None
        return Result(job, trace, verdict, ctx.activity.calls)

    async def _grade_in_time(self, task: Task, trace: Trace, ctx: Context) -> Verdict:
        with ctx.off_the_clock():
            return await self._work.grader.grade(task, trace, ctx)
        ctx.activity.is_over = True
        message = f"The checks had not finished after {self._work.settings.timeout:g} s of work."
        return Verdict("error", failure=Failure("judge", "timeout", message))

    def _judge_concurrency(self) -> int:
        return max(
            self._session.models.width("judge"), self._work.settings.concurrency or DEFAULT_CONCURRENCY
        )


@asynccontextmanager
async def alongside(*chores: Callable[[], Coroutine[Any, Any, Any]]) -> AsyncIterator[None]:
    """Run endless chores for as long as the block lasts."""
    async with anyio.create_task_group() as group:
        for chore in chores:
            group.start_soon(chore)
        yield
        group.cancel_scope.cancel()
