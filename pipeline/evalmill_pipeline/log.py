"""The run's log. It leaves the host program's structlog configuration alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import orjson

_sink: ContextVar[Callable[[bytes], None] | None] = ContextVar("log_sink", default=None)


class _Lines:
    def __init__(self, write: Callable[[bytes], None]) -> None:
        self.debug = self.info = self.warning = self.error = write


@contextmanager
def logging_to(write: Callable[[bytes], None]) -> Iterator[None]:
    """Send this task's and its children's events to `write`, each as a line of JSON."""
    token = _sink.set(write)
    try:
        yield
    finally:
        _sink.reset(token)


def logger() -> Any:
    """A structlog logger. structlog is imported here, since commands that only read never log."""
    import structlog

    processors = structlog.processors
    return structlog.wrap_logger(
        _Lines(_sink.get() or (lambda line: None)),
        processors=[
            processors.add_log_level,
            processors.TimeStamper("iso"),
            processors.JSONRenderer(orjson.dumps),
        ],
        wrapper_class=structlog.BoundLogger,
    )
