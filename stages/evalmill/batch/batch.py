"""One batch, from its record on disk to its replies in the checkpoint."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Any

from evalmill.batch.api import (
    TRANSFER_SECONDS,
    BadLines,
    BatchNotFound,
    BatchStatus,
    BatchTooLarge,
    Unfinished,
)
from evalmill.batch.state import BatchCall, BatchState, Requeued
from evalmill.batch.submissions import Submission
from evalmill.batch.support import BatchModel, no_batch_api
from evalmill.errors import Halted, TaskError
from evalmill.models.billing import IN_BATCH
from evalmill.models.faults import Throttled, TransientError, Unreachable
from evalmill.models.replies import read_completion
from evalmill.records import Reply, Usage
from evalmill_pipeline.log import logger

_KEPT_FOR_S = 28 * 86400
"""Seconds for which providers are sure to keep results."""
SHOWS_WITHIN_S = 10.0
"""How long a batch that the provider has received may take to appear in its list."""
_TAKEN_IN_PER_S = 2_000_000
_MAY_HAVE_WORKED = ("provider_error", "connection", "timeout", "bad_reply")
"""Faults despite which a batch may exist, as a gateway can fail after the provider has accepted it."""


class Batch:
    """Submits or finds one batch, waits for its end, stores its replies and delivers them to their calls."""

    def __init__(self, state: BatchState, submission: Submission, calls: dict[int, BatchCall]) -> None:
        self.submission = submission
        self.is_collecting = False
        """True while its replies are being delivered, when more requests may follow."""
        self.is_over = False
        self.is_on_record = bool(submission.sent_at)
        self.done = 0
        self.refusal: TaskError | None = None
        self.problem: Halted | None = None
        self._state = state
        self._calls = {self._custom_id(place): call for place, call in calls.items()}
        self._failures: list[tuple[BatchCall, TaskError]] = []

    @property
    def name(self) -> str:
        return self.submission.id or "(id not yet known)"

    async def run(self, model: BatchModel) -> None:
        """Follow the batch to its end. Returns early, with its record left in place, if the run is ending."""
        self._api, self._billing = model.api, model.billing
        try:
            if not self.is_on_record:
                await self._submit()
            if self.is_on_record and not self.submission.id:
                await self._locate()
            if self.submission.id:
                await self._follow(self.submission.id)
        except TaskError as fault:
            self.give_up(fault)
        except OSError as error:
            self.give_up(Halted("disk", f"Cannot record it: {error.strerror}. Make room, then resume."))
        finally:
            self.is_collecting, self.is_over = False, True

    def give_up(self, fault: TaskError) -> None:
        """Stop following the batch in this invocation. The run halts only if a task wants one of its replies."""
        what = f"{self.name} could not be followed" if self.is_on_record else "could not be submitted"
        message = f"{self.submission.model}'s batch {what}. {fault}"
        if isinstance(fault, BatchNotFound) and self.is_on_record:
            message += (
                " Use a key of the project that submitted it. To give it up and pay for its calls again, "
                f"delete {self._state.store.path(self.submission)}."
            )
        elif isinstance(fault, BatchNotFound):
            message = no_batch_api(self._api.transport, fault)
        self.problem = Halted("outage" if isinstance(fault, TransientError) else fault.kind, message)
        self.is_over = True
        self._fail_rest(self.problem)

    async def _submit(self) -> None:
        state, submission, api = self._state, self.submission, self._api
        lines = {name: call.line for name, call in self._calls.items() if call.line}
        for call in self._calls.values():
            call.line = None

        async def create() -> BatchStatus:
            submission.sent_at = time.time()
            self.is_on_record = True
            await asyncio.to_thread(state.store.save, submission)
            try:
                return await api.create(submission, lines)
            except TaskError as fault:
                if fault.kind not in _MAY_HAVE_WORKED:
                    self._remove_record()
                raise

        try:
            submission.anchor = await api.stage(lines)
            if state.ending.has_rung():
                return
            status = await api.with_retries(create, (Throttled, Unreachable))
        except (BatchTooLarge, BadLines, Throttled) as refusal:
            self._refused(refusal)
            return
        except TaskError as fault:
            if not self.is_on_record:
                raise
            logger().warning("batch unconfirmed", model=submission.model, cause=fault.message)
            return
        await self._note_id(status.id)
        state.notify(f"Submitted batch {status.id}: {len(lines):,} requests to {submission.model}.")

    async def _note_id(self, batch_id: str) -> None:
        self.submission.id = batch_id
        self._state.ids.add(batch_id)
        with suppress(OSError):  # The earlier record is enough to find it again.
            await asyncio.to_thread(self._state.store.save, self.submission)

    async def _locate(self) -> None:
        """Find the batch whose creation was never confirmed, or make sure that there is none."""
        submission = self.submission
        cut_off_by = min(time.time(), submission.sent_at + TRANSFER_SECONDS)
        sure_at = cut_off_by + SHOWS_WITHIN_S + submission.size / _TAKEN_IN_PER_S
        others: set[str] = set()
        async for _ in self._state.polls():
            is_sure = time.time() > sure_at
            for status in await self._api.since(submission):
                if status.id in others or status.id in self._state.ids:
                    continue
                is_ours = await self._api.recognize(submission, status)
                if is_ours:
                    await self._note_id(status.id)
                    return
                if is_ours is None:
                    is_sure = False
                else:
                    others.add(status.id)
            if is_sure:
                self._remove_record()
                fault = TransientError("provider_error", "The provider did not take its batch.", done=False)
                self._fail_rest(fault)
                return

    async def _follow(self, batch_id: str) -> None:
        async for _ in self._state.polls():
            status = await self._api.status(batch_id)
            self.done = status.done
            if status.has_ended:
                await self._collect(status)
                return

    async def _collect(self, status: BatchStatus) -> None:
        self.is_collecting = True
        for path in status.results:
            try:
                await self._api.with_retries(partial(self._download, path))
            except BatchNotFound as gone:
                if time.time() - status.created_at < _KEPT_FOR_S:
                    raise
                self._state.notify(f"The provider no longer has the results of batch {self.name}. {gone}")
        if await self._state.store.sync():
            self._remove_record()
        if status.refusal:
            self._refused(status.refusal)
            return
        unanswered = len(self._calls) + len(self._failures)
        answered = len(self.submission.records) - unanswered
        self._state.notify(f"Batch {self.name} has ended: {answered:,} answered, {unanswered:,} not.")
        self._fail_rest(Unfinished("it is not among the results"))

    async def _download(self, path: str) -> None:
        async with self._api.results(path) as results:
            async for custom_id, result in results:
                if call := self._calls.pop(custom_id, None):
                    self._take_result(call, result)
                    if not len(self._calls) % 64:
                        await asyncio.sleep(0)

    def _take_result(self, call: BatchCall, result: Any) -> None:
        api, record = self._api, call.record
        keep = partial(self._state.store.keep, self.submission, record)
        try:
            if isinstance(result, TaskError):
                raise result
            data = api.parse(
                result, partial(api.read_result, hints=record.hints), "The result holds no answer"
            )
            call.usage = self._billing.usage(data, IN_BATCH)
            reply = read_completion(data, call.usage, record.cap, api.transport.secrets)
        except TaskError as fault:
            usage = call.usage or Usage()
            if usage.input_tokens is not None or (isinstance(fault, TransientError) and fault.maybe_billed):
                keep(Reply({}, None, usage), is_answer=False)
            self._failures.append((call, fault))
            return
        keep(reply, is_answer=record.is_answer(reply))
        self._deliver(call, reply, record.most_usd)

    def _refused(self, refusal: TaskError) -> None:
        """Fail or requeue the calls of a batch that was not run. Its queue learns from one that was too large."""
        self.refusal, again = refusal, Requeued()
        places = range(len(self.submission.records))
        if isinstance(refusal, BatchTooLarge | Throttled):
            self._fail_rest(again)
        elif isinstance(refusal, BadLines) and any(place in places for place in refusal.by_place):
            self._fail_rest(again, refusal.by_place)
        else:
            kind = refusal.kind if isinstance(refusal, Halted) else "batch_refused"
            self._fail_rest(Halted(kind, f"{self.submission.model}'s batch was refused. {refusal}"))

    def _fail_rest(self, fault: TaskError, by_place: dict[int, TaskError] | None = None) -> None:
        """Deliver the failures. They go last, so that one which halts the run costs no task its reply."""
        own = {self._custom_id(place): cause for place, cause in (by_place or {}).items()}
        rest = [(call, own.get(name, fault)) for name, call in self._calls.items()]
        for call, outcome in self._failures + rest:
            self._deliver(call, outcome, call.record.most_usd if self.is_on_record else 0)
        self._calls, self._failures = {}, []

    def _deliver(self, call: BatchCall, outcome: Reply | TaskError, cost_if_unknown: float) -> None:
        if call.holds_budget and self._state.budget:
            cost = call.usage.cost_usd if call.usage else None
            self._state.budget.settle(call.record.most_usd, cost_if_unknown if cost is None else cost)
            call.holds_budget = False
        if not call.outcome.done():
            call.outcome.set_result(outcome)

    def _custom_id(self, place: int) -> str:
        return f"{self.submission.token}-{place}"

    def _remove_record(self) -> None:
        self._state.store.remove(self.submission)
        self.is_on_record = False
