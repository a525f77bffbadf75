"""The replies and answers that have been paid for."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from evalmill._util.jsonio import encode
from evalmill._util.redaction import conceal, reveal
from evalmill.records import Job, Record, Reply, Role, Trace, Usage
from evalmill.store.manifest import Spend
from evalmill_pipeline.checkpoint.cache import Cache


class PaidReply(Record, frozen=True):
    role: Role
    model: str
    reply: Reply
    work_s: float
    """What it added to its task's clock: less than its latency where it overlapped another call."""


class Step(Record, frozen=True):
    """The outcome of any other costly step, such as a tool call or a request to an agent's server."""

    value: Any
    work_s: float


class Discard(Record, frozen=True):
    """A request that gave no answer, kept only so that it is counted."""

    role: Role
    model: str
    usage: Usage | None = None
    """None if it was lost."""


class Entry(Record, frozen=True):
    """One value in the checkpoint. Exactly one field is set."""

    reply: PaidReply | None = None
    answer: Trace | None = None
    step: Step | None = None
    discard: Discard | None = None


Pricer = Callable[[str, Usage, bool], Usage]
"""Given a model, its usage and whether it was a batch's, gives that usage at today's price."""

_NO_OWNER = 0
_decode = msgspec.json.Decoder(Entry).decode


def deserves_more_time(error_kind: str, latency_s: float | None, timeout_s: float) -> bool:
    """Whether an agent ran out of time under a limit that has since been raised."""
    return error_kind == "timeout" and latency_s is not None and latency_s < timeout_s


class Checkpoint:
    def __init__(self, memory: Cache, spend: dict[str, Spend], pricer: Pricer | None = None) -> None:
        self.memory = memory
        self._pricer = pricer
        self.spend = spend

    def reply(self, job: Job, key: int) -> PaidReply | None:
        return entry.reply if (entry := self.entry(job, key)) else None

    def answer(self, job: Job) -> Trace | None:
        return entry.answer if (entry := self.entry(job, job.answer_key)) else None

    def step(self, job: Job, key: int) -> Step | None:
        return entry.step if (entry := self.entry(job, key)) else None

    def entry(self, job: Job, key: int) -> Entry | None:
        value = self.memory.get(job.row_key, key)
        # Masked text is never graded or sent on: if its secret is gone, the work is done again.
        return self._read(whole) if value and (whole := reveal(value)) else None

    def keep_step(self, job: Job, key: int, step: Step) -> None:
        self.keep(job, key, Entry(step=step))

    def keep_reply(self, job: Job, key: int, paid: PaidReply) -> None:
        self.keep(job, key, Entry(reply=paid))

    def keep_answer(self, job: Job, trace: Trace) -> None:
        self.keep(job, job.answer_key, Entry(answer=trace))

    def keep_discard(self, model: str, role: Role, usage: Usage | None) -> None:
        self.keep_for(_NO_OWNER, int.from_bytes(os.urandom(7)), Entry(discard=Discard(role, model, usage)))

    def recount_spend(self, seen: Callable[[Role, str, Usage], None] = lambda *_: None) -> None:
        """After a kill, the manifest's count is behind the journal. `seen` hears of each call that we made."""
        self.spend.clear()
        for entry in self._entries():
            self._count(entry)
            if paid := entry.reply:
                seen(paid.role, paid.model, paid.reply.usage)
            elif (discard := entry.discard) and discard.usage:
                seen(discard.role, discard.model, discard.usage)

    def _entries(self) -> Iterator[Entry]:
        for part in self.memory.scan(["value"]):
            yield from map(self._read, part["value"].to_pylist())

    def _read(self, value: bytes) -> Entry:
        return _priced(_decode(value), self._pricer) if self._pricer else _decode(value)

    def keep(self, job: Job, key: int, entry: Entry) -> None:
        self.keep_for(job.row_key, key, entry)

    def keep_for(self, row_key: int, key: int, entry: Entry) -> None:
        self.memory.put(row_key, key, conceal(encode(entry)))
        self._count(entry)

    def _count(self, entry: Entry) -> None:
        if entry.reply:
            self._spend_of(entry.reply.role).add(entry.reply.reply.usage)
        elif entry.answer:
            for call in entry.answer.calls:
                if call.reported:
                    self._spend_of(call.role).add(call.usage)
        elif discard := entry.discard:
            if discard.usage:
                self._spend_of(discard.role).add(discard.usage)
            else:
                self._spend_of(discard.role).lost_requests += 1

    def _spend_of(self, role: Role) -> Spend:
        return self.spend.get(role) or self.spend.setdefault(role, Spend())


def _priced(entry: Entry, pricer: Pricer) -> Entry:
    """A cost that an agent reported stands. Only a batch's reply has no latency."""
    if paid := entry.reply:
        usage = pricer(paid.model, paid.reply.usage, not paid.reply.latency_s)
        return Entry(reply=replace(paid, reply=replace(paid.reply, usage=usage)))
    if (discard := entry.discard) and discard.usage:
        return Entry(discard=replace(discard, usage=pricer(discard.model, discard.usage, False)))
    if answer := entry.answer:
        calls = [
            replace(call, usage=pricer(call.model, call.usage, not (call.reported or call.latency_s)))
            if call.model and (call.usage.cost_usd is None or not call.reported)
            else call
            for call in answer.calls
        ]
        return Entry(answer=replace(answer, calls=calls))
    return entry
