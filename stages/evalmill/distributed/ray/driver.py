"""The pipeline in the driver, whose execute and judge stages wait for Ray workers.

The driver keeps all that must be one: the run folder, each model's quota and retries, the budget and the callbacks.
"""

import asyncio
import copy
import sys
import time
from bisect import bisect_left, bisect_right
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from evalmill._util.clock import Clock
from evalmill._util.jsonio import encode
from evalmill._util.redaction import reveal
from evalmill.context import Context, charge_for
from evalmill.distributed.ray.worker_config import agents_travel
from evalmill.distributed.ray.worker_pool import WorkerPool
from evalmill.distributed.rpc import Lost
from evalmill.errors import Halted
from evalmill.execute.stage import Executor
from evalmill.models.faults import TransientError
from evalmill.models.litellm_transport import LitellmTransport
from evalmill.records import Call, Failure, Job, Reply, Result, Role, Trace, Verdict
from evalmill.run.flow import Flow, alongside
from evalmill.run.prepared_run import PreparedRun
from evalmill.run.reuse import Reuse
from evalmill.session import Session
from evalmill.store.checkpoint import Checkpoint, Entry, PaidReply
from evalmill_pipeline.log import logger

_DEATHS_IN_COMPANY = 2
_DEATHS_ALONE = 2
_TASKS_PER_WORKER = 4

Outcome = tuple[Trace | None, Verdict | None, list[Call]]

_decode_outcome = msgspec.json.Decoder(Outcome, strict=False).decode
_decode_entry = msgspec.json.Decoder(Entry, strict=False).decode


class RayFlow(Flow):
    def __init__(
        self,
        work: PreparedRun,
        session: Session,
        reuse: Reuse,
        aggregate: Callable[[Result], Awaitable[None]],
        crew: WorkerPool,
    ) -> None:
        self._crew = crew
        self._errands = Errands(session, crew, reuse)
        self._away = None
        session.settings = work.settings
        if agents_travel(work):
            self._away = _AwayExecutor(work, session, self._errands, crew)
            work = copy.copy(work)
            work.equipment = None  # Each worker has its own.
        super().__init__(work, session, reuse.is_kept, aggregate, self._away)

    async def run(self, agents_have_work: bool) -> None:
        async with self._crew.serving(self._errands), alongside(self._crew.watch):
            await super().run(agents_have_work)

    async def judge(self, answered: tuple[Job, Trace], environment: Any = None) -> Result | None:
        job, trace = answered
        if self._away and job.row_key in self._away.verdicts:
            return Result(job, trace, *self._away.verdicts.pop(job.row_key))
        if trace.failure or not self._work.grader.waits:  # Quicker done than asked for.
            return await super().judge(answered)
        _, verdict, calls = await self._errands.run("judge", job, encode(trace))
        return Result(job, trace, verdict, calls) if verdict else None

    def _judge_concurrency(self) -> int:
        return max(super()._judge_concurrency(), _least_width(self._work, self._crew))


def _least_width(work: PreparedRun, crew: WorkerPool) -> int:
    return 1 if work.settings.concurrency else _TASKS_PER_WORKER * crew.size


class _AwayExecutor(Executor):
    def __init__(self, work: PreparedRun, session: Session, errands: "Errands", crew: WorkerPool) -> None:
        super().__init__(work.agents, session)
        self._work, self._errands, self._crew = work, errands, crew
        self.verdicts: dict[int, tuple[Verdict, list[Call]]] = {}
        """Those that were reached in a live environment, until the judge stage takes them."""

    def concurrency(self) -> int:
        """A task's environment is open only while its worker has it, so this bounds the environments too."""
        work = self._work
        least = _least_width(work, self._crew)
        width = max(super().concurrency(), least)
        if work.equipment and (environments := work.equipment.environments):
            return min(width, work.settings.max_environments or max(environments.most, least))
        return width

    def stored(self, job: Job) -> Trace | None:
        return None if self._work.grader.needs_environment else super().stored(job)

    async def run(self, ctx: Context, read_state: Callable[[], Awaitable[Any]] | None = None) -> Trace | None:
        if self._session.models.halted:
            return None
        trace, verdict, calls = await self._errands.run("execute", ctx.job)
        if verdict:
            self.verdicts[ctx.job.row_key] = verdict, calls
        return trace


@dataclass(slots=True)
class _Errand:
    """One stage of one job, while a worker has it."""

    job: Job
    entries: dict[int, Entry]
    """All that is remembered of it, from which another worker could carry on."""
    clock: Clock = field(default_factory=Clock)
    calls: set[asyncio.Task[Any]] = field(default_factory=set)


class Errands:
    """Hands work to the workers. Its other public methods are what they may ask of the driver."""

    def __init__(self, session: Session, crew: WorkerPool, reuse: Reuse) -> None:
        self._session, self._crew = session, crew
        self._recall = _Recall(session.checkpoint, reuse.survey.missing_rows) if reuse.survey else None
        self._open: dict[int, _Errand] = {}

    async def run(self, stage: str, job: Job, *arguments: Any) -> Outcome:
        """A job whose worker is lost goes to another, and in the end alone, to show whether it is the cause."""
        errand = self._open[job.row_key] = _Errand(job, self._recall.entries(job) if self._recall else {})
        try:
            for deaths in range(_DEATHS_IN_COMPANY + _DEATHS_ALONE):
                ask = self._crew.ask if deaths < _DEATHS_IN_COMPANY else self._crew.ask_alone
                try:
                    outcome = await ask(stage, encode(job), errand.entries, *arguments)
                    return _decode_outcome(_revealed(outcome)) if outcome else (None, None, [])
                except Lost:
                    logger().warning(
                        "worker lost", variant=job.variant, task_id=job.task.id, repeat=job.repeat
                    )
                    while errand.calls:  # Their replies are paid for, and the next worker starts from them.
                        await asyncio.wait(errand.calls)
            message = f"The Ray worker died each of the {deaths + 1} times that it ran this task."
            return _broken(job, Failure(stage, "worker_lost", message))
        except msgspec.ValidationError as error:
            return _broken(job, Failure(stage, "bad_trace", f"The agent's trace is ill-formed: {error}"))
        except Halted:
            return None, None, []
        except asyncio.CancelledError:
            for call in errand.calls:
                call.cancel()
            raise
        finally:
            del self._open[job.row_key]

    async def call(self, row: int, key: int, name: str, request: bytes, role: Role) -> Reply:
        """The reply is journalled before the worker has it."""
        if not (errand := self._open.get(row)):
            raise Halted("abandoned", "This task has ended.")
        model, task = self._session.models.get(name), asyncio.current_task()
        if type(transport := model.transport) is LitellmTransport:
            model.transport = _Forwarded(transport, self._crew)
        assert task
        errand.calls.add(task)
        errand.clock.call_started()
        charge_s = 0.0
        try:
            reply = await model.call(msgspec.json.decode(request), role)
            charge_s = charge_for(role, reply.latency_s)
        finally:
            errand.calls.discard(task)
            work_s = errand.clock.call_ended(charge_s)
        self._keep(errand, key, Entry(reply=PaidReply(role, name, reply, work_s)))
        return reply

    def keep(self, row: int, key: int, entry: bytes) -> None:
        if errand := self._open.get(row):
            with suppress(msgspec.ValidationError):  # It is an answer, and `run` is about to meet it too.
                self._keep(errand, key, _decode_entry(_revealed(entry)))

    def _keep(self, errand: _Errand, key: int, entry: Entry) -> None:
        self._session.checkpoint.keep(errand.job, key, entry)
        errand.entries[key] = entry

    async def caught_up(self) -> None:
        """Messages come in order, so all that the worker sent before this has been journalled."""

    async def announce(self, event: str, row: int, facts: dict[str, Any]) -> None:
        if (errand := self._open.get(row)) and self._session.announce:
            await self._session.announce(event, errand.job, **facts)

    def halt(self, kind: str, message: str) -> None:
        self._session.models.halt(kind, message)

    def log(self, line: bytes) -> None:
        facts = orjson.loads(line)
        getattr(logger(), facts.pop("level"))(**facts)

    def show(self, stream: str, text: str) -> None:
        with suppress(OSError, UnicodeError):  # An agent's printing is not worth the run.
            getattr(sys, stream).write(text)


def _revealed(data: bytes) -> bytes:
    """A secret that only the worker's machine has stays masked, since nothing here would know to mask it."""
    return reveal(data) or data


def _broken(job: Job, failure: Failure) -> Outcome:
    trace = Trace(messages=job.task.messages, failure=failure, started_at=time.time())
    return trace, Verdict("error", None, [], failure), []


class _Recall:
    """Finds all that earlier invocations left of a job, since a worker cannot ask for each piece in turn."""

    def __init__(self, checkpoint: Checkpoint, rows: pa.Array) -> None:
        self._checkpoint = checkpoint
        parts = (
            part.filter(pc.is_in(part["owner"], rows)) for part in checkpoint.memory.scan(["owner", "key"])
        )
        self._owners, self._keys = (
            memoryview(column.combine_chunks().buffers()[1] or b"").cast("B").cast("q")[: len(column)]
            for column in pa.concat_tables(parts).sort_by("owner").columns
        )

    def entries(self, job: Job) -> dict[int, Entry]:
        keys = self._keys[bisect_left(self._owners, job.row_key) : bisect_right(self._owners, job.row_key)]
        return {key: entry for key in keys if (entry := self._checkpoint.entry(job, key))}


class _Forwarded(LitellmTransport):
    """Has a worker make each attempt, since litellm costs many times the CPU that passing it on does."""

    def __init__(self, own: LitellmTransport, crew: WorkerPool) -> None:
        super().__init__(own.name, own.row, own.http)
        self._own, self._crew = own, crew

    async def open(self) -> None:
        """The workers do."""

    async def send(self, body: bytes) -> tuple[Any, Mapping[str, str]]:
        try:
            answer: tuple[Any, Mapping[str, str]] = await self._crew.ask("send", self.name, body)
        except Lost:
            raise TransientError("connection", "The Ray worker that made the call was lost.") from None
        return answer

    async def close(self) -> None:
        await self._own.close()
