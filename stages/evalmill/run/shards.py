"""One share of a run's tasks."""

import re
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from evalmill.config import Settings
from evalmill.errors import UsageError
from evalmill.records import Task
from evalmill.store.manifest import Manifest
from evalmill.store.spool import Spool


class Shard(NamedTuple):
    number: int
    of: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not (found and 1 <= int(found[1]) <= int(found[2])):
            raise UsageError(f"--shard cannot be {text!r}. Write I/N with I from 1 to N, as in 1/4.")
        return cls(int(found[1]), int(found[2]))

    @classmethod
    def stored_in(cls, manifest: Manifest) -> "Shard | None":
        return cls.parse(text) if (text := manifest.settings.get("shard")) else None

    def holds(self, task_id: str) -> bool:
        """By id alone, so that a task stays in its shard when others come or go. Run folders rest on this."""
        return xxh3_64_intdigest(task_id.encode()) % self.of == self.number - 1

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


class ShardSpool(Spool):
    """Yields one shard's tasks but saves them all, so that a merged run can finish a shard that never came."""

    def __init__(self, settings: Settings) -> None:
        self._shard = Shard.parse(settings.shard or "")
        if settings.until_decided:
            raise UsageError(
                "--until-decided must see all the tasks, so it cannot go with --shard. Remove one."
            )
        super().__init__()
        self._whole = Spool()

    def add(self, task: Task) -> None:
        self._whole.add(task)
        if self._shard.holds(task.id):
            super().add(task)

    def save(self, folder: Path) -> str:
        return self._whole.save(folder)

    def close(self) -> None:
        self._whole.close()
        super().close()


def refuse_other_shard(settings: Settings, folder: Path, previous: Manifest | None) -> None:
    """Shards that shared a folder would each move the others' rows out of the results."""
    if settings.shard is None or previous is None or settings.fresh:
        return
    wanted, held = Shard.parse(settings.shard), Shard.stored_in(previous)
    if wanted != held:
        raise UsageError(
            f"{folder} holds {f'shard {held}' if held else 'a whole run'}, not shard {wanted}. "
            "Give each shard an --out of its own."
        )
