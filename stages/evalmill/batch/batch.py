"""One batch, from its record on disk to its replies in the checkpoint."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Any

from evalmill.batch.api import (
    UNREADABLE,
    Api,
    BadLines,
    Crowded,
    NotFound,
    Status,
    Unfinished,
)
from evalmill.batch.ledger import Submission
from evalmill.batch.recovery import find
from evalmill.batch.state import Again, Call, Office, spare_key
from evalmill.batch.support import no_batch_api
from evalmill.cost.prices import Price
from evalmill.errors import Halted, TaskError
from evalmill.models.faults import Throttled, TransientError, Unreachable
from evalmill.models.replies import read_choice, read_usage, true_finish
from evalmill.models.reservation import is_cut_by
from evalmill.records import Reply
from evalmill_pipeline.log import logger

_KEPT_FOR_S = 28 * 86400
"""Providers keep results for a little longer than this."""


class Batch:
    def __init__(self, office: Office, submission: Submission, calls: dict[int, Call]) -> None:
        self.submission = submission
        self.is_moving = False
        """Its replies are being handed out, so more requests may follow."""
        self.is_over = False
        self.is_on_record = bool(submission.sent_at)
        self.done = 0
        self.refusal: TaskError | None = None
        self.problem: Halted | None = None
        self._office = office
        self._calls = {self._custom_id(place): call for place, call in calls.items()}
        self._failures: list[tuple[Call, TaskError]] = []

    @property
    def name(self) -> str:
        return self.submission.id or "(id not yet known)"

    async def see_through(self, api: Api, price: Price | None) -> None:
        """Returns early, with its record left in place, if the run is ending."""
        self._api, self._price = api, price
        try:
            if not self.is_on_record:
                await self._submit()
            if self.is_on_record and not self.submission.id:
                await self._locate()
            if self.submission.id and (status := await self._await_end(self.submission.id)):
                await self._collect(status)
        except TaskError as trouble:
            self.give_up(trouble)
        except OSError as error:
            self.give_up(Halted("disk", f"Cannot record it: {error.strerror}. Make room, then resume."))
        finally:
            self.is_moving, self.is_over = False, True

    def give_up(self, trouble: TaskError) -> None:
        """For this invocation. The run halts only if a task wants one of its replies."""
        message = f"{self.submission.model}'s batch could not be submitted. {trouble}"
        if self.is_on_record:
            message = f"{self.submission.model}'s batch {self.name} could not be followed. {trouble}"
        if isinstance(trouble, NotFound) and self.is_on_record:
            message += (
                " Use a key of the project that submitted it. To give it up and pay for its calls again, "
                f"delete {self._office.ledger.path(self.submission)}."
            )
        elif isinstance(trouble, NotFound):
            message = no_batch_api(self._api.transport, trouble)
        self.problem = Halted("outage" if isinstance(trouble, TransientError) else trouble.kind, message)
        self.is_over = True
        self._fail_rest(self.problem)

    async def _submit(self) -> None:
        office, submission, api = self._office, self.submission, self._api
        lines = {name: call.line for name, call in self._calls.items() if call.line}
        for call in self._calls.values():
            call.line = None

        async def create() -> Status:
            submission.sent_at = time.time()
            self.is_on_record = True
            await asyncio.to_thread(office.ledger.save, submission)
            try:
                return await api.create(submission, lines)
            except TaskError as trouble:
                if not _may_have_worked(trouble):
                    self._strike_off()
                raise

        try:
            submission.anchor = await api.stage(lines)
            if office.leaving.has_rung():
                return
            status = await api.patiently(create, (Throttled, Unreachable))
        except (Crowded, BadLines, Throttled) as refusal:
            self._refused(refusal)
            return
        except TaskError as trouble:
            if not self.is_on_record:
                raise
            logger().warning("batch unconfirmed", model=submission.model, cause=trouble.message)
            return
        await self._note_id(status.id)
        office.tell(f"Submitted batch {status.id}: {len(lines):,} requests to {submission.model}.")

    async def _note_id(self, batch_id: str) -> None:
        self.submission.id = batch_id
        self._office.ids.add(batch_id)
        with suppress(OSError):  # The earlier record is enough to find it again.
            await asyncio.to_thread(self._office.ledger.save, self.submission)

    async def _locate(self) -> None:
        found = await find(self._office, self._api, self.submission)
        if found:
            await self._note_id(found)
        elif found is False:
            self._strike_off()
            self._fail_rest(
                TransientError("provider_error", "The provider did not take its batch.", done=False)
            )

    async def _await_end(self, batch_id: str) -> Status | None:
        async for _ in self._office.polls():
            status = await self._api.status(batch_id)
            self.done = status.done
            if status.has_ended:
                return status
        return None

    async def _collect(self, status: Status) -> None:
        self.is_moving = True
        for path in status.results:
            try:
                await self._api.patiently(partial(self._download, path))
            except NotFound as gone:
                if time.time() - status.created_at < _KEPT_FOR_S:
                    raise
                self._office.tell(f"The provider no longer has the results of batch {self.name}. {gone}")
        if await self._office.keeper.sync():
            self._strike_off()
        if status.refusal:
            self._refused(status.refusal)
            return
        unanswered = len(self._calls) + len(self._failures)
        answered = len(self.submission.slips) - unanswered
        self._office.tell(f"Batch {self.name} has ended: {answered:,} answered, {unanswered:,} not.")
        self._fail_rest(Unfinished("it is not among the results"))

    async def _download(self, path: str) -> None:
        async with self._api.results(path) as results:
            async for custom_id, result in results:
                if call := self._calls.pop(custom_id, None):
                    self._take(call, result)
                    if not len(self._calls) % 64:
                        await asyncio.sleep(0)

    def _take(self, call: Call, result: Any) -> None:
        slip, submission, keep = call.slip, self.submission, self._office.keeper.keep
        try:
            if isinstance(result, TaskError):
                raise result
            data = self._api.read_result(result, slip.hints)
        except TaskError as trouble:
            self._failures.append((call, trouble))
            return
        except UNREADABLE:
            unread = TransientError("bad_reply", f"The result holds no answer: {self._api.shown(result)}")
            self._failures.append((call, unread))
            return
        usage, spare = read_usage(data, self._price), spare_key(submission, slip)
        call.usage = usage
        try:
            message, reason = read_choice(data, self._api.transport.secrets)
        except TaskError as trouble:
            if usage.input_tokens is not None:
                keep(slip.owner, spare, slip.role, submission.model, Reply({}, None, usage))
            self._failures.append((call, trouble))
            return
        reply = Reply(message, true_finish(message, reason, usage, slip.cap), usage)
        is_answer = not (slip.is_our_cap and is_cut_by(slip.cap, reply))
        keep(slip.owner, slip.key if is_answer else spare, slip.role, submission.model, reply)
        self._hand_out(call, reply, slip.most_usd)

    def _refused(self, refusal: TaskError) -> None:
        """None of it was run. Its lane decides what becomes of a batch that was only too large."""
        self.refusal, again = refusal, Again()
        if isinstance(refusal, Crowded | Throttled):
            self._fail_rest(again)
            return
        if isinstance(refusal, BadLines) and any(
            place in range(len(self.submission.slips)) for place in refusal.by_place
        ):
            self._fail_rest(again, refusal.by_place)
            return
        kind = refusal.kind if isinstance(refusal, Halted) else "batch_refused"
        self._fail_rest(Halted(kind, f"{self.submission.model}'s batch was refused. {refusal}"))

    def _fail_rest(self, trouble: TaskError, by_place: dict[int, TaskError] | None = None) -> None:
        """Failures are handed out last, so that one which halts the run costs no task its reply."""
        own = {self._custom_id(place): fault for place, fault in (by_place or {}).items()}
        rest = [(call, own.get(name, trouble)) for name, call in self._calls.items()]
        for call, outcome in self._failures + rest:
            self._hand_out(call, outcome, call.slip.most_usd if self.is_on_record else 0)
        self._calls, self._failures = {}, []

    def _hand_out(self, call: Call, outcome: Reply | TaskError, cost_if_unknown: float) -> None:
        if call.holds_budget and self._office.budget:
            cost = call.usage.cost_usd if call.usage else None
            self._office.budget.settle(call.slip.most_usd, cost_if_unknown if cost is None else cost)
            call.holds_budget = False
        if not call.outcome.done():
            call.outcome.set_result(outcome)

    def _custom_id(self, place: int) -> str:
        return f"{self.submission.token}-{place}"

    def _strike_off(self) -> None:
        self._office.ledger.remove(self.submission)
        self.is_on_record = False


def _may_have_worked(trouble: TaskError) -> bool:
    """A gateway can fail after the provider has accepted, so only a refusal or no connection is proof."""
    return trouble.kind in ("provider_error", "connection", "timeout", "bad_reply")
