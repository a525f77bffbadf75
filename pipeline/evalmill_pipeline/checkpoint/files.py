"""Files that a crash or a power cut leaves either old or new, never half written."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PATIENCE_S, BRIEF_PATIENCE_S = 60.0, 0.1
_RETRY_EVERY_S = 0.02


class FileInUse(PermissionError):
    """A file could not be replaced, as happens on Windows while another program has it open."""


@contextmanager
def replace_file(
    path: Path, draft: Path | None = None, patience_s: float | None = None
) -> Iterator[BinaryIO]:
    """Write a draft, and rename it to `path`. Raises FileInUse if that is refused for `patience_s`."""
    draft = draft or path.with_name(f".{path.name}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _rename(draft, path, time.monotonic() + (patience_s or PATIENCE_S))
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def _rename(draft: Path, path: Path, deadline: float) -> None:
    while True:
        try:
            draft.replace(path)
            return
        except PermissionError as error:
            if time.monotonic() >= deadline:
                raise FileInUse(
                    error.errno, f"Another program may have {path.name} open", str(path)
                ) from error
        time.sleep(_RETRY_EVERY_S)


def sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
