"""The files that `--output` writes."""

import os
from importlib import import_module
from pathlib import Path

from evalmill.aggregate.run import Run
from evalmill.errors import UsageError
from evalmill.settings.gates import GateSettings
from evalmill_pipeline.files import replace_file

_WRITERS = {
    ".json": "json",
    ".md": "markdown",
    ".xml": "junit",
    ".csv": "csv",
    ".html": "html",
    ".htm": "html",
}


def check_outputs(gates: GateSettings) -> None:
    """Refuse, before anything is spent, a report that could not be written or a baseline that is none."""
    for output in gates.outputs:
        _check_path(Path(output))


def write_outputs(run: Run, gates: GateSettings) -> None:
    for output in gates.outputs:
        path = Path(output)
        writer = import_module(f"{__name__}.{_WRITERS[path.suffix.lower()]}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_file(path) as file:
            writer.write(run, file)


def _check_path(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise UsageError(
            f"--output {path}: the suffix picks the format, so end it in .json, .md, .xml, .csv or .html. "
            "The run's folder is named by --out."
        )
    if path.is_dir():
        raise UsageError(f"--output {path} is a folder. Name a file.")
    home = next(parent for parent in path.absolute().parents if parent.exists())
    if not home.is_dir() or not os.access(home, os.W_OK | os.X_OK):
        raise UsageError(
            f"--output {path}: {home} is not a folder that can be written to. Name another place."
        )
