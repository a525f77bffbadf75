"""Takes a run's model calls, and sees each through as many batches as it needs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any

import anyio
from msgspec.structs import replace

from evalmill.batch.admission import MAX_TASKS, Gate
from evalmill.batch.api import Unfinished
from evalmill.batch.dispatch import Dispatcher
from evalmill.batch.ledger import Keeper, Ledger, Slip
from evalmill.batch.pending_queue import ENVELOPE_BYTES
from evalmill.batch.state import Again, Call, Office
from evalmill.batch.support import Offers, Terms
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
    def __init__(
        self,
        models: Models,
        settings: LimitSettings,
        folder: Path,
        keeper: Keeper,
        tasks: int,
        tell: Callable[[str], None],
    ) -> None:
        self.gates: list[Gate] = []
        self._settings = settings
        self._office = office = Office(Ledger(folder), keeper, models.budget, models.switch, tell)
        self._offers = Offers(models, office, settings.max_outage, min(tasks, MAX_TASKS))
        self._dispatcher = Dispatcher(office, self._offers, self.gates)
        self.waiting_for = self._dispatcher.waiting_for
        self._habits = TokenEstimator()
        self._earlier = self._dispatcher.take_up()
        """Until their tasks ask for them."""
        self._awaited: set[Call] = set()
        office.halt.tell(self._close)

    @asynccontextmanager
    async def opened(self, is_busy: Callable[[], bool]) -> AsyncIterator[None]:
        """`is_busy` says whether work outside the gates may still lead to calls."""
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(self._dispatcher.run, is_busy)
                yield
                self._office.leaving.ring()
        finally:
            self._dispatcher.say_what_is_left()
            with anyio.CancelScope(shield=True):
                await self._offers.http.close()

    async def call(
        self, model: Model, request: dict[str, Any], role: Role, owner: int, key: int
    ) -> Reply | None:
        """A reply that is already in the checkpoint; None if the call is to be made in the ordinary way."""
        earlier = self._earlier.pop(key, None)
        if not (earlier or self._settings.batch):
            return None
        body = bytes(memoryview(model.transport.pack(request)))  # A copy, without orjson's spare 4 kB.
        chat = Chat(request, body, role, self._habits)
        terms = await self._offers.of(model) if self._settings.batch else None
        gate = next((gate for gate in self.gates if owner in gate.seats), None)
        async with gate.waiting(owner, len(body)) if gate else nullcontext():
            reply = await self._earlier_reply(earlier) if earlier else None
            return await self._buy(terms, chat, owner, key) if terms and not reply else reply

    async def _earlier_reply(self, call: Call) -> Reply | None:
        try:
            reply = await self._outcome(call)
        except TransientError:
            return None
        return None if call.slip.is_our_cap and is_cut_by(call.slip.cap, reply) else reply

    async def _buy(self, terms: Terms, chat: Chat, owner: int, key: int) -> Reply:
        asked = chat.cap
        purchase = terms.spending and Reservation(terms.spending, chat, terms.api.transport.pack)

        async def attempt(chat: Chat) -> Reply:
            line = await terms.api.line(chat.body)
            if len(line.body) + ENVELOPE_BYTES > terms.api.most_bytes:
                raise Rejected("too_long", "The request is larger than a whole batch may be.")
            most_usd = (purchase and purchase.held) or terms.most_usd(chat)
            call = Call(Slip(owner, key, chat.role, most_usd, chat.cap, chat.cap != asked, line.hints), line)
            self._dispatcher.lane(terms, line.features).add(call, len(line.body))
            del line
            try:
                return await self._outcome(call)
            finally:
                chat.usage = call.usage

        reply = await (purchase.make(self._run, attempt) if purchase else self._run(attempt, chat))
        return replace(reply, attempts=chat.attempts)

    async def _run(self, attempt: Callable[[Chat], Awaitable[Reply]], chat: Chat) -> Reply:
        """A failed call joins the next batch, which is all the backing off that it needs."""
        while True:
            if chat.prepare:
                await chat.prepare()
            chat.attempts += 1
            try:
                return await attempt(chat)
            except Again:
                chat.attempts -= 1
            except TaskError as trouble:
                chat.failures += 1
                chat.timeouts += isinstance(trouble, Unfinished)
                is_spent = chat.failures > self._settings.retries or chat.timeouts >= MAX_UNFINISHED
                if is_spent or not isinstance(trouble, TransientError):
                    trouble.attempts = chat.attempts
                    raise

    async def _outcome(self, call: Call) -> Reply:
        office = self._office
        if office.halt.cause and not call.outcome.done():
            raise office.halt.error()
        self._awaited.add(call)
        try:
            outcome = await call.outcome
        except asyncio.CancelledError:
            if office.budget and call.outcome.cancelled() and not (call.line or call.holds_budget):
                call.holds_budget = True  # It will be billed, though its task has moved on.
                office.budget.hold(call.slip.most_usd)
            raise
        finally:
            self._awaited.remove(call)
        if isinstance(outcome, Halted):
            raise office.halt(outcome.kind, outcome.message)
        if isinstance(outcome, TaskError):
            raise _copy(outcome)
        return outcome

    def _close(self, error: Callable[[], Exception]) -> None:
        self._office.leaving.ring()
        halted = error()
        assert isinstance(halted, Halted)
        for call in self._awaited:
            if not call.outcome.done():
                call.outcome.set_result(halted)


def _copy(trouble: TaskError) -> TaskError:
    """One for each caller, since a shared exception would gather all their tracebacks."""
    twin = type(trouble).__new__(type(trouble), *trouble.args)
    vars(twin).update(vars(trouble))
    return twin
