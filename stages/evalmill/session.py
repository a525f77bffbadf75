"""What the tasks of one invocation share: the models, the checkpoint and the clocks."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import anyio

from evalmill._util.clock import Clock
from evalmill.config import Settings
from evalmill.models import Models
from evalmill.records import Job, Reply, Role, Usage
from evalmill.store.checkpoint import Checkpoint

if TYPE_CHECKING:
    from evalmill.batch import Batches


class Relay(Protocol):
    """The process that holds the quota and the checkpoint, as a worker sees it."""

    async def call(self, job: Job, key: int, model: str, request: dict[str, Any], role: Role) -> Reply:
        """Make the call, and remember its reply under this key."""

    async def caught_up(self) -> None:
        """Wait until all that the checkpoint has been given is journalled."""


@dataclass
class Session:
    models: Models
    checkpoint: Checkpoint
    planned: Callable[[Role, Usage], None] | None = None
    """When planning, no call is made: this hears of each that would be, with its likely usage."""
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    settings: Settings = field(default_factory=Settings)
    timed: dict[anyio.CancelScope, Clock] = field(default_factory=dict)
    """Each scope is cancelled once its clock has passed the timeout."""
    announce: Callable[..., Awaitable[None]] | None = None
    """Tells the callbacks of an event, given its name, its job and its other facts."""
    batches: "Batches | None" = None
    relay: Relay | None = None
