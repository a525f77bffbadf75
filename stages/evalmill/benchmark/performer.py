"""Performing one job: a repetition in a thread, held to its time limit."""

import asyncio
import copy
import functools
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import anyio

from evalmill._util.clock import LOOK_EVERY_S
from evalmill._util.threads import Pool, in_thread
from evalmill.benchmark import scope, signatures
from evalmill.benchmark.callbacks import Announcer
from evalmill.benchmark.errors import TaskExecutionStatus as Status
from evalmill.benchmark.errors import TaskTimeoutError
from evalmill.benchmark.repetition import Repetition
from evalmill.benchmark.tasks import DATA, Task, TimeoutAction, rebuilt
from evalmill.benchmark.tracing import trace_of, with_task
from evalmill.context import Context
from evalmill.errors import Halted, UsageError
from evalmill.records import Trace

if TYPE_CHECKING:
    from evalmill.benchmark.base import Benchmark

_QUICK_S = 0.001
"""A repetition that is over sooner is free to do again, and costs little more than two thread switches."""
_MAX_BACKLOG = 32


def longest_limit(task: Task) -> float:
    """`extend` doubles the limit, once for each retry."""
    protocol = task.protocol
    doublings = max(protocol.max_retries, 1) if protocol.timeout_action is TimeoutAction.EXTEND else 0
    return (protocol.timeout_seconds or 0) * float(2**doublings)


class _Workers:
    """One event loop's threads, and the sweep that leaves behind a repetition whose phase is out of time."""

    def __init__(self, count: int, timeout_s: float) -> None:
        self.pool = Pool(count)
        self._timeout_s = timeout_s
        self._waiting: dict[Repetition, asyncio.Timeout] = {}
        self._is_sweeping = False

    async def run(self, repetition: Repetition, work: functools.partial[Trace | None]) -> Trace | None:
        if not self._is_sweeping:
            self._is_sweeping = True
            self.pool.loop.call_later(LOOK_EVERY_S, self._sweep)
        repetition.ctx.clock.__enter__()  # It stands still until a thread is free.
        try:
            async with asyncio.timeout(None) as self._waiting[repetition]:
                return await self.pool.run(work)
        except TimeoutError:
            repetition.stop_clock()
            return None
        except BaseException:
            repetition.is_abandoned = True
            raise
        finally:
            del self._waiting[repetition]
            scope.live.pop(repetition.ctx, None)

    def _sweep(self) -> None:
        for repetition, waiting in self._waiting.items():
            clock = repetition.ctx.clock
            limit_s = (repetition.phase == "execute" and longest_limit(repetition.task)) or self._timeout_s
            if (elapsed_s := clock.elapsed_s) > limit_s and not (clock.is_paused or repetition.is_abandoned):
                message = f"It had not finished after {limit_s:g} s of work."
                repetition.error = TaskTimeoutError(message, elapsed=elapsed_s, timeout=limit_s)
                repetition.is_abandoned = True
                waiting.reschedule(0)
        self._is_sweeping = bool(self._waiting)
        if self._is_sweeping:
            self.pool.loop.call_later(LOOK_EVERY_S, self._sweep)


class Performer:
    def __init__(
        self,
        benchmark: "Benchmark",
        tasks: Mapping[str, Task],
        agent_data: Mapping[str, Any],
        announcer: Announcer,
        timeout_s: float,
    ) -> None:
        self._benchmark, self._tasks, self._agent_data = benchmark, tasks, agent_data
        self._announcer, self._timeout_s = announcer, timeout_s
        self._hooks, self._serves = signatures.hooks_of(benchmark), signatures.wants_endpoint(benchmark)
        self.fatal: BaseException | None = None
        """To be raised once the run is saved."""
        self.halted: Halted | None = None
        self.backlog = 0
        """While repetitions are quick, this many queue for the threads, which then take them without a pause."""
        self._news: set[Repetition] = set()
        """Those that have ended, and that the event loop must store, or stop for, before another starts."""
        self._workers: _Workers | None = None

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
        task, workers = self._tasks[ctx.task.id], self._workers_for(ctx)
        is_retried = task.protocol.timeout_action is TimeoutAction.RETRY
        retries = max(task.protocol.max_retries, 1) if is_retried else 0
        for attempt in range(retries + 1):
            repetition = Repetition(self._own_copy(task), ctx, self._hooks, endpoint)
            trace = await workers.run(repetition, functools.partial(self._perform, repetition, attempt))
            self._news.discard(repetition)
            if not repetition.is_abandoned:
                break
            is_last = attempt == retries or repetition.phase != "execute"
            trace = await self._wind_up(repetition, workers.pool, is_last=is_last)
            if is_last:
                break
        self._stop_if_need_be(repetition)
        if trace is None:
            raise ctx.blame(
                TimeoutError("It did not return."), "timeout", "A callback, or closing the environment,"
            )
        ctx.outage = None  # The trace's own failure says the same, and comes with the report.
        ctx.clock.add(repetition.work_s - ctx.clock.elapsed_s)
        return trace

    def _workers_for(self, ctx: Context) -> _Workers:
        """An adaptive queue's steps each have an event loop of their own."""
        if self._workers is None or self._workers.pool.loop is not asyncio.get_running_loop():
            count = ctx.settings.concurrency or self._benchmark.num_workers
            self._workers = _Workers(count, self._timeout_s)
        return self._workers

    def _own_copy(self, task: Task) -> Task:
        """So that what one repetition does to the task's data is not there for the next."""
        if task.is_frozen or (self._benchmark.n_task_repeats == 1 and not task.protocol.timeout_seconds):
            return task
        own = copy.copy(task)
        vars(own).update({name: rebuilt(getattr(task, name)) for name in DATA})
        return own

    async def _wind_up(self, repetition: Repetition, pool: Pool, *, is_last: bool) -> Trace | None:
        """One that timed out, on another thread. Meanwhile it keeps its worker's place."""
        trace, finish = None, self._conclude if is_last else Repetition.close
        pool.most -= 1
        try:
            with anyio.move_on_after(self._timeout_s):
                trace = await in_thread(functools.partial(finish, repetition))
        finally:
            pool.most += 1
        return trace

    def _stop_if_need_be(self, repetition: Repetition) -> None:
        if stop := repetition.stop:
            self.halted = stop if isinstance(stop, Halted) else None
            self.fatal = self.fatal or (stop if isinstance(stop, UsageError) else None)
            raise stop
        if repetition.error and self._is_fatal(repetition.status):
            self.fatal = self.fatal or repetition.error
            repetition.ctx.models.halt("failed", "The benchmark was told to stop at such an error.")

    def _perform(self, repetition: Repetition, attempt: int) -> Trace | None:
        ctx, benchmark = repetition.ctx, self._benchmark
        if self._news:
            ctx.wait_for(anyio.lowlevel.checkpoint)
        if halted := ctx.models.halted:
            raise Halted(halted.kind, halted.message)
        ctx.clock.__exit__()
        repetition.started_at = time.time()
        scope.current.set(repetition)
        if benchmark.callbacks and not attempt:
            self._announcer.repetition_started(repetition.task, ctx.repeat)
        repetition.run(self._agent_data[ctx.task.id], benchmark.seed_generator)
        if repetition.is_abandoned:
            repetition.close()
            return None
        trace = self._conclude(repetition)
        scope.live.pop(ctx, None)
        repetition.let_go()
        is_quick = time.time() - repetition.started_at < _QUICK_S
        if (repetition.error or not is_quick) and not repetition.is_abandoned:
            self._news.add(repetition)
        self.backlog = min(self.backlog + 1, _MAX_BACKLOG) if is_quick else self.backlog // 2
        return trace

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
