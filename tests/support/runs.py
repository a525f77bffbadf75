"""Run folders written directly, for tests of what reads them."""

from collections import defaultdict
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from evalmill.store.manifest import FORMAT_VERSION, Manifest, VariantRecord, write_manifest
from evalmill.store.schemas import RESULTS, TRACES

STATUSES = {"P": "passed", "F": "failed", "E": "error"}


def row(task, outcome="P", **columns):
    """A result, whose outcome is P, F or E."""
    trouble = {"error_stage": "execute", "error_kind": "server", "error_message": "HTTP 500"}
    return {
        "variant": "m",
        "task_id": f"t{task}",
        "repeat": 0,
        "status": STATUSES[outcome],
        "score": {"P": 1.0, "F": 0.0}.get(outcome),
        "input": f"question {task}",
        "metadata": "{}",
        "scores": [],
        "judge_cost_usd": 0.0,
        **(trouble if outcome == "E" else {}),
        **columns,
    }


def rows(outcomes, **columns):
    """A task for each letter of a text, or for each text of a list. A dot is a try with no row."""
    return [
        row(task, outcome, repeat=repeat, **columns)
        for task, tries in enumerate(outcomes)
        for repeat, outcome in enumerate(tries)
        if outcome != "."
    ]


def _identity(variant):
    """A variant that is named like a model is that model."""
    return {"model": variant} if "/" in variant else {}


def write_run(folder, results, *, total=None, traces=(), part_rows=1000, settings=None, **manifest):
    folder = Path(folder)
    for name, schema, table in (("results", RESULTS, results), ("traces", TRACES, list(traces))):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number, start in enumerate(range(0, len(table) or 1, part_rows)):
            part = pa.Table.from_pylist(table[start : start + part_rows], schema)
            with (folder / name / f"part-{number:06}.parquet").open("wb") as file:
                pq.write_table(part, file)
    counts = defaultdict(int)
    for result in results:
        counts[result["variant"]] += 1
    variants = [
        VariantRecord(name, total or count, _identity(name)) for name, count in (counts or {"m": 0}).items()
    ]
    write_manifest(folder, Manifest(FORMAT_VERSION, settings or {}, [], variants, **manifest))
    return folder
