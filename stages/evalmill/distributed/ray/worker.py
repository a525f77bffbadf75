"""A Ray worker: the run's own stages, with the driver standing in for its models and its checkpoint."""

import asyncio
import io
import os
import pickle
import sys
import tempfile
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from evalmill._util.hooks import describe
from evalmill._util.jsonio import encode
from evalmill._util.redaction import conceal, redact, redact_json, register_environment
from evalmill._version import __version__
from evalmill.distributed.ray.project_archive import unpack
from evalmill.distributed.ray.worker_config import WorkerConfig
from evalmill.distributed.rpc import Link
from evalmill.errors import UsageError
from evalmill.models.litellm_transport import LitellmTransport
from evalmill.records import Job, Reply, Result, Role, Task, Trace
from evalmill.run.flow import Flow
from evalmill.run.prepared_run import PreparedRun, RunRequest
from evalmill.run.scenes import Scene
from evalmill.session import Session
from evalmill.store.checkpoint import Checkpoint, Entry, PaidReply
from evalmill.store.manifest import FORMAT_VERSION, Manifest
from evalmill.store.spool import Spool
from evalmill_pipeline.log import logging_to

_decode_job = msgspec.json.Decoder(Job).decode
_decode_trace = msgspec.json.Decoder(Trace).decode


class Worker:
    """The Ray actor. It is given nothing when it is made, since Ray would store that."""

    def __init__(self) -> None:
        self._desk: Desk | None = None

    async def start(self, briefing: WorkerConfig, archive: bytes) -> str | None:
        """Returns why it cannot work, if so."""
        if self._desk:  # The driver has given up on it, and its tasks are being run elsewhere.
            os._exit(1)
        if briefing.version != __version__:
            return (
                f"It has evalmill {__version__}, and the driver {briefing.version}. Install the same on both."
            )
        os.environ.update(briefing.variables)
        register_environment()
        self._desk = Desk()
        return await self._desk.open(briefing, archive)

    async def hear(self, batch: bytes) -> None:
        assert self._desk, "It has been restarted."
        self._desk.link.deliver(batch)

    async def speak(self) -> bytes:
        assert self._desk, "It has been restarted."
        return await self._desk.link.take_batch()


class Desk:
    """What the driver may ask of a worker."""

    def __init__(self) -> None:
        self.link = Link(self)
        self._driver = _Driver(self.link)
        self._leave = asyncio.Event()
        self._opened: set[str] = set()
        self._opening = asyncio.Lock()

    async def open(self, briefing: WorkerConfig, archive: bytes) -> str | None:
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(_Stream(self.link, name), "utf-8", "backslashreplace", write_through=True)
            for name in ("stdout", "stderr")
        )
        ready: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._serving = asyncio.create_task(self._serve(briefing, archive, ready))
        return await ready

    async def _serve(
        self, briefing: WorkerConfig, archive: bytes, ready: "asyncio.Future[str | None]"
    ) -> None:
        """One task owns all that is open, as MCP clients and environments need."""
        async with AsyncExitStack() as stack:
            try:
                stack.enter_context(logging_to(self._log))
                await self._build(briefing, archive, stack)
            except (Exception, SystemExit) as error:
                ready.set_result(redact(str(error) if isinstance(error, UsageError) else describe(error)))
                return
            ready.set_result(None)
            await self._leave.wait()

    async def _build(self, briefing: WorkerConfig, archive: bytes, stack: AsyncExitStack) -> None:
        sys.path[:0] = briefing.import_path
        if archive:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="evalmill-"))
            unpack(archive, Path(folder), briefing.working_folder)
        stored = None if briefing.runs_agents else Manifest(FORMAT_VERSION, {}, [], briefing.variants)
        order = RunRequest(
            "run",
            pickle.loads(briefing.settings),
            list,
            [],
            continues=stored,
            stored_answers_only=bool(stored),
        )
        self._work = work = PreparedRun(order, stack.enter_context(closing(Spool())))
        for agent, variant in zip(work.agents, briefing.variants, strict=True):
            agent.name = variant.name  # A script's function is named after the script, which is not here.
        await work.equip()
        for name, tool in work.equipment.tools.items() if work.equipment else ():
            tool.key = briefing.tool_keys.get(name, tool.key)
        session = Session(work.models, self._driver, relay=self._driver)
        self._flow = Flow(work, session, b"", _pass_over)
        if briefing.has_callbacks:
            session.announce = self._driver.announce
        await stack.enter_async_context(self._flow.opened(briefing.runs_agents))
        for name in briefing.models:
            if type(work.models.get(name).transport) is LitellmTransport:
                await self._transport(name)

    def _log(self, line: bytes) -> None:
        self.link.tell("log", redact_json(line))

    async def close(self) -> None:
        self._leave.set()
        await self._serving

    def halt(self, kind: str, message: str) -> None:
        self._work.models.halt(kind, message)

    async def execute(self, job_json: bytes, entries: dict[int, Entry]) -> bytes | None:
        """The trace, with the verdict if that needs the live environment. None leaves the job pending."""
        job = _decode_job(job_json)
        set_up, execute, judge, _ = (stage.work for stage in self._flow.stages)
        self._driver.entries[job.row_key] = entries
        try:
            with logging_to(self._log):
                item = scene = await set_up((_Made(job), encode(job.task), job.repeat, job.position))
                for work in (execute, judge) if self._work.grader.needs_environment else (execute,):
                    item = item and await work(item)
            if isinstance(scene, Scene):
                if scene.lease:  # The driver counts an environment as open while it waits for the answer.
                    await scene.lease.closed.wait()
                return self._outcome(scene.trace if item else None, scene.result)
            return self._outcome(item and item[1], None)
        finally:
            del self._driver.entries[job.row_key]

    async def judge(self, job_json: bytes, entries: dict[int, Entry], trace: bytes) -> bytes | None:
        job = _decode_job(job_json)
        self._driver.entries[job.row_key] = entries
        try:
            with logging_to(self._log):
                result = await self._flow.judge((job, _decode_trace(trace)))
            return self._outcome(None, result)
        finally:
            del self._driver.entries[job.row_key]

    def _outcome(self, trace: Trace | None, result: Result | None) -> bytes | None:
        if halted := self._work.models.halted:  # Users' code may have found that the run cannot go on.
            self.link.tell("halt", halted.kind, redact(halted.message))
        if not (trace or result):
            return None
        return conceal(encode((trace, result and result.verdict, result.judge_calls if result else [])))

    async def send(self, model: str, body: bytes) -> tuple[Any, dict[str, str]]:
        """One attempt at a call that the driver has found room and money for."""
        data, headers = await (await self._transport(model)).send(body)
        return data, dict(headers)

    async def _transport(self, name: str) -> Any:
        transport = self._work.models.get(name).transport
        if name not in self._opened:
            async with self._opening:
                if name not in self._opened:
                    await transport.load()
                    await transport.open()
                    self._opened.add(name)
        return transport


class _Driver(Checkpoint):
    """The driver's checkpoint, models and callbacks, as a worker's contexts see them."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.entries: dict[int, dict[int, Entry]] = {}
        """What is remembered of each job under way."""

    def entry(self, job: Job, key: int) -> Entry | None:
        return self.entries.get(job.row_key, {}).get(key)

    def keep(self, job: Job, key: int, entry: Entry) -> None:
        self._link.tell("keep", job.row_key, key, conceal(encode(entry)))

    def keep_reply(self, job: Job, key: int, paid: PaidReply) -> None:
        """The driver did so before it passed the reply on."""

    async def call(self, job: Job, key: int, model: str, request: dict[str, Any], role: Role) -> Reply:
        reply: Reply = await self._link.ask("call", job.row_key, key, model, encode(request), role)
        return reply

    async def caught_up(self) -> None:
        await self._link.ask("caught_up")

    async def announce(self, event: str, job: Job, **facts: Any) -> None:
        await self._link.ask("announce", event, job.row_key, facts)


@dataclass
class _Made:
    """Stands in a ticket for the maker of a job whose fingerprints the driver has taken."""

    made: Job

    def job(self, task: Task, stored: bytes, repeat: int, position: int) -> Job:
        return self.made


async def _pass_over(result: Result) -> None:
    """The aggregate stage is the driver's."""


class _Stream(io.RawIOBase):
    """What users' code prints goes to the driver's terminal, and so never into Ray's logs."""

    def __init__(self, link: Link, name: str) -> None:
        self._link, self.name = link, name
        self._loop = asyncio.get_running_loop()
        self._own = getattr(sys, name)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._loop.call_soon_threadsafe(self._link.tell, "show", self.name, str(data, "utf-8", "replace"))
        return len(data)

    def fileno(self) -> int:
        """For a child process's output."""
        return int(self._own.fileno())
