"""What belongs to the repetition under way. Components find it here, so tasks that share one share nothing else."""

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from evalmill.context import Context
from evalmill.errors import Halted
from evalmill.records import Role


class Scope:
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.registered: dict[tuple[str, str], Any] = {}
        """By category and name."""
        self.ledgers: dict[int, tuple[Any, list[Any], list[Any]]] = {}
        """By a model adapter's id: that adapter, its logs and its usages."""
        self.provider_errors: list[BaseException] = []
        self.endpoint: Any = None
        self.last_remembered = False
        self.is_abandoned = False

    def check_in(self) -> None:
        """A thread that timed out cannot be stopped, but it can be kept from spending."""
        if self.is_abandoned:
            raise Halted("abandoned", "This task has ended.")


current: ContextVar[Scope | None] = ContextVar("scope", default=None)
caller: ContextVar[tuple[Role, str | None]] = ContextVar("caller", default=("agent", None))
"""On whose behalf models are being called: a role, and the agent's name."""


@contextmanager
def acting_as(role: Role, agent: str | None = None) -> Iterator[None]:
    """An agent that a simulator or an evaluator uses is not under test."""
    outer = caller.get()
    token = caller.set((role, agent) if outer[0] == "agent" else outer)
    try:
        yield
    finally:
        caller.reset(token)


def settled(value: Any) -> Any:
    """The result of a hook that may be async. Within a task, it runs on the run's event loop."""
    if not hasattr(type(value), "__await__"):
        return value
    if scope := current.get():
        return scope.ctx.wait_for(lambda: _awaited(value))
    from evalmill.running.interrupts import run_blocking

    return run_blocking(lambda: _awaited(value))


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value
