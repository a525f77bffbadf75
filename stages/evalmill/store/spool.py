"""The run's tasks, validated and written down once, so that later edits to the case files cannot reach it."""

import random
import tempfile
from array import array
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import IO

import pyarrow as pa
from xxhash import xxh3_64

from evalmill._util.jsonio import decoder, encode
from evalmill._util.redaction import conceal, reveal
from evalmill.errors import UsageError
from evalmill.records import Task
from evalmill.store.images import Images
from evalmill.store.manifest import rerun_command
from evalmill_pipeline.checkpoint.files import replace_file

decode_task = decoder(Task)

_BLOCK_BYTES = 1 << 20


class Spool:
    """A nameless scratch file with one task on each line."""

    def __init__(self) -> None:
        self.count = 0
        self._file: IO[bytes] = tempfile.TemporaryFile(buffering=1 << 16)  # noqa: SIM115
        self._shuffled: array[int] | None = None

    def add(self, task: Task) -> None:
        self._file.write(encode(task) + b"\n")
        self.count += 1

    def shuffle(self, seed: int) -> None:
        starts = array("q", [0])
        for line in self:
            starts.append(starts[-1] + len(line))
        starts.pop()
        random.Random(seed).shuffle(starts)
        self._shuffled = starts

    def __iter__(self) -> Iterator[bytes]:
        """Each task as JSON. One pass at a time."""
        self._file.seek(0)
        if self._shuffled is None:
            return iter(self._file)
        return (self._line_at(start) for start in self._shuffled)

    def _line_at(self, start: int) -> bytes:
        self._file.seek(start)
        return self._file.readline()

    def save(self, folder: Path) -> str:
        """Keep a copy in the folder, and return the digest that names it."""
        digest, images = xxh3_64(), Images(folder.parent)
        for block in self._blocks():
            digest.update(block)
        with replace_file(_path(folder, digest.hexdigest())) as file:
            for block in self._blocks():
                file.write(pa.compress(images.to_references(block), "zstd"))
        return digest.hexdigest()

    def _blocks(self) -> Iterator[bytes]:
        self._file.seek(0)
        while block := self._file.read(_BLOCK_BYTES):
            yield conceal(block + self._file.readline())

    def close(self) -> None:
        self._file.close()


def saved_tasks(folder: Path, name: str, revealed: bool = False) -> Iterator[Task]:
    """Tasks that are to be run must be `revealed`, with their secrets put back."""
    path, digest, images = _path(folder, name), xxh3_64(), Images(folder.parent)
    fix = f"Give the case files again: {rerun_command(folder.parent)}, with the same options."
    damaged = UsageError(f"{path} is missing or damaged. {fix} Finished work is reused.")
    try:
        with BufferedReader(pa.input_stream(path, compression="zstd")) as lines:
            for stored in lines:
                if (line := images.restored(stored)) is None:
                    raise UsageError(f"An image in {images.folder} is missing or damaged. {fix}")
                digest.update(line)
                if (whole := reveal(line) if revealed else line) is None:
                    raise UsageError(f"A case holds a secret that is no longer in the environment. {fix}")
                yield decode_task(whole)
    except (OSError, ValueError) as error:
        raise damaged from error
    if digest.hexdigest() != name:
        raise damaged


def forget_other_tasks(folder: Path, name: str) -> None:
    for path in set(folder.glob(_path(folder, "*").name)) - {_path(folder, name)}:
        path.unlink()


def _path(folder: Path, name: str) -> Path:
    return folder / f"tasks-{name}.jsonl.zst"
