"""Sends the batches that have gathered, and follows them and those that earlier invocations left."""

from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from evalmill._util.terminal import say
from evalmill.batch.admission import Gate
from evalmill.batch.batch import Batch
from evalmill.batch.pending_queue import PendingQueue
from evalmill.batch.state import BatchCall, BatchState, discard_key
from evalmill.batch.support import BatchModel, BatchModels
from evalmill.errors import Halted, UsageError

_CHECK_EVERY_S, _IDLE_CHECKS = 0.04, 3


class Dispatcher:
    """Decides when each queue's calls go as a batch, and runs a task for each batch."""

    def __init__(self, state: BatchState, models: BatchModels, gates: list[Gate]) -> None:
        self._state = state
        self._models = models
        self._gates = gates
        self._queues: dict[tuple[str, str], PendingQueue] = {}
        self._batches: list[Batch] = []
        """The batches that are under way, or that could not be followed."""

    def load_earlier(self) -> dict[int, BatchCall]:
        """The calls that earlier invocations submitted, by their keys."""
        state, earlier = self._state, {}
        found = state.submissions.read()
        # A kill midway through a download leaves some of a batch's replies kept already.
        kept = found and state.store.holds(
            key for one in found for record in one.records for key in (record.key, discard_key(one, record))
        )
        for submission in found:
            calls = {
                place: BatchCall(record, holds_budget=True)
                for place, record in enumerate(submission.records)
                if record.key not in kept and discard_key(submission, record) not in kept
            }
            for call in calls.values():
                earlier[call.record.key] = call
                if state.budget:
                    state.budget.hold(call.record.most_usd)
            state.ids.update(filter(None, [submission.id]))
            self._batches.append(Batch(state, submission, calls))
        return earlier

    def queue_for(self, model: BatchModel, features: str) -> PendingQueue:
        name = (model.api.transport.name, features)
        if name not in self._queues:
            self._queues[name] = PendingQueue(self._state, model)
        return self._queues[name]

    async def run(self, is_busy: Callable[[], bool]) -> None:
        """Send and follow batches until the run is ending, and each has been polled a last time."""
        ending, seen, idle_checks = self._state.ending, 0, 0
        async with anyio.create_task_group() as group:
            for batch in self._batches:
                group.start_soon(self._follow_earlier, batch)
            while True:
                await ending.sleep(_CHECK_EVERY_S)
                if ending.has_rung():
                    return
                changes = sum(gate.changes for gate in self._gates) + self._gathered()
                idle_checks = 0 if changes != seen or is_busy() or self._is_active() else idle_checks + 1
                seen = changes
                self._send(group, idle_checks >= _IDLE_CHECKS)

    def _gathered(self) -> int:
        return sum(len(queue.calls) for queue in self._queues.values())

    def _is_active(self) -> bool:
        return any(gate.working for gate in self._gates) or any(one.is_collecting for one in self._batches)

    def _send(self, group: TaskGroup, is_idle: bool) -> None:
        for queue in self._queues.values():
            while batch := queue.next_batch(is_idle, self._open_for(queue)):
                self._batches.append(batch)
                group.start_soon(self._follow_new, queue, batch)

    async def _follow_new(self, queue: PendingQueue, batch: Batch) -> None:
        await batch.run(queue.model)
        self._forget(batch)
        queue.ended(batch, self._open_for(queue))

    def _open_for(self, queue: PendingQueue) -> int:
        name = queue.api.transport.name
        return sum(batch.submission.model == name and not batch.is_over for batch in self._batches)

    async def _follow_earlier(self, batch: Batch) -> None:
        submission = batch.submission
        try:
            model = await self._models.of_submitted(submission)
        except UsageError as error:
            batch.give_up(Halted("usage", str(error)))
            return
        self._state.notify(
            f"Reattaching to batch {batch.name}: {len(submission.records):,} requests to {submission.model}."
        )
        await batch.run(model)
        self._forget(batch)

    def _forget(self, batch: Batch) -> None:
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
