"""Threads for sync checks, which are mostly over in a microsecond but may block for good.

Calls queue up for one thread, and come back in batches, so a cheap check does not pay for two thread switches
a call. Whenever calls are kept waiting, more threads start.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

_PATIENCE_S = 0.005
_IDLE_S = 1.0

Outcome = tuple[Any, BaseException | None]


class Offload:
    """Serves the event loop that it is made on."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._calls: SimpleQueue[tuple[asyncio.Future[Outcome], Callable[..., Any], Callable[[], Any]]]
        self._calls = SimpleQueue()
        self._done: deque[tuple[asyncio.Future[Outcome], Outcome]] = deque()
        self._threads: set[Thread] = set()
        self._unanswered = 0
        self._recent = 0
        """Calls made since the queue was last looked at."""
        self._watching = self._delivering = False

    async def run(self, call: Callable[[], Any]) -> Any:
        future: asyncio.Future[Outcome] = self.loop.create_future()
        self._calls.put((future, copy_context().run, call))
        self._unanswered += 1
        self._recent += 1
        if not self._threads:
            self._start_thread()
        if not self._watching:
            self._watch()
        value, error = await future
        if error is not None:
            raise error
        return value

    def _watch(self) -> None:
        waiting = self._calls.qsize()
        overdue, self._recent = waiting - self._recent, 0
        threads = len(self._threads)
        for _ in range(min(overdue, threads + 1, self._unanswered - threads)):
            self._start_thread()
        self._watching = waiting > 0
        if self._watching:
            self.loop.call_later(_PATIENCE_S, self._watch)

    def _start_thread(self) -> None:
        # A daemon, so that a check which never returns does not keep the process alive.
        thread = Thread(target=lambda: self._work(thread), name="evalmill-check", daemon=True)
        self._threads.add(thread)
        thread.start()

    def _work(self, thread: Thread) -> None:
        with suppress(Empty, RuntimeError):  # Idle, or the loop has closed.
            while True:
                future, in_context, call = self._calls.get(timeout=_IDLE_S)
                try:
                    self._done.append((future, (None if future.cancelled() else in_context(call), None)))
                except BaseException as error:
                    self._done.append((future, (None, error)))
                if not self._delivering:
                    self._delivering = True
                    self.loop.call_soon_threadsafe(self._deliver)
        self._threads.discard(thread)

    def _deliver(self) -> None:
        self._delivering = False
        while self._done:
            future, outcome = self._done.popleft()
            self._unanswered -= 1
            if not future.done():
                future.set_result(outcome)
