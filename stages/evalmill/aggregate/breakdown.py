"""`--by`: verdicts by a key of the tasks' metadata, or by a column."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from evalmill.aggregate.figures import group_summaries
from evalmill.aggregate.parts import list_parts
from evalmill.aggregate.sql import Connection, connect, literal
from evalmill.aggregate.totals import RowGroup, VerdictCounts, most_tries
from evalmill.aggregate.types import VariantSummary
from evalmill.errors import UsageError, did_you_mean

_COLUMNS = ("category", "task_id", "repeat", "finish_reason", "error_kind", "expected")
_COLUMNS_AFTER_METADATA = ("dataset", "model", "served_model")
"""Cases often have fields of these names, and then mean their own."""


def add_breakdowns(folder: Path, variants: Sequence[VariantSummary], keys: Sequence[str]) -> None:
    """Give each variant its verdicts by each key, under `by`."""
    tries = most_tries(list_parts(folder, "results"))
    with connect(folder) as db:
        for key in keys:
            groups = _count(db, key, tries)
            for variant in variants:
                variant.setdefault("by", {})[key] = group_summaries(groups[variant["variant"]])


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


def _count(db: Connection, key: str, tries: int) -> dict[str, dict[str | None, VerdictCounts]]:
    groups: dict[str, dict[str | None, VerdictCounts]]
    groups = defaultdict(lambda: defaultdict(lambda: VerdictCounts(tries)))
    query = f"SELECT variant, task_id, status, score, {_value_of(key)} AS value FROM results"
    for batch in db.sql(query).to_arrow_reader(16_384):
        for variant, rows in RowGroup.of(batch).split("variant"):
            for value, own in rows.split("value"):
                groups[variant][value].add(own)
    return groups


def _value_of(key: str) -> str:
    """SQL for a key's value. A key may itself hold dots, or be a dotted path, or name a column."""
    paths = dict.fromkeys([(key,), tuple(key.split(".")), tuple(key.removeprefix("metadata.").split("."))])
    pointers = ["".join("/" + step.replace("~", "~0").replace("/", "~1") for step in path) for path in paths]
    places = [f"json_extract_string(metadata, {literal(pointer)})" for pointer in pointers]
    column = [f"{key}::VARCHAR"]
    return f"coalesce({', '.join(column * (key in _COLUMNS) + places + column * (key in _COLUMNS_AFTER_METADATA))})"
