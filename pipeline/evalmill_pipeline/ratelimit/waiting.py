"""The one priority queue in which tasks wait: for a quota, for the budget, or for room in a stage."""

import asyncio
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")


class WaitQueue(Generic[T]):
    """Waiting tasks, each with an item, ordered by rank and then by age so that none is starved.

    The owner's `serve` looks at `first()` and calls `release()` for as long as there is room. The queue calls it
    when its head changes; the owner calls it when room is made. `undo` takes back what was given to a task that
    was cancelled before it woke.
    """

    def __init__(self, serve: Callable[[], None], undo: Callable[[T], None] = lambda _: None) -> None:
        self.closed: Callable[[], Exception] | None = None
        """Makes the error that waiters get, once the queue is closed."""
        self.next_place = count(1).__next__
        self._serve = serve
        self._undo = undo
        self._heap: list[tuple[int, int, asyncio.Future[None], T]] = []

    def __bool__(self) -> bool:
        return bool(self._heap)

    async def wait(self, item: T, rank: int, place: int = 0) -> None:
        """Wait to be released. Lower ranks go first. A `place` from `next_place` keeps a task's age over waits."""
        if self.closed:
            raise self.closed()
        released = asyncio.get_running_loop().create_future()
        heappush(self._heap, (rank, place or self.next_place(), released, item))
        if self._heap[0][2] is released:
            self._serve()
        try:
            await released
        except asyncio.CancelledError:
            if released.cancelled() or released.exception():
                self._serve()
            else:
                self._undo(item)
            raise

    def first(self) -> T | None:
        """The item of the task that is next, if any still waits."""
        heap = self._heap
        while heap and heap[0][2].done():
            heappop(heap)
        return heap[0][3] if heap else None

    def release(self) -> T:
        """Wake the task whose item `first` has just returned, and return that item."""
        _, _, released, item = heappop(self._heap)
        released.set_result(None)
        return item

    def close(self, error: Callable[[], Exception]) -> None:
        """Make tasks that wait, and all that come later, raise this error."""
        self.closed = error
        while self.first() is not None:
            heappop(self._heap)[2].set_exception(error())
