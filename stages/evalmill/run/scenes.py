"""The stages of a run that has equipment or callbacks. A plain run pays for none of this."""

import dataclasses
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import msgspec

from evalmill._util.clock import Clock
from evalmill._util.jsonio import fingerprint
from evalmill._util.terminal import say
from evalmill.context import Context
from evalmill.errors import Halted
from evalmill.execute.stage import Executor, not_set_up
from evalmill.records import Call, Job, Result, Trace, Verdict
from evalmill.run.prepared_run import PreparedRun
from evalmill.session import Session
from evalmill.setup.environments import Lease
from evalmill.setup.jobs import Ticket, make_job
from evalmill.store.checkpoint import Step
from evalmill_pipeline.stages import Stage


@dataclass(slots=True)
class Scene:
    """One job on its way through the stages."""

    job: Job
    ctx: Context
    lease: Lease | None = None
    trace: Trace | None = None
    result: Result | None = None

    def release(self) -> None:
        if self.lease:
            self.lease.released.set()


class Scenes:
    def __init__(
        self,
        work: PreparedRun,
        session: Session,
        executor: Executor,
        judge: Callable[[tuple[Job, Trace], Any], Awaitable[Result | None]],
        aggregate: Callable[[Result], Awaitable[None]],
    ) -> None:
        self._session = session
        self._executor = executor
        self._grade = judge
        self._keep = aggregate
        self._equipment = work.equipment
        self._environments = work.equipment.environments if work.equipment else None
        self._judges_live = work.grader.needs_environment
        self._has_said_why = False
        if work.callbacks and not session.planned:
            session.announce = work.callbacks.announce

    def opened(self) -> AbstractAsyncContextManager[None]:
        return self._equipment.opened() if self._equipment else nullcontext()

    def in_place_of(self, plain: list[Stage]) -> list[Stage]:
        steps = (self._set_up, self._execute, self._judge, self._aggregate)
        stages = [
            dataclasses.replace(stage, work=self._as_work(stage.name, step))
            for stage, step in zip(plain, steps, strict=True)
        ]
        stages[0].concurrency = self._environments.most if self._environments else 1
        return stages

    def _as_work(
        self, stage: str, step: Callable[[Scene], Awaitable[bool]]
    ) -> Callable[[Any], Awaitable[Any]]:
        """A step says whether its job goes on. One that does not stays pending."""
        announce = self._session.announce

        async def work(item: Scene | Ticket) -> Scene | None:
            scene = item if isinstance(item, Scene) else await self._begin(make_job(item))
            if announce:
                await announce("stage_start", scene.job, stage=stage)
            goes_on = await step(scene)
            if announce:
                await announce("stage_end", scene.job, stage=stage)
                if stage == "aggregate":
                    await announce("task_end", scene.job, result=scene.result)
            if not goes_on:
                scene.release()
            return scene if goes_on else None

        return work

    async def _begin(self, job: Job) -> Scene:
        if self._session.announce:
            await self._session.announce("task_start", job)
        return Scene(job, Context(job, self._session, "agent"))

    async def _set_up(self, scene: Scene) -> bool:
        scene.trace = self._executor.stored(scene.job)
        if self._judges_live and scene.trace and not scene.trace.failure:
            self._recall_verdict(scene, scene.trace)
        if scene.trace or not self._equipment:
            return True
        scene.ctx.activity.tools = self._equipment.tools
        if not self._environments or self._session.planned:
            return True
        scene.lease = await self._environments.lease(scene.ctx)
        if not scene.lease or isinstance(scene.lease.fault, Halted):
            return False
        if scene.lease.fault:
            scene.trace = not_set_up(scene.ctx, scene.lease.fault)
        return True

    def _recall_verdict(self, scene: Scene, trace: Trace) -> None:
        """A verdict on a live environment is kept, since the stored answer is not enough to reach it again."""
        if kept := self._session.checkpoint.step(scene.job, _verdict_key(scene.job)):
            scene.result = Result(scene.job, trace, *msgspec.convert(kept.value, tuple[Verdict, list[Call]]))
            return
        scene.trace = None
        if not self._has_said_why:
            self._has_said_why = True
            say(
                "A check needs the live environment, so the agent goes through its unjudged tasks again. "
                "Model calls made through evalmill are remembered, and not paid for twice."
            )

    async def _execute(self, scene: Scene) -> bool:
        if not scene.trace:
            scene.ctx.activity.clock = Clock()  # Neither setting up nor queueing is the agent's time.
            read_state = scene.lease.read_state if scene.lease else _unopened if self._environments else None
            scene.trace = await self._executor.run(scene.ctx, read_state)
        if not self._judges_live:
            scene.release()
        return scene.trace is not None

    async def _judge(self, scene: Scene) -> bool:
        if scene.trace and not scene.result:
            environment = scene.ctx.environment if self._judges_live else None
            scene.result = result = await self._grade((scene.job, scene.trace), environment)
            if self._judges_live and scene.lease and result and result.verdict.status != "error":
                kept = Step((result.verdict, result.judge_calls), 0.0)
                self._session.checkpoint.keep_step(scene.job, _verdict_key(scene.job), kept)
        scene.release()
        return scene.result is not None

    async def _aggregate(self, scene: Scene) -> bool:
        assert scene.result
        await self._keep(scene.result)
        return True


async def _unopened() -> None:
    """The state of an environment in a plan, which opens none."""


def _verdict_key(job: Job) -> int:
    return fingerprint("verdict", job.result_key)
