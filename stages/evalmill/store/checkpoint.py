"""The replies and answers that have been paid for."""

from typing import Any

import msgspec

from evalmill.jsonio import encode
from evalmill.records import Job, Record, Reply, Role, Trace, Usage
from evalmill.redaction import conceal, reveal
from evalmill.store.manifest import Spend
from evalmill_pipeline.memory import Memory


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


class Entry(Record, frozen=True):
    """One value in the checkpoint. Exactly one field is set."""

    reply: PaidReply | None = None
    answer: Trace | None = None
    step: Step | None = None


_decode = msgspec.json.Decoder(Entry).decode


def deserves_more_time(error_kind: str, latency_s: float | None, timeout_s: float) -> bool:
    """Whether an agent ran out of time under a limit that has since been raised."""
    return error_kind == "timeout" and latency_s is not None and latency_s < timeout_s


class Checkpoint:
    def __init__(self, memory: Memory, spend: dict[str, Spend]) -> None:
        self.memory = memory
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
        return _decode(whole) if value and (whole := reveal(value)) else None

    def keep_step(self, job: Job, key: int, step: Step) -> None:
        self.keep(job, key, Entry(step=step))

    def keep_reply(self, job: Job, key: int, paid: PaidReply) -> None:
        self.keep(job, key, Entry(reply=paid))

    def keep_answer(self, job: Job, trace: Trace) -> None:
        self.keep(job, job.answer_key, Entry(answer=trace))

    def recount_spend(self) -> None:
        """After a kill, the manifest's count is behind the journal."""
        self.spend.clear()
        for part in self.memory.scan(["value"]):
            for value in part["value"].to_pylist():
                self._count(_decode(value))

    def keep(self, job: Job, key: int, entry: Entry) -> None:
        self.keep_for(job.row_key, key, entry)

    def keep_for(self, row_key: int, key: int, entry: Entry) -> None:
        self.memory.put(row_key, key, conceal(encode(entry)))
        self._count(entry)

    def _count(self, entry: Entry) -> None:
        if entry.reply:
            self._add(entry.reply.role, entry.reply.reply.usage)
        elif entry.answer:
            for call in entry.answer.calls:
                if call.reported:
                    self._add(call.role, call.usage)

    def _add(self, role: Role, usage: Usage) -> None:
        (self.spend.get(role) or self.spend.setdefault(role, Spend())).add(usage)
