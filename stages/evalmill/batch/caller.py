"""Joins batches to a run. Only a run with --batch, or with batches left from before, loads this."""

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any

import pyarrow.compute as pc
from msgspec.structs import replace

from evalmill._util.terminal import say
from evalmill.batch.admission import Gate
from evalmill.batch.client import Batches
from evalmill.batch.support import check_offered, probe
from evalmill.context.attempt import Attempt
from evalmill.context.callers import Caller, LiveCaller, ModelRequest
from evalmill.errors import UsageError
from evalmill.records import Reply, Role
from evalmill.run.evaluation import Evaluation
from evalmill.run.interrupts import run_blocking
from evalmill.store.checkpoint import Checkpoint
from evalmill.store.entries import Entry, PaidReply
from evalmill.store.folder import RunFolder
from evalmill.store.writer import Writer
from evalmill_pipeline.checkpoint.columns import integers
from evalmill_pipeline.stages import Stage, StageStats


def verify(evaluation: Evaluation, names: Iterable[str]) -> None:
    """Refuse what cannot be batched, so that a judge with no batch API does not show only after a day's wait."""
    if evaluation.settings.ray is not False:
        raise UsageError("--batch leaves the work to the provider, so it cannot use --ray. Keep one of them.")
    if evaluation.settings.until_decided:
        raise UsageError(
            "--batch submits all tasks at once, so --until-decided cannot stop early. Keep one of them."
        )
    checks = [spec for spec in evaluation.grader.specs if isinstance(spec, str | dict)]
    if any("max_latency" in spec for spec in checks) and any(
        each.models for each in evaluation.agents.values()
    ):
        raise UsageError("A batch's replies have no latency for max_latency to check. Keep one of them.")
    transports = [evaluation.models.get(name).transport for name in names]
    for transport in transports:
        check_offered(transport)
    run_blocking(lambda: probe(transports))


class BatchCaller(Caller):
    """Makes calls through providers' batch APIs. Without --batch, it only collects those that are under way."""

    def __init__(
        self, evaluation: Evaluation, folder: RunFolder, checkpoint: Checkpoint, writer: Writer, tasks: int
    ) -> None:
        settings = evaluation.settings
        if settings.ray is not False and tasks:
            raise UsageError(
                f"{folder.path} has batches at a provider. Resume it without --ray to collect them."
            )
        notify = (lambda _: None) if settings.quiet else say
        self._environments = evaluation.resources.environments if evaluation.resources else None
        if settings.batch and self._environments and self._environments.most < tasks:
            notify(
                f"A task keeps its environment open while it waits, so only {self._environments.most:,} "
                "can wait for a batch at once. Raise --max-environments for fewer, larger batches."
            )
        self._live = LiveCaller(checkpoint)
        self._batches = Batches(
            evaluation.models, settings, folder.batches, _Replies(checkpoint, writer), tasks, notify
        )
        self._last_with_environment = "judge" if evaluation.grader.needs_environment else "execute"
        self._gates: dict[str, Gate] = {}
        self.waiting_for = self._batches.waiting_for

    async def call(self, request: ModelRequest) -> PaidReply:
        model, body, role, row_key, key, _ = request
        if reply := await self._batches.call(model, body, role, row_key, key):
            return _paid(role, model.name, reply)
        return await self._live.call(request)

    def widened(self, stage: Stage) -> Stage:
        limit = stage.concurrency
        gate = self._gates[stage.name] = Gate(limit if callable(limit) else lambda: limit)
        self._batches.gates.append(gate)

        async def gated(attempt: Attempt) -> Any:
            try:
                await gate.enter(attempt.job.row_key)
                return await stage.work(attempt)
            finally:
                gate.leave(attempt.job.row_key)

        return dataclasses.replace(stage, work=gated, concurrency=gate.width)

    def opened(self, stats: Callable[[], list[StageStats]]) -> AbstractAsyncContextManager[None]:
        def is_busy() -> bool:
            active = {stage.name: stage.active for stage in stats()}
            return bool(active["aggregate"] or (active["setup"] and not self._are_environments_taken()))

        return self._batches.opened(is_busy)

    def _are_environments_taken(self) -> bool:
        holders = [*self._gates.values()][: [*self._gates].index(self._last_with_environment) + 1]
        return bool(
            self._environments and sum(len(gate.tasks) for gate in holders) >= self._environments.most
        )


@dataclasses.dataclass
class _Replies:
    """Where batches put their replies."""

    checkpoint: Checkpoint
    writer: Writer

    def keep(self, owner: int, key: int, role: Role, model: str, reply: Reply) -> None:
        self.checkpoint.put(owner, key, Entry(reply=_paid(role, model, reply)))

    def holds(self, keys: Iterable[int]) -> set[int]:
        wanted, parts = integers(keys), self.checkpoint.cache.scan(["key"])
        return {
            key for part in parts for key in part["key"].filter(pc.is_in(part["key"], wanted)).to_pylist()
        }

    async def sync(self) -> bool:
        await self.writer.flush()
        return not self.writer.disk_error


def _paid(role: Role, model: str, reply: Reply) -> PaidReply:
    return PaidReply(role, model, replace(reply, is_batched=True), 0.0)
