"""The driver's Ray workers. Ray places and restarts them; this configures them and hands out work."""

import asyncio
import os
import random
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any

import anyio

from evalmill._util.terminal import say
from evalmill.context.session import Session
from evalmill.distributed.ray.cluster import address_in, is_joined, joined
from evalmill.distributed.rpc import Link
from evalmill.distributed.runner import RemoteRunner
from evalmill.distributed.worker import WorkerConfig, WorkerService
from evalmill.distributed.worker_config import worker_config
from evalmill.errors import Halted, UsageError
from evalmill.models import Models
from evalmill.run.prepared_run import PreparedRun
from evalmill.run.runner import Runner, alongside

_LOOK_EVERY_S = 0.02
_COUNT_CORES_EVERY_S = 5.0
_STRAGGLERS_S = 5.0
_START_S = 120.0
_LEAVE_S = 15.0
_ASK_AGAIN_S = 0.25
_START_TRIES = 3
_CHOICES = 8


@asynccontextmanager
async def ray_runner(run: PreparedRun) -> AsyncIterator[Callable[[Session], Runner]]:
    """Start workers for this run, or raise UsageError. Gives what makes the runner that uses them."""
    address = address_in(run.settings.ray)
    is_local = address is None and not is_joined()
    async with joined(address) as ray:
        pool = WorkerPool(ray, *worker_config(run, is_local), run.models)
        try:
            await pool.start()
            yield partial(RemoteRunner, run.evaluation, pool)
        finally:
            pool.stop()


class Worker:
    """The Ray actor. It is given nothing when it is made, since Ray would store that."""

    def __init__(self) -> None:
        self._service: WorkerService | None = None

    async def start(self, config: WorkerConfig, archive: bytes) -> str | None:
        if self._service:  # The driver has given up on it, and its tasks are being run elsewhere.
            os._exit(1)
        self._service = WorkerService()
        return await self._service.open(config, archive)

    async def receive(self, batch: bytes) -> None:
        assert self._service, "It has been restarted."
        self._service.link.deliver(batch)

    async def take_batch(self) -> bytes:
        assert self._service, "It has been restarted."
        return await self._service.link.take_batch()


class _Slot:
    """One actor, over all its restarts."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.link: Link | None = None
        self.starting: asyncio.Future[str | None]
        self.linker: asyncio.Task[None] | None = None


class WorkerPool:
    """One Ray actor for each of the cluster's cores."""

    def __init__(self, ray: Any, config: WorkerConfig, archive: bytes, models: Models) -> None:
        self._ray = ray
        self._actor = ray.remote(max_restarts=-1, max_concurrency=16, enable_task_events=False)(Worker)
        self._config = config  # It holds keys, and Ray's object store may spill to disk.
        self._archive = ray.put(archive)
        self._models = models
        self._slots: list[_Slot] = []
        self._isolated: list[_Slot] = []
        """Extra workers that take one task at a time."""
        self._free_isolated: list[_Slot] = []
        self._ready: list[Link] = []
        self._service: object = None

    @property
    def size(self) -> int:
        return len(self._ready)

    async def start(self) -> None:
        """Start the workers. Waits a little for all, or the first to be ready would be given every task."""
        self._fill_cores()
        starts = [slot.starting for slot in self._slots]
        if not starts:
            raise UsageError("The Ray cluster has no CPU. Add a node that has some.")
        if not (await asyncio.wait(starts, timeout=_START_S, return_when=asyncio.FIRST_COMPLETED))[0]:
            raise UsageError(f"No Ray worker started within {_START_S:g} s. See `ray status` for free CPUs.")
        for start in (await asyncio.wait(starts, timeout=_STRAGGLERS_S))[0]:
            if problem := start.result():
                raise UsageError(problem)

    @asynccontextmanager
    async def serving(self, service: object) -> AsyncIterator[None]:
        """Let the workers call the methods of `service`. However the block ends, they close their environments."""
        self._service = service
        for slot in self._slots:
            self._link(slot)
        await asyncio.sleep(0)  # All that are ready are linked before the first task is handed out.
        try:
            async with alongside(self._watch):
                yield
        finally:
            links = [slot.link for slot in self._slots + self._isolated if slot.link]
            with anyio.move_on_after(_LEAVE_S, shield=True):
                await asyncio.gather(*(link.ask("close") for link in links), return_exceptions=True)

    def stop(self) -> None:
        for slot in self._slots + self._isolated:
            slot.starting.cancel()
            if slot.linker:
                slot.linker.cancel()
            self._ray.kill(slot.actor)

    async def _watch(self) -> None:
        """Take on the cores of nodes that join, and pass on a halt."""
        counted = monotonic()
        while not (halted := self._models.halted):
            await anyio.sleep(_LOOK_EVERY_S)
            if monotonic() - counted > _COUNT_CORES_EVERY_S:
                counted = monotonic()
                self._fill_cores()
        for slot in self._slots + self._isolated:
            if slot.link:
                slot.link.tell("halt", halted.kind, halted.message)

    async def ask(self, method: str, *arguments: Any) -> Any:
        since = monotonic()
        while not (ready := self._ready):
            await self._wait_for_worker(since)
        choices = ready if len(ready) <= _CHOICES else random.sample(ready, _CHOICES)
        return await min(choices, key=lambda link: link.load).ask(method, *arguments)

    async def ask_alone(self, method: str, *arguments: Any) -> Any:
        while not self._free_isolated and len(self._isolated) >= len(self._slots):
            await anyio.sleep(_LOOK_EVERY_S)
        slot = self._free_isolated.pop() if self._free_isolated else self._add(self._isolated, cores=0)
        try:
            since = monotonic()
            while not slot.link:
                await self._wait_for_worker(since)
            return await slot.link.ask(method, *arguments)
        finally:
            self._free_isolated.append(slot)

    async def _wait_for_worker(self, since: float) -> None:
        if monotonic() - since > _START_S:
            self._models.halt("workers", f"No Ray worker has come back in {_START_S:g} s.")
        if halted := self._models.halted:
            raise Halted(halted.kind, halted.message)
        await anyio.sleep(_LOOK_EVERY_S)

    def _fill_cores(self) -> None:
        for _ in range(int(self._ray.cluster_resources().get("CPU", 0)) - len(self._slots)):
            self._add(self._slots, cores=1)

    def _add(self, group: list[_Slot], cores: int) -> _Slot:
        group.append(slot := _Slot(self._actor.options(num_cpus=cores).remote()))
        slot.starting = asyncio.ensure_future(self._start(slot))
        if self._service:
            self._link(slot)
        return slot

    async def _start(self, slot: _Slot, is_restart: bool = False) -> str | None:
        """Why the worker cannot work, if so. One that was lost is waited for until Ray has a place for it."""
        start, errors = slot.actor.start, self._ray.exceptions
        start = start if is_restart else start.options(max_task_retries=_START_TRIES)
        while True:
            try:
                problem = await start.remote(self._config, self._archive)
            except errors.RayError as error:
                if is_restart and isinstance(error, errors.ActorUnavailableError):
                    await asyncio.sleep(_ASK_AGAIN_S)
                    continue
                problem = f"{str(error).strip()}\nEvery machine needs evalmill, and your code's packages."
            return problem and f"A Ray worker cannot start: {problem}"

    def _link(self, slot: _Slot) -> None:
        slot.linker = asyncio.create_task(self._keep_linked(slot))

    async def _keep_linked(self, slot: _Slot) -> None:
        while not (problem := await slot.starting):
            slot.link = link = Link(self._service)
            if halted := self._models.halted:
                link.tell("halt", halted.kind, halted.message)
            if slot in self._slots:
                self._ready.append(link)
            try:
                await self._exchange(slot.actor, link)
            finally:
                slot.link = None
                with suppress(ValueError):
                    self._ready.remove(link)
                link.lose()
            if not self._models.halted:
                say("A Ray worker was lost. Its tasks carry on from their saved replies.")
            slot.starting = asyncio.ensure_future(self._start(slot, is_restart=True))
        say(problem)  # The others carry on, and the run halts if there are none.

    async def _exchange(self, actor: Any, link: Link) -> None:
        """Pass batches both ways, until the worker is lost."""

        async def fetch() -> None:
            while True:
                link.deliver(await actor.take_batch.remote())

        async def send() -> None:
            while True:
                await actor.receive.remote(await link.take_batch())

        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(fetch())
                group.create_task(send())
        except* self._ray.exceptions.RayError:
            pass
