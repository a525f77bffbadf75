"""Shards into one ordinary run folder."""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow.parquet as pq
from msgspec.structs import astuple, replace

from evalmill._util.jsonio import plain
from evalmill._util.redaction import register_environment
from evalmill._version import __version__
from evalmill.aggregate.run import Run
from evalmill.aggregate.summary import summarize
from evalmill.aggregate.types import Summary
from evalmill.config.build import build, canonical, fields_of, non_defaults
from evalmill.config.gates import GateSettings
from evalmill.distributed.matching import Piece, matching_pieces
from evalmill.errors import UsageError
from evalmill.reports import check_outputs, write_outputs
from evalmill.run.manifest_builder import now
from evalmill.run.spend_history import unrecorded_usd
from evalmill.store.checkpoint import Checkpoint
from evalmill.store.folder import LOCK, LOG, RunFolder
from evalmill.store.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    SUMMARY,
    Invocation,
    Manifest,
    Spend,
    read_manifest,
    write_json,
    write_manifest,
)
from evalmill_pipeline.checkpoint.cache import Cache
from evalmill_pipeline.checkpoint.files import replace_file

_DRAFT = ".merging"
_MAX_NAMED = 20


def merge(runs: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str], **gates: Any) -> Run:
    """Join shards into a new run folder. The gates default to the first shard's."""
    register_environment()
    pieces, target = matching_pieces([os.fspath(run) for run in runs]), RunFolder.at(os.fspath(out))
    first = pieces[0].manifest
    settings = build(GateSettings, canonical(GateSettings, gates), stored=first.settings)
    check_outputs(settings, first.variants, first.cases)
    _refuse_used(target, pieces)
    for piece in pieces:
        with _at_rest(piece):
            _refuse_unsettled(piece)
    tasks = sum(1 for _ in pieces[0].tasks())  # Reading them also shows that their file is sound.
    with target.locked(), _drafted(target, pieces) as draft:
        manifest = _joined_manifest(pieces, tasks, settings)
        [saved] = pieces[0].folder.checkpoint.glob(f"tasks-{first.tasks_digest}.jsonl.zst")
        _copy([saved], iter([draft.checkpoint / saved.name]))
        _copy_work(pieces, draft, manifest)
        draft.open_for_append(manifest)  # Some may be of an earlier format.
        run = Run(target.path, {**_conclude(draft, manifest, pieces, settings), "run": str(target.path)})
        write_json(draft.path / SUMMARY, run.summary)
    write_outputs(run, settings)
    return run


def _refuse_used(target: RunFolder, pieces: list[Piece]) -> None:
    for piece in pieces:
        if target.path.resolve().is_relative_to(piece.folder.path.resolve()):
            raise UsageError(f"--out {target.path} is in the shard {piece}. Name a new folder elsewhere.")
    if target.path.is_file() or any(not entry.name.startswith(".") for entry in target.path.glob("*")):
        raise UsageError(f"--out {target.path} is in use, so it was left alone. Name a new or empty folder.")


@contextmanager
def _at_rest(piece: Piece) -> Iterator[None]:
    """Keep writers out. A copy without the lock's file, or on a read-only disk, has none."""
    busy = UsageError(f"{piece} is still being written. Wait for that shard, stop it, or leave it out.")
    with ExitStack() as stack:
        if os.access(piece.folder.path / LOCK, os.W_OK):
            try:
                stack.enter_context(piece.folder.locked())
            except UsageError:
                raise busy from None
        if read_manifest(piece.folder.path) != piece.manifest:
            raise busy
        yield


def _refuse_unsettled(piece: Piece) -> None:
    """A journal entry that a kill cut short is no damage: it is only work to do again."""
    for table in piece.folder.tables:
        table.verify()
        for path in table.damaged:
            raise UsageError(f"{path} is damaged. Mend it with: evalmill resume {piece}")
    if any(piece.folder.batches.glob("*.json")):
        raise UsageError(
            f"{piece} has batches open at its provider. Collect them with: evalmill resume {piece}"
        )


@contextmanager
def _drafted(target: RunFolder, pieces: list[Piece]) -> Iterator[RunFolder]:
    """Built out of sight, so that a merge cut short is never taken for a run and can simply be repeated."""
    _refuse_used(target, pieces)  # Again, now that the lock is held.
    draft = RunFolder(target.path / _DRAFT)
    shutil.rmtree(draft.path, ignore_errors=True)
    try:
        draft.open_for_append()
        yield draft
        for entry in sorted(draft.path.iterdir(), key=lambda entry: entry.name == MANIFEST):
            entry.rename(target.path / entry.name)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)


def _joined_manifest(pieces: list[Piece], tasks: int, gates: GateSettings) -> Manifest:
    manifests = [piece.manifest for piece in pieces]
    first, replaced = manifests[0], {"shard", *fields_of(GateSettings)}
    settings = {name: value for name, value in first.settings.items() if name not in replaced}
    settings |= plain(non_defaults(gates))
    # Each shard had a budget of its own, and the run's counts what all of them spent.
    if budgets := [each.settings["max_cost"] for each in manifests if "max_cost" in each.settings]:
        settings["max_cost"] = fmean(budgets) * pieces[0].shard.of
    invocations = sorted(
        (one for each in manifests for one in each.invocations), key=lambda one: one.started_at
    )
    return replace(
        first,
        evalmill_format=FORMAT_VERSION,
        settings=settings,
        variants=[replace(variant, total=tasks * settings.get("repeats", 1)) for variant in first.variants],
        import_paths=list(dict.fromkeys(path for each in manifests for path in each.import_paths)),
        spend={},
        set_aside_usd=sum(each.set_aside_usd for each in manifests),
        unrecorded_usd=sum(unrecorded_usd(piece.folder, piece.manifest) for piece in pieces),
        invocations=[*invocations, Invocation("merge", now(), {"evalmill": __version__})],
    )


def _copy_work(pieces: list[Piece], draft: RunFolder, manifest: Manifest) -> None:
    """File by file, since no row is in two shards. `resume` takes up a killed shard's journal as any other."""
    parts = [_numbered(table.folder, "part-{:06}.parquet") for table in draft.tables]
    journals = _numbered(draft.checkpoint, "journal-{:09}.log")
    for piece in pieces:
        with _at_rest(piece):
            for table, places in zip(piece.folder.tables, parts, strict=True):
                _copy((path for path in table.paths() if pq.read_metadata(path).num_rows), places)
            _copy(piece.folder.memory.journal.segments(), journals)
            for image in piece.folder.images.folder.glob("[!.]*"):
                if not (place := draft.images.folder / image.name).exists():
                    _copy([image], iter([place]))
            _append_file(piece.folder.path / LOG, draft.path / LOG)
            for role, spent in _spend_of(piece).items():
                so_far = astuple(manifest.spend.get(role, Spend()))
                manifest.spend[role] = Spend(*map(sum, zip(so_far, astuple(spent), strict=True)))


def _numbered(folder: Path, pattern: str) -> Iterator[Path]:
    return (folder / pattern.format(number) for number in itertools.count())


def _spend_of(piece: Piece) -> dict[str, Spend]:
    spend = dict(piece.manifest.spend)
    if piece.manifest.is_open:
        memory = Cache(piece.folder.checkpoint)
        memory.recover()
        Checkpoint(memory, spend).recount_spend()
    return spend


def _copy(paths: Iterable[Path], places: Iterator[Path]) -> None:
    for path, place in zip(paths, places, strict=False):
        place.parent.mkdir(exist_ok=True)
        with path.open("rb") as reader, replace_file(place) as writer:
            shutil.copyfileobj(reader, writer)


def _append_file(source: Path, target: Path) -> None:
    if source.exists():
        with source.open("rb") as reader, target.open("ab") as writer:
            shutil.copyfileobj(reader, writer)


def _conclude(draft: RunFolder, manifest: Manifest, pieces: list[Piece], gates: GateSettings) -> Summary:
    """Whether the run is finished is read from its rows: a shard that is missing may have been empty."""
    this = manifest.invocations[-1]
    this.finished_at = now()
    if gaps := _gaps(pieces):
        this.stopped = {"kind": "shards", "message": gaps}
    write_manifest(draft.path, manifest)
    summary = summarize(draft.path, gates)
    manifest.finished = summary["complete"]
    write_manifest(draft.path, manifest)
    return summary


def _gaps(pieces: list[Piece]) -> str:
    count, given = pieces[0].shard.of, {piece.shard.number for piece in pieces}
    gaps = {
        "missing": (number for number in range(1, count + 1) if number not in given),
        "unfinished": (piece.shard.number for piece in pieces if not piece.manifest.finished),
    }
    sentences = []
    for state, numbers in gaps.items():
        if names := [f"{number}/{count}" for number in itertools.islice(numbers, _MAX_NAMED + 1)]:
            listed = ", ".join(names[:_MAX_NAMED]) + " and more" * (len(names) > _MAX_NAMED)
            sentences.append(f"Shards {listed} are {state}." if names[1:] else f"Shard {listed} is {state}.")
    return " ".join(sentences)
