"""`--by`: verdicts by a key of the tasks' metadata."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from evalmill.aggregate.figures import breakdown
from evalmill.aggregate.parts import list_parts
from evalmill.aggregate.sql import Connection, connect, literal
from evalmill.aggregate.tally import Counting, Counts, most_tries
from evalmill.errors import UsageError, did_you_mean

_COLUMNS = ("category", "task_id", "repeat", "finish_reason", "error_kind", "expected")


def add_breakdowns(folder: Path, variants: Sequence[dict[str, Any]], keys: Sequence[str]) -> None:
    tries = most_tries(list_parts(folder, "results"))
    with connect(folder) as db:
        for key in keys:
            groups = _count(db, key, tries)
            for variant in variants:
                variant.setdefault("by", {})[key] = breakdown(groups[variant["variant"]])


def check_keys(folder: Path, keys: Sequence[str]) -> None:
    """Refuse a key that no result has, since it is most likely misspelt."""
    with connect(folder) as db:
        for key in keys:
            found = db.execute(f"SELECT 1 FROM results WHERE {_value_of(key)} IS NOT NULL LIMIT 1").fetchall()
            if not found and db.execute("SELECT 1 FROM results LIMIT 1").fetchall():
                sample = "SELECT DISTINCT unnest(json_keys(metadata)) FROM (FROM results LIMIT 1000)"
                known = {"category", *(name for (name,) in db.execute(sample).fetchall())}
                raise UsageError(
                    f"--by {key}: no result in {folder} has it. {did_you_mean(key, known - {key})}"
                )


def _count(db: Connection, key: str, tries: int) -> dict[str, dict[str | None, Counts]]:
    counting = Counting(["variant", "value"], tries)
    query = f"SELECT variant, task_id, status, score, {_value_of(key)} AS value FROM results"
    for batch in db.sql(query).to_arrow_reader(16_384):
        counting.add(pa.Table.from_batches([batch]))
    groups: dict[str, dict[str | None, Counts]] = defaultdict(dict)
    for (variant, value), counts in counting.counts().items():
        groups[variant][value] = counts
    return groups


def _value_of(key: str) -> str:
    """A key may itself hold dots, or be a dotted path, or name a column."""
    paths = dict.fromkeys([(key,), tuple(key.split(".")), tuple(key.removeprefix("metadata.").split("."))])
    pointers = ["".join("/" + step.replace("~", "~0").replace("/", "~1") for step in path) for path in paths]
    places = [f"json_extract_string(metadata, {literal(pointer)})" for pointer in pointers]
    return f"coalesce({', '.join([f'{key}::VARCHAR'] * (key in _COLUMNS) + places)})"
