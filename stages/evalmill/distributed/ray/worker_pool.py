"""The driver's hold on its Ray workers. Ray places and restarts them; this briefs them and hands out work."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any

import anyio

from evalmill._util.terminal import say
from evalmill.distributed.ray.cluster import address_in, is_joined, joined
from evalmill.distributed.ray.worker import Worker
from evalmill.distributed.ray.worker_config import WorkerConfig, brief
from evalmill.distributed.rpc import Link
from evalmill.errors import Halted, UsageError
from evalmill.models import Models
from evalmill.run.prepared_run import PreparedRun

_LOOK_EVERY_S = 0.02
_COUNT_CORES_EVERY_S = 5.0
_STRAGGLERS_S = 5.0
_START_S = 120.0
_LEAVE_S = 15.0
_ASK_AGAIN_S = 0.25
_START_TRIES = 3
_CHOICES = 8


@asynccontextmanager
async def hired(work: PreparedRun) -> AsyncIterator["WorkerPool"]:
    """Workers that are ready for this work, or a UsageError."""
    address = address_in(work.settings.ray)
    is_local = address is None and not is_joined()
    async with joined(address) as ray:
        crew = WorkerPool(ray, *brief(work, is_local), work.models)
        try:
            await crew.assemble()
            yield crew
        finally:
            crew.dismiss()


class _Seat:
    """One actor, over all its restarts."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.link: Link | None = None
        self.starting: asyncio.Future[str | None]
        self.keeper: asyncio.Task[None] | None = None


class WorkerPool:
    def __init__(self, ray: Any, briefing: WorkerConfig, archive: bytes, models: Models) -> None:
        self._ray = ray
        self._actor = ray.remote(max_restarts=-1, max_concurrency=16, enable_task_events=False)(Worker)
        self._briefing = briefing  # It holds keys, and Ray's object store may spill to disk.
        self._archive = ray.put(archive)
        self._models = models
        self._seats: list[_Seat] = []
        self._cells: list[_Seat] = []
        """Extra workers that take one task at a time."""
        self._free_cells: list[_Seat] = []
        self._ready: list[Link] = []
        self._desk: object = None

    @property
    def size(self) -> int:
        return len(self._ready)

    async def assemble(self) -> None:
        """Wait a little for all, or the first to be ready would be given every task."""
        self._fill_cores()
        starts = [seat.starting for seat in self._seats]
        if not starts:
            raise UsageError("The Ray cluster has no CPU. Add a node that has some.")
        if not (await asyncio.wait(starts, timeout=_START_S, return_when=asyncio.FIRST_COMPLETED))[0]:
            raise UsageError(f"No Ray worker started within {_START_S:g} s. See `ray status` for free CPUs.")
        for start in (await asyncio.wait(starts, timeout=_STRAGGLERS_S))[0]:
            if problem := start.result():
                raise UsageError(problem)

    @asynccontextmanager
    async def serving(self, desk: object) -> AsyncIterator[None]:
        """The workers call the methods of `desk`. However the block ends, they close their environments."""
        self._desk = desk
        for seat in self._seats:
            self._keep(seat)
        await asyncio.sleep(0)  # All that are ready are linked before the first task is handed out.
        try:
            yield
        finally:
            links = [seat.link for seat in self._seats + self._cells if seat.link]
            with anyio.move_on_after(_LEAVE_S, shield=True):
                await asyncio.gather(*(link.ask("close") for link in links), return_exceptions=True)

    def dismiss(self) -> None:
        for seat in self._seats + self._cells:
            seat.starting.cancel()
            if seat.keeper:
                seat.keeper.cancel()
            self._ray.kill(seat.actor)

    async def watch(self) -> None:
        """Take on the cores of nodes that join, and pass on a halt."""
        counted = monotonic()
        while not (halted := self._models.halted):
            await anyio.sleep(_LOOK_EVERY_S)
            if monotonic() - counted > _COUNT_CORES_EVERY_S:
                counted = monotonic()
                self._fill_cores()
        for seat in self._seats + self._cells:
            if seat.link:
                seat.link.tell("halt", halted.kind, halted.message)

    async def ask(self, method: str, *arguments: Any) -> Any:
        """Of a worker with little to do. Raises Lost if that one dies, and Halted if none is left."""
        since = monotonic()
        while not (ready := self._ready):
            await self._wait_for_worker(since)
        choices = ready if len(ready) <= _CHOICES else random.sample(ready, _CHOICES)
        return await min(choices, key=lambda link: link.load).ask(method, *arguments)

    async def ask_alone(self, method: str, *arguments: Any) -> Any:
        """Of a worker that does nothing else meanwhile, so that its death is this work's doing."""
        while not self._free_cells and len(self._cells) >= len(self._seats):
            await anyio.sleep(_LOOK_EVERY_S)
        cell = self._free_cells.pop() if self._free_cells else self._hire(self._cells, cores=0)
        try:
            since = monotonic()
            while not cell.link:
                await self._wait_for_worker(since)
            return await cell.link.ask(method, *arguments)
        finally:
            self._free_cells.append(cell)

    async def _wait_for_worker(self, since: float) -> None:
        if monotonic() - since > _START_S:
            self._models.halt("workers", f"No Ray worker has come back in {_START_S:g} s.")
        if halted := self._models.halted:
            raise Halted(halted.kind, halted.message)
        await anyio.sleep(_LOOK_EVERY_S)

    def _fill_cores(self) -> None:
        for _ in range(int(self._ray.cluster_resources().get("CPU", 0)) - len(self._seats)):
            self._hire(self._seats, cores=1)

    def _hire(self, group: list[_Seat], cores: int) -> _Seat:
        group.append(seat := _Seat(self._actor.options(num_cpus=cores).remote()))
        seat.starting = asyncio.ensure_future(self._start(seat))
        if self._desk:
            self._keep(seat)
        return seat

    async def _start(self, seat: _Seat, is_restart: bool = False) -> str | None:
        """Why the worker cannot work, if so. One that was lost is waited for until Ray has a place for it."""
        start, errors = seat.actor.start, self._ray.exceptions
        start = start if is_restart else start.options(max_task_retries=_START_TRIES)
        while True:
            try:
                problem = await start.remote(self._briefing, self._archive)
            except errors.RayError as error:
                if is_restart and isinstance(error, errors.ActorUnavailableError):
                    await asyncio.sleep(_ASK_AGAIN_S)
                    continue
                problem = f"{str(error).strip()}\nEvery machine needs evalmill, and your code's packages."
            return problem and f"A Ray worker cannot start: {problem}"

    def _keep(self, seat: _Seat) -> None:
        seat.keeper = asyncio.create_task(self._keep_linked(seat))

    async def _keep_linked(self, seat: _Seat) -> None:
        while not (problem := await seat.starting):
            seat.link = link = Link(self._desk)
            if halted := self._models.halted:
                link.tell("halt", halted.kind, halted.message)
            if seat in self._seats:
                self._ready.append(link)
            try:
                await self._carry(seat.actor, link)
            finally:
                seat.link = None
                with suppress(ValueError):
                    self._ready.remove(link)
                link.lose()
            if not self._models.halted:
                say("A Ray worker was lost. Its tasks carry on from their saved replies.")
            seat.starting = asyncio.ensure_future(self._start(seat, is_restart=True))
        say(problem)  # The others carry on, and the run halts if there are none.

    async def _carry(self, actor: Any, link: Link) -> None:
        """Until the worker is lost."""

        async def fetch() -> None:
            while True:
                link.deliver(await actor.speak.remote())

        async def send() -> None:
            while True:
                await actor.hear.remote(await link.take_batch())

        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(fetch())
                group.create_task(send())
        except* self._ray.exceptions.RayError:
            pass
