"""Takes a run's model calls into batches, and takes up the batches that earlier invocations left."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from evalmill.errors import Halted, Rejected, Trouble, UsageError
from evalmill.models.batch.api import QUESTION_SECONDS, Unfinished
from evalmill.models.batch.batch import Batch
from evalmill.models.batch.gate import MOST_TASKS, Gate
from evalmill.models.batch.lane import ENVELOPE_BYTES, Lane
from evalmill.models.batch.ledger import Keeper, Ledger, Slip
from evalmill.models.batch.offers import Terms, batch_price, check_offered
from evalmill.models.batch.office import Again, Call, Office, spare_key
from evalmill.models.faults import Passing
from evalmill.models.http import Http
from evalmill.models.model import Model
from evalmill.models.registry import Models
from evalmill.models.spending import Purchase, Spending, is_cut_by
from evalmill.models.tokens import Chat, Habits
from evalmill.records import Reply, Role
from evalmill.settings.limits import LimitSettings
from evalmill.terminal import say

MOST_UNFINISHED = 4
"""Batches that may end without running a request. Each can take a day, so this is fewer than --retries."""
_LOOK_EVERY_S, _STILL_LOOKS = 0.04, 3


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
        self._models = models
        self._settings = settings
        self._office = office = Office(Ledger(folder), keeper, models.budget, models.switch, tell)
        self._http = Http(QUESTION_SECONDS)
        self._habits = Habits()
        self._share = 2 * max(8, min(tasks, MOST_TASKS))
        """How many calls the budget should stretch to at once: an answer and a verdict for each task."""
        self._terms_of: dict[str, Terms] = {}
        self._lanes: dict[tuple[str, str], Lane] = {}
        self._batches: list[Batch] = []
        """Those that are under way, or that could not be followed."""
        self._earlier: dict[int, Call] = {}
        """Calls that an earlier invocation submitted, until their tasks ask for them."""
        self._awaited: set[Call] = set()
        self._take_up()
        office.halt.tell(self._close)

    def _take_up(self) -> None:
        office = self._office
        found = office.ledger.read()
        # A kill midway through a download leaves some of a batch's replies kept already.
        kept = found and office.keeper.holds(
            key for one in found for slip in one.slips for key in (slip.key, spare_key(one, slip))
        )
        for submission in found:
            calls = {
                place: Call(slip, holds_budget=True)
                for place, slip in enumerate(submission.slips)
                if slip.key not in kept and spare_key(submission, slip) not in kept
            }
            for call in calls.values():
                self._earlier[call.slip.key] = call
                if office.budget:
                    office.budget.hold(call.slip.most_usd)
            office.ids.update(filter(None, [submission.id]))
            self._batches.append(Batch(office, submission, calls))

    @asynccontextmanager
    async def opened(self, is_busy: Callable[[], bool]) -> AsyncIterator[None]:
        """`is_busy` says whether work outside the gates may still lead to calls."""
        try:
            async with anyio.create_task_group() as group:
                for batch in self._batches:
                    group.start_soon(self._follow_earlier, batch)
                group.start_soon(self._dispatch, group, is_busy)
                yield
                self._office.leaving.ring()
        finally:
            self._say_what_is_left()
            with anyio.CancelScope(shield=True):
                await self._http.close()

    async def call(
        self, model: Model, request: dict[str, Any], role: Role, owner: int, key: int
    ) -> Reply | None:
        """A reply that is already in the checkpoint; None if the call is to be made in the ordinary way."""
        earlier = self._earlier.pop(key, None)
        if not (earlier or self._settings.batch):
            return None
        body = bytes(memoryview(model.transport.pack(request)))  # A copy, without orjson's spare 4 kB.
        chat = Chat(request, body, role, self._habits)
        size, reply = len(body), None
        seat = next((gate.seats[owner] for gate in self.gates if owner in gate.seats), None)
        terms = await self._terms(model) if self._settings.batch else None
        if seat:
            seat.rest(size)
        try:
            if earlier:
                reply = await self._earlier_reply(earlier)
            if terms and not reply:
                reply = await self._buy(terms, chat, owner, key)
        finally:
            if seat:
                seat.call_ended(size)
                await seat.gate.resume_work(seat)
        return reply

    def waiting_for(self) -> str:
        """In words, for the progress display."""
        under_way = [batch for batch in self._batches if not batch.is_over]
        gathered = sum(len(lane.calls) for lane in self._lanes.values())
        parts = [f"{gathered:,} calls gathered"] if gathered else []
        if under_way:
            done, total = (
                sum(batch.done for batch in under_way),
                sum(len(b.submission.slips) for b in under_way),
            )
            which = f"batch {under_way[0].name}" if len(under_way) == 1 else f"{len(under_way)} batches"
            parts.insert(0, f"waiting for {which}: {done:,}/{total:,} answered")
        return ", ".join(parts)

    async def _earlier_reply(self, call: Call) -> Reply | None:
        try:
            reply = await self._outcome(call)
        except Passing:
            return None
        return None if call.slip.is_our_cap and is_cut_by(call.slip.cap, reply) else reply

    async def _buy(self, terms: Terms, chat: Chat, owner: int, key: int) -> Reply:
        asked = chat.cap
        purchase = terms.spending and Purchase(terms.spending, chat, terms.api.transport.pack)

        async def attempt(chat: Chat) -> Reply:
            line = await terms.api.line(chat.body)
            if len(line.body) + ENVELOPE_BYTES > terms.api.most_bytes:
                raise Rejected("too_long", "The request is larger than a whole batch may be.")
            most_usd = (purchase and purchase.held) or terms.most_usd(chat)
            call = Call(Slip(owner, key, chat.role, most_usd, chat.cap, chat.cap != asked, line.hints), line)
            self._lane(terms, line.features).add(call, len(line.body))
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
            except Trouble as trouble:
                chat.failures += 1
                chat.timeouts += isinstance(trouble, Unfinished)
                is_spent = chat.failures > self._settings.retries or chat.timeouts >= MOST_UNFINISHED
                if is_spent or not isinstance(trouble, Passing):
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
        if isinstance(outcome, Trouble):
            raise _copy(outcome)
        return outcome

    async def _terms(self, model: Model) -> Terms:
        if model.name not in self._terms_of:
            await model.transport.load()
            try:
                terms = self._open_terms(model)
                model.verify({})
            except UsageError as error:
                raise self._office.halt("usage", str(error)) from None
            self._terms_of.setdefault(model.name, terms)
        return self._terms_of[model.name]

    def _open_terms(self, model: Model) -> Terms:
        office, transport, price = self._office, model.transport, batch_price(model.price_at)
        api = check_offered(transport)(transport, self._http, self._settings.max_outage, office.leaving)
        if not (office.budget and price and any(price.dearest(1 << 31))):
            return Terms(api, price, None)
        longest = transport.row.get("max_output_tokens")
        return Terms(api, price, Spending(office.budget, price, longest, share=self._share))

    def _lane(self, terms: Terms, features: str) -> Lane:
        name = (terms.api.transport.name, features)
        if name not in self._lanes:
            self._lanes[name] = Lane(self._office, terms.api, terms.price)
        return self._lanes[name]

    async def _dispatch(self, group: TaskGroup, is_busy: Callable[[], bool]) -> None:
        seen = still_looks = 0
        while True:
            await self._office.leaving.sleep(_LOOK_EVERY_S)
            if self._office.leaving.has_rung:
                return
            moves = sum(gate.moves for gate in self.gates) + sum(
                len(lane.calls) for lane in self._lanes.values()
            )
            is_moving = (
                moves != seen
                or is_busy()
                or any(gate.working for gate in self.gates)
                or any(batch.is_moving for batch in self._batches)
            )
            seen, still_looks = moves, 0 if is_moving else still_looks + 1
            for lane in self._lanes.values():
                while batch := lane.next_batch(still_looks >= _STILL_LOOKS, self._open_for(lane)):
                    self._batches.append(batch)
                    group.start_soon(self._follow_new, lane, batch)

    async def _follow_new(self, lane: Lane, batch: Batch) -> None:
        await batch.see_through(lane.api, lane.price)
        self._retire(batch)
        lane.ended(batch, self._open_for(lane))

    def _open_for(self, lane: Lane) -> int:
        name = lane.api.transport.name
        return sum(batch.submission.model == name and not batch.is_over for batch in self._batches)

    async def _follow_earlier(self, batch: Batch) -> None:
        submission = batch.submission
        try:
            model = self._models.get(submission.model)
            if model.endpoint != submission.endpoint:
                raise UsageError(f"It is at {submission.endpoint}, and the base URL now points elsewhere.")
            await model.transport.load()
            model.transport.check_access()
            terms = self._open_terms(model)
        except UsageError as error:
            batch.give_up(Halted("usage", str(error)))
            return
        self._office.tell(
            f"Reattaching to batch {batch.name}: {len(submission.slips):,} requests to {model.name}."
        )
        await batch.see_through(terms.api, terms.price)
        self._retire(batch)

    def _retire(self, batch: Batch) -> None:
        if not batch.is_on_record:
            self._batches.remove(batch)

    def _close(self, error: Callable[[], Exception]) -> None:
        self._office.leaving.ring()
        halted = error()
        assert isinstance(halted, Halted)
        for call in self._awaited:
            if not call.outcome.done():
                call.outcome.set_result(halted)

    def _say_what_is_left(self) -> None:
        cause = self._office.halt.cause
        left = [batch for batch in self._batches if batch.is_on_record]
        for batch in left:
            if batch.problem and not (cause and cause.message == batch.problem.message):
                say(batch.problem.message)
        if running := [batch for batch in left if not batch.problem]:
            names = ", ".join(f"{batch.name} ({len(batch.submission.slips):,} requests)" for batch in running)
            say(
                f"Left running at the provider: {names}. "
                "Resuming this run collects the replies and counts their cost; nothing is submitted twice."
            )


def _copy(trouble: Trouble) -> Trouble:
    """One for each caller, since a shared exception would gather all their tracebacks."""
    twin = type(trouble).__new__(type(trouble), *trouble.args)
    vars(twin).update(vars(trouble))
    return twin
