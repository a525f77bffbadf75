"""Stages joined by bounded streams. Closing a stream ends the stage that reads it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import anyio
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from evalmill_pipeline.memory import MemoryLimit

_RESIZE_EVERY_S = 0.02


@dataclass
class Stage:
    """One step of a pipeline: a function, a concurrency and a bounded queue."""

    name: str
    work: Callable[[Any], Awaitable[Any]]
    """Turns an item into the next stage's, or into None to take it no further. An exception ends the run."""
    concurrency: int | Callable[[], int] = 1
    """The most items at once. A function is asked again as the run goes on."""
    is_inline: bool = False
    """The workers of the stage beside it do its work, which is so quick that a queue would cost more."""
    queue_size: int = 128


@dataclass
class StageStats:
    """A stage's counts, and its times summed over its workers."""

    name: str
    concurrency: int = 0
    active: int = 0
    peak: int = 0
    """The most items that were ever active."""
    queued: int = 0
    done: int = 0
    busy_s: float = 0.0
    starved_s: float = 0.0
    """Time spent waiting for the stage before."""
    blocked_s: float = 0.0
    """Time spent waiting for room in the stage after."""


class _StageWorkers:
    """One stage's workers. They start as items need them, so a high concurrency costs nothing unused.

    A worker takes its next item itself while there is one. Otherwise it idles, and only the dispatcher
    waits on the stream: such a wait costs more than most items do, and one then serves a whole burst.
    """

    def __init__(
        self,
        stages: list[Stage],
        inbox: MemoryObjectReceiveStream[Any],
        outbox: MemoryObjectSendStream[Any] | None,
        memory: MemoryLimit | None,
    ) -> None:
        """Of `stages`, all but one are inline."""
        self.inbox = inbox
        self.outbox = outbox
        self._memory = memory
        self.steps = [(stage.work, StageStats(stage.name, 1)) for stage in stages]
        place = next((at for at, stage in enumerate(stages) if not stage.is_inline), 0)
        self.stage, self.stats = stages[place], self.steps[place][1]
        self._count = 0
        self._idle: list[asyncio.Future[Any]] = []
        self._may_have_room = asyncio.Event()
        self._is_over = False

    async def run(self) -> None:
        self._resize()
        async with anyio.create_task_group() as workers:
            async with anyio.create_task_group() as resizer:
                if callable(self.stage.concurrency):
                    resizer.start_soon(self._keep_resizing)
                with suppress(anyio.EndOfStream):
                    await self._dispatch(workers)
                resizer.cancel_scope.cancel()
            self._is_over = True
            while self._idle:
                _wake(self._idle.pop(), None)
        if self.outbox:
            self.outbox.close()

    def _resize(self) -> None:
        concurrency = self.stage.concurrency
        self.stats.concurrency = max(1, concurrency() if callable(concurrency) else concurrency)
        while self._idle and self._count > self.stats.concurrency:
            self._count -= 1
            _wake(self._idle.pop(), None)
        self._may_have_room.set()

    async def _keep_resizing(self) -> None:
        while True:
            await anyio.sleep(_RESIZE_EVERY_S)
            self._resize()

    async def _dispatch(self, workers: TaskGroup) -> None:
        """Hand items to idle or new workers, until the stream ends."""
        while True:
            while not self._idle and self._count >= self.stats.concurrency:
                self._may_have_room.clear()
                await self._may_have_room.wait()
            try:
                item = self.inbox.receive_nowait()
            except anyio.WouldBlock:
                item = await self.inbox.receive()
            if self._idle:
                _wake(self._idle.pop(), item)
            else:
                self._count += 1
                workers.start_soon(self._work, [item])

    async def _work(self, first: list[Any]) -> None:
        """The first item comes in a list, since the task keeps its arguments for as long as it lives."""
        item, stats, inbox, outbox = first.pop(), self.stats, self.inbox, self.outbox
        while item is not None:
            finished, taken = perf_counter(), item
            for work, counts in self.steps:
                counts.active += 1
                if counts.active > counts.peak:
                    counts.peak = counts.active
                item = await work(item)
                started, finished = finished, perf_counter()
                counts.active -= 1
                counts.done += 1
                counts.busy_s += finished - started
                if item is None:
                    break
            if self._memory and (item is None or not outbox):
                self._memory.release(taken)
            del taken
            # The `nowait` forms skip a trip round the event loop, which still gets its turn whenever a
            # bounded queue runs empty or full.
            if outbox and item is not None:
                try:
                    outbox.send_nowait(item)
                except anyio.WouldBlock:
                    await outbox.send(item)
                    stats.blocked_s += perf_counter() - finished
            item = None  # Or an idle worker would keep it in memory.
            if self._count > stats.concurrency:
                self._count -= 1
                return
            try:
                item = inbox.receive_nowait()
            except (anyio.WouldBlock, anyio.EndOfStream):
                item = None if self._is_over else await self._wait_idle()

    async def _wait_idle(self) -> Any:
        self._idle.append(woken := asyncio.get_running_loop().create_future())
        self._may_have_room.set()
        started = perf_counter()
        item = await woken
        self.stats.starved_s += perf_counter() - started
        return item


def _wake(worker: asyncio.Future[Any], item: Any) -> None:
    """Give an idle worker its next item, or None to make it exit."""
    if not worker.cancelled():
        worker.set_result(item)


class Pipeline:
    """Takes each item of a lazy source through the stages. Cancelling `run` abandons those under way."""

    def __init__(
        self, source: Iterable[Any], stages: Sequence[Stage], memory: MemoryLimit | None = None
    ) -> None:
        """Under a `memory` limit, a stage must pass on the very item that it was given."""
        self._source, self._memory = source, memory
        self._draining = False
        groups: list[list[Stage]] = [[]]
        for stage in stages:
            if not (stage.is_inline or all(each.is_inline for each in groups[-1])):
                groups.append([])
            groups[-1].append(stage)
        streams = [anyio.create_memory_object_stream[Any](group[0].queue_size) for group in groups]
        self._senders = [send for send, _ in streams]
        self._stages = [
            _StageWorkers(group, inbox, outbox, memory)
            for group, (_, inbox), outbox in zip(groups, streams, [*self._senders[1:], None], strict=True)
        ]

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as group:
                for workers in self._stages:
                    group.start_soon(workers.run)
                await self._feed(self._senders[0])
        finally:
            for sender, workers in zip(self._senders, self._stages, strict=True):
                sender.close()
                workers.inbox.close()

    def drain(self) -> None:
        """Take nothing more from the source, and let what has been taken finish."""
        self._draining = True

    def stats(self) -> list[StageStats]:
        for workers in self._stages:
            workers.stats.queued = workers.inbox.statistics().current_buffer_used
        return [stats for workers in self._stages for _, stats in workers.steps]

    async def _feed(self, first: MemoryObjectSendStream[Any]) -> None:
        memory = self._memory
        with first:
            for item in self._source:
                if memory:
                    memory.take(item)
                try:
                    first.send_nowait(item)
                except anyio.WouldBlock:
                    await first.send(item)
                if memory and memory.is_full:
                    await memory.wait_for_room()
                if self._draining:
                    return
