"""A variant of a run, such as one side of a comparison, and how a user names it: RUN, or RUN:VARIANT."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from evalmill.errors import UsageError, did_you_mean
from evalmill.store.manifest import MANIFEST, read_manifest


class VariantRef(NamedTuple):
    """One variant of one run."""

    folder: Path
    variant: str


class VariantCandidates(NamedTuple):
    """A run, and those of its variants that a name may mean."""

    folder: Path
    variants: list[str]

    def only(self) -> VariantRef:
        if len(self.variants) != 1:
            names = ", ".join(self.variants)
            raise UsageError(f"{self.folder} has the variants {names}. Name one, as {self.folder}:VARIANT.")
        return VariantRef(self.folder, self.variants[0])


def parse_candidates(name: str) -> VariantCandidates:
    """What RUN or RUN:VARIANT may mean."""
    # Both paths and variants may hold colons, so the run is the longest start that is one.
    ends = [len(name), *(at for at in reversed(range(len(name))) if name[at] == ":")]
    end = next((at for at in ends if Path(name[:at], MANIFEST).is_file()), len(name))
    folder, wanted = Path(name[:end]), name[end + 1 :]
    variants = [each.name for each in read_manifest(folder).variants]
    if not wanted:
        return VariantCandidates(folder, variants)
    matches = [wanted] if wanted in variants else [each for each in variants if each.endswith(f"/{wanted}")]
    if not matches:
        raise UsageError(f"{folder} has no variant {wanted!r}. {did_you_mean(wanted, variants)}")
    return VariantCandidates(folder, matches)


def choose_sides(names: Sequence[str]) -> tuple[VariantRef, VariantRef]:
    """A and B from `RUN` with two variants, from `A B`, or from `RUN VARIANT VARIANT`."""
    if len(names) == 3:
        names = [f"{names[0]}:{variant}" for variant in names[1:]]
    if len(names) > 2:
        raise UsageError("compare takes two runs, or a run and two of its variants.")
    a, b = parse_candidates(names[0]), parse_candidates(names[-1])
    same_run = a.folder.samefile(b.folder)
    if same_run and a.variants == b.variants and len(a.variants) == 2:
        return VariantRef(a.folder, a.variants[0]), VariantRef(b.folder, b.variants[1])
    if len(names) == 1:
        raise UsageError(
            f"{names[0]} has not two variants but {len(a.variants)} ({', '.join(a.variants)}). "
            "Name two runs, or a run and two of its variants."
        )
    shared = [each for each in a.variants if each in b.variants]
    if len(shared) == 1 and not same_run:
        return VariantRef(a.folder, shared[0]), VariantRef(b.folder, shared[0])
    return a.only(), b.only()


def baseline_for(baseline: str, variant: str) -> VariantRef:
    """The baseline's variant of the same name, or else its only one."""
    candidates = parse_candidates(baseline)
    return VariantRef(candidates.folder, variant) if variant in candidates.variants else candidates.only()
