"""Stages joined by bounded streams. Closing a stream ends the stage that reads it."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import anyio
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

_RESIZE_EVERY_S = 0.02


@dataclass
class Stage:
    name: str
    work: Callable[[Any], Awaitable[Any]]
    """Turns an item into the next stage's, or into None to take it no further. An exception ends the run."""
    concurrency: int | Callable[[], int] = 1
    """The most items at once. A function is asked again as the run goes on."""
    queue_size: int = 128


@dataclass
class StageStats:
    """Times are summed over the stage's workers."""

    name: str
    concurrency: int = 0
    active: int = 0
    peak: int = 0
    """The most that were ever active."""
    queued: int = 0
    done: int = 0
    busy_s: float = 0.0
    starved_s: float = 0.0
    """Waiting for the stage before."""
    blocked_s: float = 0.0
    """Waiting for room in the stage after."""


class _Workers:
    """One stage's workers. They start as items need them, so a high concurrency costs nothing unused."""

    def __init__(
        self, stage: Stage, inbox: MemoryObjectReceiveStream[Any], outbox: MemoryObjectSendStream[Any] | None
    ) -> None:
        self.stage = stage
        self.inbox = inbox
        self.outbox = outbox
        self.stats = StageStats(stage.name)
        self._count = 0
        self._idle = 0
        self._exhausted = anyio.Event()

    async def run(self) -> None:
        concurrency = self.stage.concurrency
        async with anyio.create_task_group() as group:
            while not self._exhausted.is_set():
                self.stats.concurrency = max(1, concurrency() if callable(concurrency) else concurrency)
                self._grow(group)
                with anyio.move_on_after(_RESIZE_EVERY_S if callable(concurrency) else None):
                    await self._exhausted.wait()
        if self.outbox:
            self.outbox.close()

    def _grow(self, group: TaskGroup) -> None:
        if not self._idle and self._count < self.stats.concurrency:
            self._count += 1
            group.start_soon(self._work, group)

    async def _work(self, group: TaskGroup) -> None:
        stats, work, inbox, outbox = self.stats, self.stage.work, self.inbox, self.outbox
        while self._count <= stats.concurrency:
            # The `nowait` forms skip a trip round the event loop, which costs more than most items do.
            # The loop still gets its turn whenever a bounded queue runs empty or full.
            try:
                try:
                    item = inbox.receive_nowait()
                except anyio.WouldBlock:
                    item = await self._wait_for_item()
            except anyio.EndOfStream:
                self._exhausted.set()
                break
            self._grow(group)
            stats.active += 1
            if stats.active > stats.peak:
                stats.peak = stats.active
            started = perf_counter()
            item = await work(item)
            finished = perf_counter()
            stats.active -= 1
            stats.done += 1
            stats.busy_s += finished - started
            if outbox and item is not None:
                try:
                    outbox.send_nowait(item)
                except anyio.WouldBlock:
                    await outbox.send(item)
                    stats.blocked_s += perf_counter() - finished
        self._count -= 1

    async def _wait_for_item(self) -> Any:
        self._idle += 1
        started = perf_counter()
        try:
            return await self.inbox.receive()
        finally:
            self._idle -= 1
            self.stats.starved_s += perf_counter() - started


class Pipeline:
    """Takes each item of a lazy source through the stages. Cancelling `run` abandons those under way."""

    def __init__(self, source: Iterable[Any], stages: Sequence[Stage]) -> None:
        self._source = source
        self._draining = False
        streams = [anyio.create_memory_object_stream[Any](stage.queue_size) for stage in stages]
        self._senders = [send for send, _ in streams]
        self._stages = [
            _Workers(stage, inbox, outbox)
            for stage, (_, inbox), outbox in zip(stages, streams, [*self._senders[1:], None], strict=True)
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
        return [workers.stats for workers in self._stages]

    async def _feed(self, first: MemoryObjectSendStream[Any]) -> None:
        with first:
            for item in self._source:
                try:
                    first.send_nowait(item)
                except anyio.WouldBlock:
                    await first.send(item)
                if self._draining:
                    return
