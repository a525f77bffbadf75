"""Moves finished rows and journalled work into Parquet, off the event loop."""

from array import array
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

import anyio
import msgspec
import pyarrow as pa

from evalmill._util.redaction import redact_json
from evalmill.records import Result
from evalmill.store.folder import LEDGER, RunFolder
from evalmill.store.images import Images
from evalmill.store.manifest import Manifest, write_manifest
from evalmill.store.rows import result_line, trace_lines
from evalmill_pipeline.checkpoint.columns import from_json_lines, integers
from evalmill_pipeline.checkpoint.files import BRIEF_PATIENCE_S, FileInUse
from evalmill_pipeline.checkpoint.parts import Parts

FLUSH_EVERY_S = 2.0
"""How far results/ lags, and about what a power cut can cost."""

_FLUSH_AT_BYTES = 8 << 20
_LOOK_EVERY_S = 0.05
_ENCODED_TOGETHER = 128
"""Making rows in a burst, with that code in the CPU's caches, takes about half the time."""
_ENCODED_AT_BYTES = 1 << 20


class Writer:
    """Gathers results, and flushes them with the checkpoint when they are many or old."""

    def __init__(self, folder: RunFolder, manifest: Manifest) -> None:
        self._folder = folder
        self._manifest = manifest
        self._flush_error: OSError | None = None
        self._variants = {variant.name: variant for variant in manifest.variants}
        self._finished: list[Result] = []
        self._results: list[bytes] = []
        self._traces: list[bytes] = []
        self._row_bytes = self._finished_bytes = 0
        self.growth = 0.0
        """The bytes by which recent traces were larger than their tasks, on average."""
        self._keys = [array("q") for _ in LEDGER]
        self._filled, self._taken = anyio.Event(), anyio.Event()
        self._one_flush = anyio.Lock()
        self._thread = anyio.CapacityLimiter(1)  # Its own, so that users' threads cannot starve it.
        self._flushed_at = monotonic()
        _give_back_memory()  # What checking the cases took, or the first flush would come on top of it.

    def add(self, result: Result, task_bytes: int, *, is_shared: bool) -> None:
        """Take a result. One that `is_shared` with users' code, which could change it, becomes rows at once."""
        self._finished.append(result)
        self._finished_bytes += task_bytes
        count = len(self._finished)
        is_large = self._finished_bytes + count * self.growth >= _ENCODED_AT_BYTES
        if is_shared or is_large or count >= _ENCODED_TOGETHER or not self._results:
            self._encode_rows()

    def _encode_rows(self) -> None:
        if not self._finished:
            return
        finished, self._finished = self._finished, []
        results = b"".join([result_line(each, self._variants[each.job.variant]) for each in finished])
        traces = b"".join(map(trace_lines, finished))
        self._results.append(results)
        self._traces.append(traces)
        self._row_bytes += len(results) + len(traces)
        growth, self._finished_bytes = max(0, len(traces) - self._finished_bytes) / len(finished), 0
        self.growth += (growth - self.growth) * min(1, len(finished) / 8)
        for name, keys in zip(LEDGER.names, self._keys, strict=True):
            keys.extend([getattr(each.job, name) for each in finished])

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
            if self.is_full or (is_due and (self._backlog or self._finished)):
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
        self._encode_rows()
        folder, results, traces, keys = self._folder, self._results, self._traces, self._keys
        self._results, self._traces, self._keys = [], [], [array("q") for _ in LEDGER]
        self._row_bytes = 0
        save_memory = folder.memory.take_batch()
        manifest = msgspec.convert(msgspec.to_builtins(self._manifest), Manifest)

        def save() -> None:
            # Results come last, so that all a visible row rests on is already safe.
            save_memory()
            folder.ledger.append(pa.Table.from_arrays([integers(column) for column in keys], schema=LEDGER))
            _append_lines(folder.traces, traces, folder.images)
            _append_lines(folder.results, results, folder.images)
            with suppress(FileInUse):  # The next flush brings it up to date.
                write_manifest(folder.path, manifest, BRIEF_PATIENCE_S)
            _give_back_memory()

        return save


def _append_lines(parts: Parts, lines: list[bytes], images: Images) -> None:
    if data := redact_json(b"".join(map(images.to_paths, lines))):
        lines.clear()
        parts.append(from_json_lines(data, parts.schema))


def _give_back_memory() -> None:
    """Arrow's allocator and Python's would each hold on to a little more after every flush."""
    for pool in (pa.default_memory_pool(), pa.system_memory_pool()):
        pool.release_unused()
