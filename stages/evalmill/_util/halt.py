"""The switch that stops every model call of a run."""

from collections.abc import Callable

from evalmill.errors import Halted
from evalmill_pipeline.ratelimit.retry import Alarm


class Halt:
    """A switch that stops the run's calls when called. The first cause stands, and is returned to raise."""

    def __init__(self) -> None:
        self.cause: Halted | None = None
        self.alarm = Alarm()
        self._listeners: list[Callable[[Callable[[], Exception]], None]] = []

    def __call__(self, kind: str, message: str) -> Halted:
        if not self.cause:
            self.cause = Halted(kind, message)
            self.alarm.ring()
            for close in self._listeners:
                close(self.error)
        return self.error()

    def error(self) -> Halted:
        """A new copy of the cause, since a shared exception would gather every caller's traceback."""
        assert self.cause
        return Halted(self.cause.kind, self.cause.message)

    def subscribe(self, close: Callable[[Callable[[], Exception]], None]) -> None:
        """Have `close` called with `error` when the run halts, or now if it has."""
        self._listeners.append(close)
        if self.cause:
            close(self.error)
