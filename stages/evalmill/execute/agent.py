"""What the execute stage needs of any agent."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from evalmill.context import Context
from evalmill.models import Models
from evalmill.records import Task, Trace

DEFAULT_CONCURRENCY = 64
"""For agents whose limits cannot be learnt."""


class Agent(ABC):
    name: str
    identity: dict[str, Any]
    """All that shapes its answers, the task aside. Keys are settings' names; defaults are left out."""
    sees: tuple[str, ...] = ()
    """The fields of a task, beyond its input, that shape its answer."""
    opaque = False
    """It may change though its identity does not."""
    models: tuple[str, ...] = ()
    """The models that it is known to call."""
    concurrency = DEFAULT_CONCURRENCY
    """Tasks at once when neither `--concurrency` nor a model's quota says more."""
    can_answer = True
    """False if it only stands for answers that are stored."""
    is_free = False
    """It answers at once and at no cost, so its answers need neither a clock nor the checkpoint."""
    can_hang = True
    """False if it only makes model calls, each of which has a timeout of its own."""
    turn_by_turn = False
    """`answer` is called for each turn of a conversation, with the earlier ones in `task.history`.

    Otherwise it is called once, goes through `task.turns` itself, and cannot talk to a simulated user.
    """

    @property
    def backlog(self) -> int:
        """Jobs that it takes beyond its concurrency, and queues itself."""
        return 0

    def admit(self, task: Task) -> None:  # noqa: B027
        """Raise UsageError for a case that it cannot take. Called for each before any call."""

    def verify(self, models: Models) -> None:  # noqa: B027
        """Raise UsageError if it could not work, say for want of a key. Called only if it has work."""

    def components(self) -> dict[str, Any]:
        """The configuration of its parts, for the manifest."""
        return {}

    def opened(self, models: Models) -> AbstractAsyncContextManager[Any]:
        """Held for as long as it has work."""
        return nullcontext()

    @abstractmethod
    async def answer(self, task: Task, ctx: Context) -> str | Trace:
        """What a Trace leaves empty is filled in from what was done through `ctx`."""
