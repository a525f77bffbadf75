"""Task -> Job: one for each variant and repeat."""

from collections.abc import Iterator, Sequence
from itertools import repeat as forever
from typing import Any

from evalmill.records import Job
from evalmill.store.keys import JobMaker
from evalmill.store.manifest import VariantRecord
from evalmill.store.spool import Spool


def jobs(
    spool: Spool, variants: Sequence[VariantRecord], judging: dict[str, Any], repeats: int, is_kept: bytes
) -> Iterator[Job]:
    """The jobs that are not kept, task by task, so that a run cut short has compared its variants fairly."""
    makers = [JobMaker(variant, judging) for variant in variants]
    tries = [(maker, repeat) for repeat in range(repeats) for maker in makers]
    kept = iter(is_kept or forever(0))
    for position, stored in enumerate(spool):
        for maker, repeat in tries:
            if not next(kept):
                yield maker.job(stored, repeat, position)
