"""What a run's batches share, and the calls that they carry."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from evalmill._util.halt import Halt
from evalmill._util.jsonio import fingerprint
from evalmill.batch.api import Line
from evalmill.batch.ledger import Keeper, Ledger, Slip, Submission
from evalmill.cost.budget import Budget
from evalmill.errors import TaskError
from evalmill.models.faults import TransientError
from evalmill.records import Reply, Usage
from evalmill_pipeline.ratelimit.retry import Alarm

_FIRST_POLL_S, _LONGEST_POLL_S = 0.2, 60.0


@dataclass
class Office:
    """What all the batches of a run share."""

    ledger: Ledger
    keeper: Keeper
    budget: Budget | None
    halt: Halt
    tell: Callable[[str], None]
    leaving: Alarm = field(default_factory=Alarm)
    ids: set[str] = field(default_factory=set)
    """Of the batches whose submission is known."""

    async def polls(self) -> AsyncIterator[None]:
        """Each time to look, ever less often. A run that finishes gets a last one; one that halts does not."""
        began = time.monotonic()
        while not self.halt.cause:
            is_last = self.leaving.has_rung()
            yield
            if is_last:
                return
            await self.leaving.sleep(poll_wait(time.monotonic() - began))


@dataclass(slots=True, eq=False)
class Call:
    slip: Slip
    line: Line | None = None
    """Until it is sent."""
    holds_budget: bool = False
    """No task answers for its reservation, so its batch does."""
    usage: Usage | None = None
    """What its result reported, even if that was no answer."""
    outcome: asyncio.Future[Reply | TaskError] = field(default_factory=asyncio.Future)


class Again(TransientError):
    """Never run, for no fault of its own, so it goes into the next batch with no retry counted."""

    def __init__(self) -> None:
        super().__init__("batch_refused", "Its batch was refused.", done=False)


def spare_key(submission: Submission, slip: Slip) -> int:
    """Where a reply that is paid for but is no answer is kept, so that it is counted."""
    return fingerprint("spare", submission.token, slip.key)


def poll_wait(waited_s: float) -> float:
    """An end is noticed within an eighth of the time that it took."""
    return min(_LONGEST_POLL_S, max(_FIRST_POLL_S, waited_s / 8))
