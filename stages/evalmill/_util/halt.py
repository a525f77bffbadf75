"""The switch that stops every model call of a run."""

from collections.abc import Callable

from evalmill.errors import Halted
from evalmill_pipeline.ratelimit.retry import Alarm


class Halt:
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
        """A copy for each caller, since a shared exception would gather all their tracebacks."""
        assert self.cause
        return Halted(self.cause.kind, self.cause.message)

    def tell(self, close: Callable[[Callable[[], Exception]], None]) -> None:
        self._listeners.append(close)
        if self.cause:
            close(self.error)
