"""Sends the batches that have gathered, and follows them and those that earlier invocations left."""

from collections import deque
from collections.abc import Callable
from secrets import token_hex
from time import monotonic

import anyio

from evalmill._util.terminal import say
from evalmill.batch.admission import Gate
from evalmill.batch.api import BatchTooLarge
from evalmill.batch.batch import Batch
from evalmill.batch.state import BatchCall, BatchState
from evalmill.batch.submissions import Submission
from evalmill.batch.support import BatchModel
from evalmill.errors import Halted, UsageError
from evalmill.models.faults import Throttled

_CHECK_EVERY_S, _IDLE_CHECKS = 0.04, 3
MAX_IDLE_S = 30.0
"""Seconds with no new call after which a batch goes anyway: tasks may be stuck behind an agent's own lock."""
ENVELOPE_BYTES = 128
"""The bytes that a batch adds to each request."""


class PendingQueue:
    """The unsent calls to one model that need the same `features`."""

    def __init__(self, state: BatchState, model: BatchModel) -> None:
        self.model = model
        self.api = model.api
        self.calls: deque[tuple[BatchCall, int]] = deque()
        self._state = state
        self._bytes = 0
        self._max_requests = model.api.max_requests
        self._max_open: int | None = None
        self._joined_at = 0.0

    def add(self, call: BatchCall, size: int) -> None:
        self.calls.append((call, size + ENVELOPE_BYTES))
        self._bytes += size + ENVELOPE_BYTES
        self._joined_at = monotonic()

    def next_batch(self, is_idle: bool, others: int) -> Batch | None:
        """The batch to send now, if any.

        `is_idle` says that no more calls can come before a batch ends; `others` counts the model's open batches.
        """
        is_full = len(self.calls) >= self._max_requests or self._bytes > self.api.max_bytes
        is_due = is_full or is_idle or monotonic() - self._joined_at > MAX_IDLE_S
        if not is_due or (self._max_open and others >= self._max_open):
            return None
        taken: list[BatchCall] = []
        total = 0
        while (
            self.calls and len(taken) < self._max_requests and total + self.calls[0][1] <= self.api.max_bytes
        ):
            call, size = self.calls.popleft()
            self._bytes -= size
            if not call.outcome.done():
                taken.append(call)
                total += size
        if not taken:
            return None
        name, endpoint = self.api.transport.name, self.api.transport.endpoint
        records = [call.record for call in taken]
        submission = Submission(
            model=name, endpoint=endpoint, size=total, records=records, token=token_hex(8)
        )
        return Batch(self._state, submission, dict(enumerate(taken)))

    def ended(self, batch: Batch, others: int) -> None:
        """Learn the provider's unstated limits on batches, if it refused this one for want of room."""
        refusal, count = batch.refusal, len(batch.submission.records)
        if not isinstance(refusal, BatchTooLarge | Throttled):
            return
        self._max_open = max(1, others)
        if others:
            return
        if count == 1 or isinstance(refusal, Throttled):
            self._state.halt("rate_limit", f"{self.api.transport.name} has no room for a batch. {refusal}")
        self._max_requests = min(self._max_requests, (count + 1) // 2)


class Dispatcher:
    """Decides when each queue's calls go as a batch, and runs a task for each batch."""

    def __init__(self, state: BatchState, gates: dict[str, Gate]) -> None:
        self._state = state
        self._gates = gates.values()
        self._queues: dict[tuple[str, str], PendingQueue] = {}
        self._batches: list[Batch] = []
        """The batches that are under way, or that could not be followed."""
        self.earlier: dict[int, BatchCall] = {}
        """The calls that earlier invocations submitted, by key, until their tasks ask for them."""
        for submission, records in state.store.read():
            calls = {place: BatchCall(record, holds_budget=True) for place, record in records.items()}
            for call in calls.values():
                self.earlier[call.record.key] = call
                if state.budget:
                    state.budget.hold(call.record.most_usd)
            state.ids.update(filter(None, [submission.id]))
            self._batches.append(Batch(state, submission, calls))

    def queue_for(self, model: BatchModel, features: str) -> PendingQueue:
        name = (model.api.transport.name, features)
        if name not in self._queues:
            self._queues[name] = PendingQueue(self._state, model)
        return self._queues[name]

    async def run(self, is_busy: Callable[[], bool]) -> None:
        """Send and follow batches until the run is ending, and each has been polled a last time."""
        ending, seen, idle_checks = self._state.ending, 0, 0
        async with anyio.create_task_group() as group:
            for earlier in self._batches:
                group.start_soon(self._follow_earlier, earlier)
            while True:
                await ending.sleep(_CHECK_EVERY_S)
                if ending.has_rung():
                    return
                changes = sum(gate.changes for gate in self._gates) + self._gathered()
                idle_checks = 0 if changes != seen or is_busy() or self._is_active() else idle_checks + 1
                seen = changes
                for queue in self._queues.values():
                    while batch := queue.next_batch(idle_checks >= _IDLE_CHECKS, self._open_for(queue)):
                        self._batches.append(batch)
                        group.start_soon(self._follow_new, queue, batch)

    def _gathered(self) -> int:
        return sum(len(queue.calls) for queue in self._queues.values())

    def _is_active(self) -> bool:
        return any(gate.working for gate in self._gates) or any(one.is_collecting for one in self._batches)

    async def _follow_new(self, queue: PendingQueue, batch: Batch) -> None:
        await self._follow(batch, queue.model)
        queue.ended(batch, self._open_for(queue))

    def _open_for(self, queue: PendingQueue) -> int:
        name = queue.api.transport.name
        return sum(batch.submission.model == name and not batch.is_over for batch in self._batches)

    async def _follow_earlier(self, batch: Batch) -> None:
        submission = batch.submission
        try:
            model = await self._state.model_of(submission)
        except UsageError as error:
            batch.give_up(Halted("usage", str(error)))
            return
        self._state.notify(
            f"Reattaching to batch {batch.name}: {len(submission.records):,} requests to {submission.model}."
        )
        await self._follow(batch, model)

    async def _follow(self, batch: Batch, model: BatchModel) -> None:
        await batch.run(model)
        if not batch.is_on_record:
            self._batches.remove(batch)

    def waiting_for(self) -> str:
        """What the run is waiting for, in words for the progress display."""
        under_way = [batch for batch in self._batches if not batch.is_over]
        gathered = self._gathered()
        parts = [f"{gathered:,} calls gathered"] if gathered else []
        if under_way:
            done = sum(batch.done for batch in under_way)
            total = sum(len(batch.submission.records) for batch in under_way)
            which = f"batch {under_way[0].name}" if len(under_way) == 1 else f"{len(under_way)} batches"
            parts.insert(0, f"waiting for {which}: {done:,}/{total:,} answered")
        return ", ".join(parts)

    def report_open_batches(self) -> None:
        cause = self._state.halt.cause
        left = [batch for batch in self._batches if batch.is_on_record]
        for batch in left:
            if batch.problem and not (cause and cause.message == batch.problem.message):
                say(batch.problem.message)
        if running := [batch for batch in left if not batch.problem]:
            names = ", ".join(f"{one.name} ({len(one.submission.records):,} requests)" for one in running)
            say(
                f"Left running at the provider: {names}. "
                "Resuming this run collects the replies and counts their cost; nothing is submitted twice."
            )
