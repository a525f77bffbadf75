"""What a run's batches share, and the calls that they carry."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from evalmill._util.halt import Halt
from evalmill._util.jsonio import fingerprint
from evalmill.batch.api import BatchLine
from evalmill.batch.submissions import ReplyStore, RequestRecord, Submission, SubmissionFiles
from evalmill.cost.budget import Budget
from evalmill.errors import TaskError
from evalmill.models.faults import TransientError
from evalmill.records import Reply, Usage
from evalmill_pipeline.ratelimit.retry import Alarm

_FIRST_POLL_S, _MAX_POLL_S = 0.2, 60.0


@dataclass
class BatchState:
    """What all the batches of a run share."""

    submissions: SubmissionFiles
    store: ReplyStore
    budget: Budget | None
    halt: Halt
    notify: Callable[[str], None]
    ending: Alarm = field(default_factory=Alarm)
    ids: set[str] = field(default_factory=set)
    """The provider's ids of this run's batches."""

    async def polls(self) -> AsyncIterator[None]:
        """Yield when it is time to poll, ever less often. A run that finishes gets a last poll; a halted one none."""
        began = time.monotonic()
        while not self.halt.cause:
            is_last = self.ending.has_rung()
            yield
            if is_last:
                return
            await self.ending.sleep(poll_wait(time.monotonic() - began))


@dataclass(slots=True, eq=False)
class BatchCall:
    """One attempt at a call, from its queue through its batch to its outcome."""

    record: RequestRecord
    line: BatchLine | None = None
    """The request, until it is sent."""
    holds_budget: bool = False
    """True when no task will settle its reservation, so that its batch must."""
    usage: Usage | None = None
    """The usage that its result reported, even if that was no answer."""
    outcome: asyncio.Future[Reply | TaskError] = field(default_factory=asyncio.Future)


class Requeued(TransientError):
    """The call was never run, through no fault of its own. It joins the next batch with no retry counted."""

    def __init__(self) -> None:
        super().__init__("batch_refused", "Its batch was refused.", done=False)


def discard_key(submission: Submission, record: RequestRecord) -> int:
    """The key under which a reply that is paid for but is no answer is stored, so that its cost is counted."""
    return fingerprint("spare", submission.token, record.key)


def poll_wait(waited_s: float) -> float:
    """Seconds until the next poll, so that an end is noticed within an eighth of the time that it took."""
    return min(_MAX_POLL_S, max(_FIRST_POLL_S, waited_s / 8))
