"""Running a coroutine from sync code, with Ctrl-C, SIGTERM and SIGHUP turned into an orderly stop."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

GRACE_S = 5.0
"""How long calls in flight have to land after the first signal."""

_LAST_WRITE_S = 1.5
_HANG_UP: signal.Signals | None = getattr(signal, "SIGHUP", None)


class Interrupts:
    def __init__(self, owns_process: bool = False) -> None:
        self.signals: list[int] = []
        self.is_heard = False
        """Set once a pipeline is watching `signals`. Until then there is nothing to save."""
        self._owns_process = owns_process

    @contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM]
        # Not where nohup ignores it, or the host program has a use of its own for it.
        numbers += [_HANG_UP] if _HANG_UP and signal.getsignal(_HANG_UP) == signal.SIG_DFL else []
        previous = {number: signal.signal(number, self._on_signal) for number in numbers if in_main_thread}
        try:
            yield
        finally:
            for number, handler in previous.items():
                # The second hang-up may come late, and the summary is still to be printed.
                is_ending = self._owns_process and number == _HANG_UP and self.signals
                signal.signal(number, signal.SIG_IGN if is_ending else handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == _HANG_UP and self.signals:  # A terminal that closes sends one, and its shell another.
            return
        self.signals.append(number)
        if self._owns_process and len(self.signals) == 2:
            # An agent may be blocking the event loop. The journal and the parts are sound at any instant.
            leave = threading.Timer(_LAST_WRITE_S, os._exit, [128 + self.signals[0]])
            leave.daemon = True
            leave.start()
        if not self.is_heard or len(self.signals) > 2:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def run_blocking(main: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """On a loop of its own: in another thread, if this one already runs a loop as a notebook's does."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: run_blocking(main)).result()
    # Not asyncio.run, which would wait for ever on an agent that is stuck in the loop's own thread pool.
    loop = _new_loop()
    task = loop.create_task(main())
    try:
        return loop.run_until_complete(task)
    finally:
        if left := asyncio.all_tasks(loop):
            for other in left:
                other.cancel()
            loop.run_until_complete(asyncio.wait(left, timeout=_LAST_WRITE_S))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()
