"""Lets many tasks of a stage wait for batches, while no more work at once than would without them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from evalmill_pipeline.ratelimit.waiting import WaitQueue

MAX_TASKS = 50_000
MAX_BYTES = 256_000_000
"""The total size of the requests that tasks wait on."""
MAX_THREADS = 2_000
"""A sync agent or check keeps its thread while it waits."""
_MAX_QUEUED = 512
"""New tasks that may wait to be admitted."""


@dataclass(slots=True)
class GatedTask:
    """One task's state at a gate."""

    calls: int = 0
    """Its calls that wait for a batch."""
    is_admitted: bool = False
    is_working: bool = False
    has_left: bool = False


class Gate:
    """Admits a stage's tasks. Only `limit` of them work at once; one that waits for a batch does not count."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self.tasks: dict[int, GatedTask] = {}
        """The tasks in the stage, by their row keys."""
        self.working = self.changes = 0
        """`changes` grows whenever a task starts or stops work."""
        self._limit = limit
        self._max_working = 1
        self._admitted = self._bytes = 0
        self._queue: WaitQueue[GatedTask] = WaitQueue(self._serve)

    def width(self) -> int:
        """The stage's concurrency, which it asks for many times a second."""
        self._max_working = max(1, self._limit())
        self._serve()
        return min(MAX_TASKS, self._admitted + _MAX_QUEUED)

    async def enter(self, owner: int) -> None:
        task = self.tasks[owner] = GatedTask()
        await self._queue.wait(task, rank=1)

    def leave(self, owner: int) -> None:
        task = self.tasks.pop(owner)
        task.has_left = True
        self._admitted -= task.is_admitted
        self._stop_work(task)

    def pause(self, owner: int, size: int) -> GatedTask:
        """Let another task work while this one waits on a request of `size` bytes. Returns it, for `resume`."""
        task = self.tasks[owner]
        task.calls += 1
        self._bytes += size
        self._stop_work(task)
        return task

    async def resume(self, task: GatedTask, size: int) -> None:
        """End a pause. After its last call, the task waits for its turn to work, ahead of new tasks."""
        task.calls -= 1
        self._bytes -= size
        if not task.calls:
            await self._queue.wait(task, rank=0)

    def _stop_work(self, task: GatedTask) -> None:
        self.changes += 1
        self.working -= task.is_working
        task.is_working = False
        self._serve()

    def _serve(self) -> None:
        while self.working < self._max_working and (task := self._queue.first()):
            if not (task.is_admitted or self._has_room()):
                return
            self._queue.release()
            self._admitted += not task.is_admitted
            task.is_admitted = True
            if not (task.is_working or task.calls or task.has_left):
                task.is_working = True
                self.working += 1
                self.changes += 1

    def _has_room(self) -> bool:
        return self._bytes < MAX_BYTES and (
            self._admitted < MAX_THREADS or threading.active_count() < MAX_THREADS
        )
