"""Joins batches to a run. Only a run with --batch, or with batches left from before, pays for this."""

import dataclasses
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any

import pyarrow.compute as pc

from evalmill._util.terminal import say
from evalmill.batch import Batches, Gate, check_offered, probe
from evalmill.errors import UsageError
from evalmill.records import Reply, Role
from evalmill.run.interrupts import run_blocking
from evalmill.run.prepared_run import PreparedRun
from evalmill.store.checkpoint import Checkpoint, Entry, PaidReply
from evalmill.store.folder import RunFolder
from evalmill.store.writer import Writer
from evalmill_pipeline.checkpoint.columns import integers
from evalmill_pipeline.stages import Stage, StageStats


def verify_batching(work: PreparedRun, names: Iterable[str]) -> None:
    """Before anything is spent, so that a judge with no batch API does not show only after a day's wait."""
    if work.settings.ray is not False:
        raise UsageError("--batch leaves the work to the provider, so it cannot use --ray. Keep one of them.")
    if work.settings.until_decided:
        raise UsageError(
            "--batch submits all tasks at once, so --until-decided cannot stop early. Keep one of them."
        )
    checks = [spec for spec in work.grader.specs if isinstance(spec, str | dict)]
    if any("max_latency" in spec for spec in checks) and any(agent.models for agent in work.agents):
        raise UsageError("A batch's replies have no latency for max_latency to check. Keep one of them.")
    transports = [work.models.get(name).transport for name in names]
    for transport in transports:
        check_offered(transport)
    run_blocking(lambda: probe(transports))


@dataclasses.dataclass
class _Keeper:
    checkpoint: Checkpoint
    writer: Writer

    def keep(self, owner: int, key: int, role: Role, model: str, reply: Reply) -> None:
        self.checkpoint.keep_for(owner, key, Entry(reply=PaidReply(role, model, reply, 0.0)))

    def holds(self, keys: Iterable[int]) -> set[int]:
        wanted, parts = integers(keys), self.checkpoint.memory.scan(["key"])
        return {
            key for part in parts for key in part["key"].filter(pc.is_in(part["key"], wanted)).to_pylist()
        }

    async def sync(self) -> bool:
        await self.writer.flush()
        return not self.writer.disk_error


def open_batches(
    work: PreparedRun, folder: RunFolder, checkpoint: Checkpoint, writer: Writer, tasks: int
) -> Batches:
    settings = work.settings
    if settings.ray is not False and tasks:
        raise UsageError(f"{folder.path} has batches at a provider. Resume it without --ray to collect them.")
    tell = (lambda _: None) if settings.quiet else say
    environments = work.equipment.environments if work.equipment else None
    if settings.batch and environments and environments.most < tasks:
        tell(
            f"A task keeps its environment open while it waits, so only {environments.most:,} "
            "can wait for a batch at once. Raise --max-environments for fewer, larger batches."
        )
    return Batches(work.models, settings, folder.batches, _Keeper(checkpoint, writer), tasks, tell)


class Gating:
    """The stages that call models, widened for the tasks that wait."""

    def __init__(self, work: PreparedRun, batches: Batches) -> None:
        self._batches = batches
        self._environments = work.equipment.environments if work.equipment else None
        self._judges_live = work.grader.needs_environment

    def in_place_of(self, stages: list[Stage]) -> list[Stage]:
        set_up, execute, judge, aggregate = stages
        return [set_up, self._gated(execute), self._gated(judge), aggregate]

    def _gated(self, stage: Stage) -> Stage:
        limit, work = stage.concurrency, stage.work
        gate = Gate(limit if callable(limit) else lambda: limit)
        self._batches.gates.append(gate)
        return dataclasses.replace(stage, work=_through(gate, work), concurrency=gate.width)

    def opened(self, stats: Callable[[], list[StageStats]]) -> AbstractAsyncContextManager[None]:
        def is_busy() -> bool:
            set_up, _, _, aggregate = stats()
            return bool(aggregate.active or (set_up.active and not self._are_environments_taken()))

        return self._batches.opened(is_busy)

    def _are_environments_taken(self) -> bool:
        holders = self._batches.gates[: 2 if self._judges_live else 1]
        return bool(
            self._environments and sum(len(gate.seats) for gate in holders) >= self._environments.most
        )


def _through(gate: Gate, work: Callable[[Any], Awaitable[Any]]) -> Callable[[Any], Awaitable[Any]]:
    async def gated(item: Any) -> Any:
        """The item is a job, a job with its trace, or a scene."""
        owner = (item[0] if isinstance(item, tuple) else getattr(item, "job", item)).row_key
        try:
            await gate.enter(owner)
            return await work(item)
        finally:
            gate.leave(owner)

    return gated
