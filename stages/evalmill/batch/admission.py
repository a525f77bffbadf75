"""Lets many tasks of a stage wait for batches, while no more work at once than would without them."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

MAX_TASKS = 50_000
MAX_BYTES = 256_000_000
"""Of the requests that they wait on."""
MAX_THREADS = 2_000
"""A sync agent or check keeps its thread while it waits."""
_AT_THE_DOOR = 512


@dataclass(slots=True)
class Seat:
    gate: "Gate"
    calls: int = 0
    """That wait for a batch."""
    is_working: bool = False
    has_left: bool = False

    def rest(self, size: int) -> None:
        self.calls += 1
        self.gate.bytes += size
        self.gate.stop_work(self)

    def call_ended(self, size: int) -> None:
        self.calls -= 1
        self.gate.bytes -= size


class Gate:
    def __init__(self, limit: Callable[[], int]) -> None:
        self.seats: dict[int, Seat] = {}
        self.working = self.bytes = 0
        self.moves = 0
        """Grows whenever a task starts or stops work."""
        self._limit = limit
        self._most_working = 1
        self._new: deque[tuple[Seat, asyncio.Future[None]]] = deque()
        self._back: deque[tuple[Seat, asyncio.Future[None]]] = deque()

    @property
    def inside(self) -> int:
        return len(self.seats) - len(self._new)

    def width(self) -> int:
        """The stage's concurrency, which it asks for many times a second."""
        self._most_working = max(1, self._limit())
        self._serve()
        return min(MAX_TASKS, self.inside + _AT_THE_DOOR)

    async def enter(self, owner: int) -> None:
        seat = self.seats[owner] = Seat(self)
        await self._queue(self._new, seat)

    def leave(self, owner: int) -> None:
        seat = self.seats.pop(owner)
        seat.has_left = True
        self.stop_work(seat)

    def stop_work(self, seat: Seat) -> None:
        self.moves += 1
        self.working -= seat.is_working
        seat.is_working = False
        self._serve()

    async def resume_work(self, seat: Seat) -> None:
        if not seat.calls:
            await self._queue(self._back, seat)

    async def _queue(self, line: deque[tuple[Seat, asyncio.Future[None]]], seat: Seat) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        line.append((seat, turn))
        self._serve()
        await turn

    def _serve(self) -> None:
        while self.working < self._most_working and (self._back or (self._new and self._has_room())):
            seat, turn = (self._back or self._new).popleft()
            if turn.done():
                continue
            turn.set_result(None)
            if not (seat.is_working or seat.calls or seat.has_left):
                seat.is_working = True
                self.working += 1
                self.moves += 1

    def _has_room(self) -> bool:
        return self.bytes < MAX_BYTES and (
            self.inside < MAX_THREADS or threading.active_count() < MAX_THREADS
        )
