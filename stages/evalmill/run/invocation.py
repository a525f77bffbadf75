"""One invocation's work on a run folder, from taking the lock to writing the summary."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from evalmill._util.redaction import redact_json, register_environment
from evalmill._util.terminal import say
from evalmill.aggregate.run import Run
from evalmill.aggregate.sequential import Decider
from evalmill.aggregate.summary import summarize
from evalmill.cost.spend_history import SpendHistory
from evalmill.reports import check_outputs, write_outputs
from evalmill.run.interrupts import Interrupts
from evalmill.run.manifest_builder import next_manifest
from evalmill.run.prepared_run import PreparedRun, RunRequest
from evalmill.run.reuse import Reuse, describe_reuse, find_reuse
from evalmill.run.shards import ShardSpool, refuse_other_shard
from evalmill.run.supervisor import Supervisor
from evalmill.store.folder import LOG, RunFolder
from evalmill.store.manifest import SUMMARY, Manifest, write_json, write_manifest
from evalmill.store.spool import Spool, forget_other_tasks
from evalmill_pipeline.log import logger, logging_to

if TYPE_CHECKING:
    from evalmill.distributed.ray.worker_pool import WorkerPool


@asynccontextmanager
async def prepared(order: RunRequest) -> AsyncIterator[PreparedRun]:
    register_environment()
    with closing(ShardSpool(order.settings) if order.settings.shard is not None else Spool()) as spool:
        work = PreparedRun(order, spool)
        if order.waits_for_tasks:
            await anyio.to_thread.run_sync(work.take_tasks)
        else:
            work.take_tasks()
        await work.equip()
        yield work


async def invoke(order: RunRequest, interrupts: Interrupts) -> Run:
    settings = order.settings
    folder = RunFolder.at(settings.out)
    is_new = folder.manifest() is None
    async with prepared(order) as work, AsyncExitStack() as stack:
        names = [agent.name for agent in work.agents]
        check_outputs(settings, names, order.case_names)
        decider = (
            Decider(settings, names, work.spool.count, settings.repeats) if settings.until_decided else None
        )
        crew = None
        if is_new:  # Before the folder is made, so that bad usage leaves nothing behind.
            work.verify(agents_have_work=True)
            crew = await _workers(work, stack)
        with folder.locked(), logging_to(lambda line: _append_log(folder.path / LOG, line)):
            previous = folder.manifest()
            refuse_other_shard(settings, folder.path, previous)
            reuse = find_reuse(work, folder, previous)
            if previous and reuse.kept < reuse.total:
                work.verify(agents_have_work=reuse.unanswered > 0)
                crew = crew or await _workers(work, stack)
            accounts = SpendHistory(work, folder)
            if previous and not settings.fresh:
                accounts.review(previous, has_work=reuse.kept < reuse.total)
            if reuse.survey:
                say(describe_reuse(reuse.as_data()))
            manifest = _begin(work, folder, previous, reuse)
            await work.callbacks.run_started(folder.path)
            await Supervisor(work, folder, manifest, reuse, accounts, interrupts, decider, crew).run()
            run = Run(folder.path, summarize(folder.path, settings, settings.by))
            await work.callbacks.run_ended(run)
            with suppress(OSError):  # A full disk has been reported, and the summary is still printed.
                write_json(folder.path / SUMMARY, run.summary)
    write_outputs(run, settings)
    if settings.shard:
        say(f"This is shard {run.summary['shard']}. Join the shards with: evalmill merge RUN... --out RUN")
        if settings.max_cost:
            say(
                f"--max-cost {settings.max_cost:g} is for this shard alone, and each of the others has its own."
            )
    return run


async def _workers(work: PreparedRun, stack: AsyncExitStack) -> "WorkerPool | None":
    if work.settings.ray is False or not work.spool.count:
        return None
    from evalmill.distributed.ray.worker_pool import hired

    return await stack.enter_async_context(hired(work))


def _begin(work: PreparedRun, folder: RunFolder, previous: Manifest | None, reuse: Reuse) -> Manifest:
    """Bring the folder in line with this invocation. A kill at any step leaves a run with no stale row."""
    manifest = next_manifest(work, folder.path, reuse, previous)
    if previous and work.settings.fresh:
        say(f"The earlier work is set aside in {folder.set_aside(previous)}.")
    if previous is None:  # First, since it is what makes the folder a run's.
        write_manifest(folder.path, manifest)
    (folder.path / SUMMARY).unlink(missing_ok=True)
    folder.open_for_append()
    if reuse.damaged:
        logger().warning("damage found", places=reuse.damaged)
    if reuse.survey and not reuse.survey.is_tidy:
        folder.retain(reuse.survey.kept_rows)
    manifest.tasks_digest = work.spool.save(folder.checkpoint)
    write_manifest(folder.path, manifest)
    forget_other_tasks(folder.checkpoint, manifest.tasks_digest)
    return manifest


def _append_log(path: Path, line: bytes) -> None:
    with suppress(OSError), path.open("ab") as log:  # A full disk is noticed where it matters.
        log.write(redact_json(line) + b"\n")
