"""The fingerprints that work is stored under. Changing one makes every existing run pay again."""

from typing import Any

import pyarrow as pa
from xxhash import xxh3_64_intdigest

from evalmill._util.jsonio import fingerprint
from evalmill.records import Job, Task
from evalmill.store.manifest import VariantRecord
from evalmill_pipeline.checkpoint.columns import integers


class JobMaker:
    """Makes one variant's jobs."""

    def __init__(self, variant: VariantRecord, judging: dict[str, Any]) -> None:
        self.name = variant.name
        self._sees = variant.sees
        self._agent = fingerprint(variant.identity)
        self._judging = fingerprint(judging)

    def job(self, task: Task, stored: bytes, repeat: int, position: int) -> Job:
        """`stored` is the task as JSON: any edit to it makes a new row, though not always a new answer."""
        row = _row_key(self.name, task.id, repeat)
        seen = {name: value for name in self._sees if (value := getattr(task, name))}
        answer = fingerprint(row, self._agent, task.input, seen)
        result = xxh3_64_intdigest(stored, answer ^ self._judging) >> 1
        return Job(self.name, task, repeat, position, row, answer, result)


def row_keys(table: pa.Table) -> pa.Array:
    """The `row_key` of each row of a table that starts with the three key columns."""
    return integers(map(_row_key, *(column.to_pylist() for column in table.columns[:3])))


def _row_key(variant: str, task_id: str, repeat: int) -> int:
    return xxh3_64_intdigest(f"{variant}\0{task_id}\0{repeat}".encode()) >> 1
