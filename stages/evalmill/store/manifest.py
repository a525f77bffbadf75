"""What a run folder says about itself."""

from pathlib import Path
from typing import Any

import msgspec

from evalmill.errors import UsageError
from evalmill.jsonio import encode
from evalmill.redaction import redact_json
from evalmill_pipeline.files import replace_file

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SUMMARY = "summary.json"


class Variant(msgspec.Struct):
    name: str
    total: int
    """Tasks times repeats: the rows it has once the run is complete."""
    identity: dict[str, Any]
    """All that shapes its answers."""


class Spend(msgspec.Struct):
    """What one role's calls used over all invocations, superseded work included."""

    calls: int = 0
    unpriced_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    priced_usd: float = 0.0


class Invocation(msgspec.Struct, omit_defaults=True):
    """One command's work on the run."""

    command: str
    started_at: str
    versions: dict[str, str]
    git: dict[str, Any] | None = None
    reuse: dict[str, Any] = {}
    """`kept` rows, `redone` rows by reason, `removed` rows, and the `changed` settings."""
    finished_at: str | None = None
    """None while it runs, and after a kill."""
    wall_s: float | None = None
    stopped: dict[str, str] | None = None
    """The `kind` and `message` of what ended it early."""
    stages: list[dict[str, Any]] = []
    bottleneck: dict[str, str] | None = None
    """Its `name`, and the `advice` that would lift it."""


class Manifest(msgspec.Struct):
    evalmill_format: int
    settings: dict[str, Any]
    """Those that differ from their defaults."""
    cases: list[str]
    variants: list[Variant]
    judge: dict[str, Any] = {}
    """The judge `models`, and `self_judged` where they default to the model under test."""
    endpoints: dict[str, str] = {}
    components: dict[str, Any] = {}
    """The configuration of environments, simulators and the like."""
    import_paths: list[str] = []
    script: str | None = None
    """The program to run again, where the run uses code that only it can supply."""
    finished: bool = False
    """Every task has a verdict."""
    spend: dict[str, Spend] = {}
    set_aside_usd: float = 0.0
    """What the work that `--fresh` set aside had cost."""
    invocations: list[Invocation] = []


class _Stamp(msgspec.Struct):
    evalmill_format: int


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise UsageError(
            f"{folder} is not a run folder: it has no {MANIFEST}. Name the folder that --out made."
        )
    data = path.read_bytes()
    try:
        version = msgspec.json.decode(data, type=_Stamp).evalmill_format
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{folder} has format version {version}, and this evalmill reads up to {FORMAT_VERSION}. "
                "Upgrade evalmill."
            )
        return msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise UsageError(f"{path} is not a run's manifest ({error}). Name another folder.") from error


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_json(folder / MANIFEST, manifest)


def write_json(path: Path, value: Any) -> None:
    with replace_file(path) as file:
        file.write(msgspec.json.format(redact_json(encode(value))) + b"\n")
