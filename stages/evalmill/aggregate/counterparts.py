"""Which variant of an earlier run each variant of a later one is compared with."""

from collections.abc import Sequence

from evalmill._util.jsonio import fingerprint
from evalmill.aggregate.types import UnmatchedVariants
from evalmill.errors import UsageError
from evalmill.store.manifest import VariantRecord


def counterparts(earlier: Sequence[VariantRecord], later: Sequence[VariantRecord]) -> dict[str, str]:
    """The name of each later variant's counterpart: the one with its identity, its name, or that it replaced.

    A variant has none only if every earlier one is taken, so that an edit never lets it escape a gate.
    """
    contents = {old.name: fingerprint(old.identity, old.template) for old in earlier}
    names = {content: name for name, content in contents.items()}
    found: dict[str, str] = {}
    for new in later:
        content = fingerprint(new.identity, new.template)
        name = new.name if contents.get(new.name) == content else names.get(content, new.name)
        if name in contents:
            found[new.name] = name
    for any_model in (False, True):
        taken = set(found.values())
        for new in (each for each in later if each.name not in found):
            if free := [
                it for it in earlier if it.name not in taken and (any_model or it.model == new.model)
            ]:
                found[new.name] = _closest(new, free)
    return {new.name: found[new.name] for new in later if new.name in found}


def unmatched(
    earlier: Sequence[VariantRecord], later: Sequence[VariantRecord], found: dict[str, str]
) -> UnmatchedVariants:
    """The variants of each side that are in no pair."""
    return {
        "a": [old.name for old in earlier if old.name not in found.values()],
        "b": [new.name for new in later if new.name not in found],
    }


def _closest(new: VariantRecord, candidates: Sequence[VariantRecord]) -> str:
    def distance(old: VariantRecord) -> int:
        # Another model is no closer for having the same provider.
        keys = {*old.identity, *new.identity} - {"model", "endpoint"}
        return (old.template != new.template) + sum(
            old.identity.get(it) != new.identity.get(it) for it in keys
        )

    least = min(map(distance, candidates))
    closest = [old.name for old in candidates if distance(old) == least]
    if len(closest) > 1:
        raise UsageError(f"{new.name} could stand for any of {', '.join(closest)}.")
    return closest[0]
