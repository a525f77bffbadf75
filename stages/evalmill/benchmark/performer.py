"""Performing one job: a repetition in a thread, held to its time limit."""

import asyncio
import copy
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import anyio

from evalmill.benchmark import scope
from evalmill.benchmark.announcer import Announcer
from evalmill.benchmark.errors import TaskExecutionStatus as Status
from evalmill.benchmark.errors import TaskTimeoutError
from evalmill.benchmark.repetition import Repetition
from evalmill.benchmark.reports import with_task
from evalmill.benchmark.tasks import DATA, Task, TimeoutAction, rebuilt
from evalmill.benchmark.tracing import trace_of
from evalmill.clock import LOOK_EVERY_S
from evalmill.context import Context
from evalmill.errors import Halted, UsageError
from evalmill.hooks import in_thread
from evalmill.judge.offload import Offload
from evalmill.records import Trace

if TYPE_CHECKING:
    from evalmill.benchmark.base import Benchmark


def longest_limit(task: Task) -> float:
    """`extend` doubles the limit, once for each retry."""
    protocol = task.protocol
    doublings = max(protocol.max_retries, 1) if protocol.timeout_action is TimeoutAction.EXTEND else 0
    return (protocol.timeout_seconds or 0) * float(2**doublings)


class Performer:
    def __init__(
        self,
        benchmark: "Benchmark",
        tasks: Mapping[str, Task],
        agent_data: Mapping[str, Any],
        announcer: Announcer,
        timeout_s: float,
        *,
        serves: bool,
    ) -> None:
        self._benchmark, self._tasks, self._agent_data = benchmark, tasks, agent_data
        self._announcer, self._timeout_s, self._serves = announcer, timeout_s, serves
        self.fatal: BaseException | None = None
        """To be raised once the run is saved."""
        self.halted: Halted | None = None
        self._offload: Offload | None = None

    async def __call__(self, ctx: Context) -> Trace:
        if not self._serves:
            return await self._attempts(ctx, None)
        from evalmill.frameworks.relay import Relay

        relay = Relay(ctx)
        try:
            trace = await self._attempts(ctx, await relay.open())
        finally:
            relay.close()
        if isinstance(relay.trouble, UsageError):
            self.fatal = self.fatal or relay.trouble
            raise relay.trouble
        return trace

    async def _attempts(self, ctx: Context, endpoint: Any) -> Trace:
        task = self._tasks[ctx.task.id]
        is_retried = task.protocol.timeout_action is TimeoutAction.RETRY
        retries = max(task.protocol.max_retries, 1) if is_retried else 0
        for attempt in range(retries + 1):
            repetition = Repetition(self._benchmark, self._own_copy(task), self._agent_data[ctx.task.id], ctx)
            repetition.endpoint = endpoint
            trace = await self._within_limit(
                repetition, functools.partial(self._perform, repetition, attempt)
            )
            if not repetition.is_abandoned:
                break
            is_last = attempt == retries or repetition.phase != "execute"
            with anyio.move_on_after(self._timeout_s):
                trace = await in_thread(
                    functools.partial(self._conclude if is_last else Repetition.close, repetition)
                )
            if is_last:
                break
        if stop := repetition.stop:
            self.halted = stop if isinstance(stop, Halted) else None
            self.fatal = self.fatal or (stop if isinstance(stop, UsageError) else None)
            raise stop
        if repetition.error and self._is_fatal(repetition.status):
            self.fatal = self.fatal or repetition.error
            ctx.session.models.halt("failed", "The benchmark was told to stop at such an error.")
        if trace is None:
            raise ctx.blame(
                TimeoutError("It did not return."), "timeout", "A callback, or closing the environment,"
            )
        ctx.activity.outage = None  # The trace's own failure says the same, and comes with the report.
        ctx.activity.clock.add(repetition.work_s - ctx.activity.clock.elapsed_s)
        return trace

    def _own_copy(self, task: Task) -> Task:
        """So that what one repetition does to the task's data is not there for the next."""
        if task.is_frozen or (self._benchmark.n_task_repeats == 1 and not task.protocol.timeout_seconds):
            return task
        own = copy.copy(task)
        vars(own).update({name: rebuilt(getattr(task, name)) for name in DATA})
        return own

    async def _within_limit(self, repetition: Repetition, work: Any) -> Trace | None:
        clock, loop = repetition.ctx.activity.clock, asyncio.get_running_loop()
        agents_limit_s = longest_limit(repetition.task) or self._timeout_s

        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            limit_s = agents_limit_s if repetition.phase == "execute" else self._timeout_s
            if (elapsed_s := clock.elapsed_s) > limit_s and not clock.is_waiting:
                message = f"It had not finished after {limit_s:g} s of work."
                repetition.error = TaskTimeoutError(message, elapsed=elapsed_s, timeout=limit_s)
                repetition.is_abandoned = True
                waiting.cancel()
            else:
                timer = loop.call_later(LOOK_EVERY_S, look)

        timer = loop.call_later(LOOK_EVERY_S, look)
        try:
            with anyio.CancelScope() as waiting:
                trace: Trace | None = await self._threads().run(work)
                return trace
        except BaseException:
            repetition.is_abandoned = True
            raise
        finally:
            timer.cancel()
        repetition.stop_clock()
        return None

    def _threads(self) -> Offload:
        """An adaptive queue's steps each have an event loop of their own."""
        if self._offload is None or self._offload.loop is not asyncio.get_running_loop():
            self._offload = Offload()
        return self._offload

    def _perform(self, repetition: Repetition, attempt: int) -> Trace | None:
        scope.current.set(repetition)
        if self._benchmark.callbacks and not attempt:
            self._announcer.repetition_started(repetition.task, repetition.ctx.repeat)
        repetition.run()
        if repetition.is_abandoned:
            repetition.close()
            return None
        return self._conclude(repetition)

    def _conclude(self, repetition: Repetition) -> Trace | None:
        scope.current.set(repetition)
        try:
            report = repetition.stored_report()
            trace = trace_of(repetition, report)
        except Exception as error:  # A trace that holds itself, say.
            repetition.give_up(error)
            report = repetition.stored_report()
            trace = trace_of(repetition, report)
        finally:
            repetition.close()
        if self._benchmark.callbacks and not repetition.stop:
            task = repetition.task
            self._announcer.repetition_ended(task, with_task(report, task, repetition.ctx.repeat))
        return trace

    def _is_fatal(self, status: Status) -> bool:
        benchmark = self._benchmark
        if status is Status.SETUP_FAILED:
            return benchmark.fail_on_setup_error
        return (
            benchmark.fail_on_evaluation_error
            if status is Status.EVALUATION_FAILED
            else benchmark.fail_on_task_error
        )
