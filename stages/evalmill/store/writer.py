"""Moves finished rows and journalled work into Parquet, off the event loop."""

from array import array
from collections.abc import Callable
from time import monotonic

import anyio
import msgspec
import pyarrow as pa

from evalmill._util.redaction import redact_json
from evalmill.records import Job
from evalmill.store.folder import LEDGER, RunFolder
from evalmill.store.manifest import Manifest, write_manifest
from evalmill_pipeline.checkpoint.columns import from_json_lines, integers
from evalmill_pipeline.checkpoint.parts import Parts

FLUSH_EVERY_S = 2.0
"""How far results/ lags, and about what a power cut can cost."""

_FLUSH_AT_BYTES = 8 << 20
_LOOK_EVERY_S = 0.05


class Writer:
    def __init__(self, folder: RunFolder, manifest: Manifest) -> None:
        self._folder = folder
        self._manifest = manifest
        self._flush_error: OSError | None = None
        self._results: list[bytes] = []
        self._traces: list[bytes] = []
        self._row_bytes = 0
        self._keys = [array("q") for _ in LEDGER]
        self._filled, self._taken = anyio.Event(), anyio.Event()
        self._one_flush = anyio.Lock()
        self._thread = anyio.CapacityLimiter(1)  # Its own, so that users' threads cannot starve it.
        self._flushed_at = monotonic()
        _give_back_memory()  # What checking the cases took, or the first flush would come on top of it.

    def add(self, job: Job, result: bytes, trace: bytes) -> None:
        """Take a job's rows, as JSON Lines."""
        self._results.append(result)
        self._traces.append(trace)
        self._row_bytes += len(result) + len(trace)
        rows, answers, results = self._keys
        rows.append(job.row_key)
        answers.append(job.answer_key)
        results.append(job.result_key)

    @property
    def disk_error(self) -> OSError | None:
        return self._flush_error or self._folder.memory.disk_error

    @property
    def _backlog(self) -> int:
        return self._row_bytes + self._folder.memory.unsaved_bytes

    @property
    def is_full(self) -> bool:
        return self._backlog >= _FLUSH_AT_BYTES

    async def make_room(self) -> None:
        """Wait until the batch has been taken, or memory would grow as fast as the disk is slow."""
        self._filled.set()
        await self._taken.wait()

    async def keep_flushing(self) -> None:
        while True:
            with anyio.move_on_after(_LOOK_EVERY_S):
                await self._filled.wait()
            is_due = monotonic() - self._flushed_at >= FLUSH_EVERY_S
            if self.is_full or (is_due and self._backlog):
                await self.flush()

    async def flush(self) -> None:
        async with self._one_flush:
            self._flushed_at = monotonic()
            save = self._take_batch()
            self._taken.set()
            self._filled, self._taken = anyio.Event(), anyio.Event()
            try:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(save, limiter=self._thread)
            except OSError as error:
                self._flush_error = error

    def _take_batch(self) -> Callable[[], None]:
        folder, results, traces, keys = self._folder, self._results, self._traces, self._keys
        self._results, self._traces, self._keys = [], [], [array("q") for _ in LEDGER]
        self._row_bytes = 0
        save_memory = folder.memory.take_batch()
        manifest = msgspec.convert(msgspec.to_builtins(self._manifest), Manifest)

        def save() -> None:
            # Results come last, so that all a visible row rests on is already safe.
            save_memory()
            folder.ledger.append(pa.Table.from_arrays([integers(column) for column in keys], schema=LEDGER))
            _append_lines(folder.traces, traces)
            _append_lines(folder.results, results)
            write_manifest(folder.path, manifest)
            _give_back_memory()

        return save


def _append_lines(parts: Parts, lines: list[bytes]) -> None:
    if lines:
        data = redact_json(b"".join(lines))
        lines.clear()
        parts.append(from_json_lines(data, parts.schema))


def _give_back_memory() -> None:
    """Arrow's allocator and Python's would each hold on to a little more after every flush."""
    for pool in (pa.default_memory_pool(), pa.system_memory_pool()):
        pool.release_unused()
