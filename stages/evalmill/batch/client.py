"""Takes a run's model calls, and sees each through as many batches as it needs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from msgspec.structs import replace

from evalmill.batch.admission import MAX_TASKS, Gate
from evalmill.batch.api import Unfinished
from evalmill.batch.dispatch import Dispatcher
from evalmill.batch.pending_queue import ENVELOPE_BYTES
from evalmill.batch.state import BatchCall, BatchState, Requeued
from evalmill.batch.submissions import ReplyStore, RequestRecord, SubmissionFiles
from evalmill.batch.support import BatchModel, BatchModels
from evalmill.config.limits import LimitSettings
from evalmill.errors import Halted, Rejected, TaskError
from evalmill.models.faults import TransientError
from evalmill.models.model import Model
from evalmill.models.registry import Models
from evalmill.models.reservation import Reservation, is_cut_by
from evalmill.models.tokens import Chat, TokenEstimator
from evalmill.records import Reply, Role

MAX_UNFINISHED = 4
"""Batches that may end without running a request. Each can take a day, so this is fewer than --retries."""


class Batches:
    """A run's batch client. `call` works inside `opened`."""

    def __init__(
        self,
        models: Models,
        settings: LimitSettings,
        folder: Path,
        store: ReplyStore,
        tasks: int,
        notify: Callable[[str], None],
    ) -> None:
        self.gates: list[Gate] = []
        self._settings = settings
        self._state = state = BatchState(
            SubmissionFiles(folder), store, models.budget, models.halt_switch, notify
        )
        self._models = BatchModels(models, state, settings.max_outage, min(tasks, MAX_TASKS))
        self._dispatcher = Dispatcher(state, self._models, self.gates)
        self.waiting_for = self._dispatcher.waiting_for
        self._estimator = TokenEstimator()
        self._earlier = self._dispatcher.load_earlier()
        """The calls that earlier invocations submitted, by key, until their tasks ask for them."""
        self._awaited: set[BatchCall] = set()
        state.halt.subscribe(self._close)

    @asynccontextmanager
    async def opened(self, is_busy: Callable[[], bool]) -> AsyncIterator[None]:
        """Send and follow batches for the block's length. `is_busy` says if work outside the gates may yet call."""
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(self._dispatcher.run, is_busy)
                yield
                self._state.ending.ring()
        finally:
            self._dispatcher.report_open_batches()
            with anyio.CancelScope(shield=True):
                await self._models.http.close()

    async def call(
        self, model: Model, request: dict[str, Any], role: Role, owner: int, key: int
    ) -> Reply | None:
        """The reply, which is already in the checkpoint; None if the call is to be made in the ordinary way."""
        earlier = self._earlier.pop(key, None)
        if not (earlier or self._settings.batch):
            return None
        body = bytes(memoryview(model.transport.pack(request)))  # A copy, without orjson's spare 4 kB.
        chat = Chat(request, body, role, self._estimator)
        target = await self._models.of(model) if self._settings.batch else None
        gate = next((gate for gate in self.gates if owner in gate.tasks), None)
        paused = gate and gate.pause(owner, len(body))
        try:
            reply = await self._earlier_reply(earlier) if earlier else None
            return await self._request(target, chat, owner, key) if target and not reply else reply
        finally:
            if gate and paused:
                await gate.resume(paused, len(body))

    async def _earlier_reply(self, call: BatchCall) -> Reply | None:
        try:
            reply = await self._outcome(call)
        except TransientError:
            return None
        return None if call.record.is_our_cap and is_cut_by(call.record.cap, reply) else reply

    async def _request(self, target: BatchModel, chat: Chat, owner: int, key: int) -> Reply:
        asked = chat.cap
        reservation = target.spending and Reservation(target.spending, chat, target.api.transport.pack)

        async def attempt(chat: Chat) -> Reply:
            line = await target.api.line(chat.body)
            if len(line.body) + ENVELOPE_BYTES > target.api.max_bytes:
                raise Rejected("too_long", "The request is larger than a whole batch may be.")
            most_usd = (reservation and reservation.held) or target.most_usd(chat)
            record = RequestRecord(owner, key, chat.role, most_usd, chat.cap, chat.cap != asked, line.hints)
            call = BatchCall(record, line)
            self._dispatcher.queue_for(target, line.features).add(call, len(line.body))
            del line
            try:
                return await self._outcome(call)
            finally:
                chat.usage = call.usage

        reply = await (reservation.make(self._run, attempt) if reservation else self._run(attempt, chat))
        return replace(reply, attempts=chat.attempts)

    async def _run(self, attempt: Callable[[Chat], Awaitable[Reply]], chat: Chat) -> Reply:
        """Make attempts until one succeeds. A failed call joins the next batch, which is backoff enough."""
        while True:
            if chat.prepare:
                await chat.prepare()
            chat.attempts += 1
            try:
                return await attempt(chat)
            except Requeued:
                chat.attempts -= 1
            except TaskError as fault:
                chat.failures += 1
                chat.timeouts += isinstance(fault, Unfinished)
                is_spent = chat.failures > self._settings.retries or chat.timeouts >= MAX_UNFINISHED
                if is_spent or not isinstance(fault, TransientError):
                    fault.attempts = chat.attempts
                    raise

    async def _outcome(self, call: BatchCall) -> Reply:
        state = self._state
        if state.halt.cause and not call.outcome.done():
            raise state.halt.error()
        self._awaited.add(call)
        try:
            outcome = await call.outcome
        except asyncio.CancelledError:
            if state.budget and call.outcome.cancelled() and not (call.line or call.holds_budget):
                call.holds_budget = True  # It will be billed, though its task has moved on.
                state.budget.hold(call.record.most_usd)
            raise
        finally:
            self._awaited.remove(call)
        if isinstance(outcome, Halted):
            raise state.halt(outcome.kind, outcome.message)
        if isinstance(outcome, TaskError):
            raise _copy(outcome)
        return outcome

    def _close(self, error: Callable[[], Exception]) -> None:
        self._state.ending.ring()
        halted = error()
        assert isinstance(halted, Halted)
        for call in self._awaited:
            if not call.outcome.done():
                call.outcome.set_result(halted)


def _copy(fault: TaskError) -> TaskError:
    """A copy for one caller, since a shared exception would gather every caller's traceback."""
    copy = type(fault).__new__(type(fault), *fault.args)
    vars(copy).update(vars(fault))
    return copy
