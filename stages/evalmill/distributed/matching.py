"""Whether some run folders are distinct shards of one run."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from msgspec.structs import replace

from evalmill._util.jsonio import encode, fingerprint
from evalmill.config.build import fields_of
from evalmill.config.cases import CaseSettings
from evalmill.errors import UsageError
from evalmill.records import Task
from evalmill.run.shards import Shard
from evalmill.store.folder import RunFolder
from evalmill.store.manifest import Manifest, read_manifest
from evalmill.store.spool import saved_tasks

_SHOWN = 60


class Piece(NamedTuple):
    folder: RunFolder
    manifest: Manifest
    shard: Shard

    def tasks(self) -> Iterator[Task]:
        """Those of the whole run."""
        return saved_tasks(self.folder.checkpoint, self.manifest.tasks_digest)

    def __str__(self) -> str:
        return str(self.folder.path)


def matching_pieces(paths: Sequence[str]) -> list[Piece]:
    """In order, but for those that were killed before they had saved their tasks, which come last."""
    pieces = sorted(map(_piece, paths), key=lambda piece: (not piece.manifest.tasks_digest, piece.shard))
    if not pieces:
        raise UsageError("There is nothing to merge. Name the shards' run folders.")
    first, seen = pieces[0], dict[Shard, Piece]()
    for piece in pieces:
        if piece.shard in seen:
            raise UsageError(f"{seen[piece.shard]} and {piece} are both shard {piece.shard}. Name only one.")
        if piece.shard.of != first.shard.of:
            raise UsageError(
                f"{first} is shard {first.shard} and {piece} is shard {piece.shard}, so their tasks may overlap. "
                "Merge shards that have the same N."
            )
        seen[piece.shard] = piece
        if differences := _differences(_shaping(first), _shaping(piece)) or _task_differences(first, piece):
            raise UsageError(
                f"{first} and {piece} are not shards of the same run: {'; '.join(differences)}. "
                "Run one of them again in its folder, with --reuse and the other's cases and options."
            )
    return pieces


def _piece(path: str) -> Piece:
    folder = RunFolder.at(path or ".")
    manifest = read_manifest(folder.path)
    if not (shard := Shard.stored_in(manifest)):
        raise UsageError(f"{folder.path} is a whole run, not a shard. Merge folders made with --shard I/N.")
    return Piece(folder, manifest, shard)


def _shaping(piece: Piece) -> dict[str, Any]:
    """All that shapes the rows, the tasks aside. Limits, gates and paths may differ."""
    manifest = piece.manifest
    facts: dict[str, Any] = {"variants": sorted(variant.name for variant in manifest.variants)}
    for variant in manifest.variants:
        facts |= {f"{name} of {variant.name}": value for name, value in variant.identity.items()}
        facts[f"the first name of {variant.name}"] = variant.key
    return {**facts, **manifest.judge.get("identity", {}), "repeats": manifest.settings.get("repeats", 1)}


def _differences(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    names = [name for name in one | other if fingerprint(one.get(name)) != fingerprint(other.get(name))]
    if "variants" in names:  # All else about them follows from that.
        names = ["variants"]
    return [f"{name} differs ({_shown(one.get(name))} against {_shown(other.get(name))})" for name in names]


def _task_differences(one: Piece, other: Piece) -> list[str]:
    if other.manifest.tasks_digest in ("", one.manifest.tasks_digest):
        return []
    options = [
        {name: piece.manifest.settings.get(name) for name in fields_of(CaseSettings)}
        for piece in (one, other)
    ]
    for place, (ours, theirs) in enumerate(
        zip_longest(*(map(_wherever_from, piece.tasks()) for piece in (one, other))), 1
    ):
        if encode(ours) != encode(theirs):
            return [
                *_differences(*options),
                f"the tasks differ, first at case {place:,} ({_contrast(ours, theirs)})",
            ]
    return []


def _wherever_from(task: Task) -> Task:
    """The task without its file's name, which may differ from machine to machine."""
    others = {key: _wherever_from(each) for key, each in task.by_template.items()}
    return replace(task, dataset=None, by_template=others)


def _contrast(one: Task | None, other: Task | None) -> str:
    if one and other and one.id == other.id:
        names = [
            name
            for name in one.__struct_fields__
            if encode(getattr(one, name)) != encode(getattr(other, name))
        ]
        return f"the {' and '.join(names)} of {one.id!r}"
    return " against ".join(repr(task.id) if task else "none" for task in (one, other))


def _shown(value: Any) -> str:
    text = "unset" if value is None else encode(value).decode()
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
