"""What a run's batches share, and the calls that they carry."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from evalmill.batch.api import REQUEST_SECONDS, BatchLine
from evalmill.batch.submissions import BatchStore, RequestRecord, Submission
from evalmill.batch.support import BatchModel, check_offered
from evalmill.errors import TaskError, UsageError
from evalmill.models.billing import IN_BATCH
from evalmill.models.faults import TransientError
from evalmill.models.http import Http
from evalmill.models.model import Model
from evalmill.models.registry import Models
from evalmill.models.reservation import Spending
from evalmill.records import Reply, Usage
from evalmill_pipeline.ratelimit.retry import Alarm

_FIRST_POLL_S, _MAX_POLL_S = 0.2, 60.0


@dataclass
class BatchState:
    """What all the batches of a run share. Each model is opened for them when it is first needed."""

    models: Models
    store: BatchStore
    notify: Callable[[str], None]
    max_outage_s: float
    tasks: int
    """How many tasks may wait for batches at once."""

    def __post_init__(self) -> None:
        self.budget, self.halt = self.models.budget, self.models.halt
        self.http = Http(REQUEST_SECONDS)
        self.ending = Alarm()
        self.ids: set[str] = set()
        """The provider's ids of this run's batches."""
        self._known: dict[str, BatchModel] = {}

    async def model_for(self, model: Model) -> BatchModel:
        if model.name not in self._known:
            await model.transport.load()
            try:
                target = self._open(model)
                model.verify({})
            except UsageError as error:
                raise self.halt("usage", str(error)) from None
            self._known.setdefault(model.name, target)
        return self._known[model.name]

    async def model_of(self, submission: Submission) -> BatchModel:
        """The model of an earlier batch. Raises UsageError if this invocation cannot reach it."""
        model = self.models.get(submission.model)
        if model.endpoint != submission.endpoint:
            raise UsageError(f"It is at {submission.endpoint}, and the base URL now points elsewhere.")
        await model.transport.load()
        model.transport.check_access()
        return self._open(model)

    def _open(self, model: Model) -> BatchModel:
        transport, price = model.transport, model.billing.price(IN_BATCH)
        api = check_offered(transport)(transport, self.http, self.max_outage_s, self.ending)
        if not (self.budget and price) or price.is_free:
            return BatchModel(api, model.billing, None)
        share = 2 * max(8, self.tasks)  # The budget should stretch to an answer and a verdict for each task.
        longest = transport.row.get("max_output_tokens")
        return BatchModel(api, model.billing, Spending(self.budget, price, longest, share))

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


def poll_wait(waited_s: float) -> float:
    """Seconds until the next poll, so that an end is noticed within an eighth of the time that it took."""
    return min(_MAX_POLL_S, max(_FIRST_POLL_S, waited_s / 8))
