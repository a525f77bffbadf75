"""Scoring recorded answers, against a bare loop that parses, checks and writes Parquet.

    python benchmarks/recorded.py [--tasks N] [--rounds N] [--formats jsonl csv parquet]

Both are whole processes. The goal is at most 10 times the bare loop's time, in memory that stays flat: compare
the peak with that at a tenth of the tasks.
"""

import argparse
import csv
import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

FORMATS = ("jsonl", "csv", "parquet")
GOAL = 10


def answers(count: int) -> Iterator[dict[str, str]]:
    """Four in five are right."""
    for a in range(count):
        yield {
            "id": f"sum-{a}",
            "input": f"What is {a} + 7? Reply with the number alone.",
            "expected": str(a + 7),
            "output": str(a + 7 + (a % 5 == 0)),
            "category": f"group-{a % 4}",
        }


def write_answers(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(list(answers(count))), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, list(next(answers(1))))
            writer.writeheader()
            writer.writerows(answers(count))
        else:
            file.writelines(json.dumps(row) + "\n" for row in answers(count))


def bare_rows(path: Path) -> Iterator[dict[str, Any]]:
    if path.suffix == ".parquet":
        import pyarrow.parquet as pq

        for batch in pq.ParquetFile(path).iter_batches(8192):
            yield from batch.to_pylist()
    elif path.suffix == ".csv":
        with path.open(newline="") as text:
            yield from csv.DictReader(text)
    else:
        import orjson

        with path.open("rb") as lines:
            yield from map(orjson.loads, lines)


class WithoutPandas:
    """pyarrow imports pandas where it is installed, which would slow the floor."""

    def find_spec(self, name: str, *where: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def bare_loop(path: Path, out: Path) -> None:
    sys.meta_path.insert(0, WithoutPandas())
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema([*((name, pa.string()) for name in next(answers(1))), ("passed", pa.bool_())])
    rows, passed = bare_rows(path), 0
    with pq.ParquetWriter(out, schema) as writer:
        while batch := list(islice(rows, 8192)):
            for row in batch:
                row["passed"] = row["output"].strip() == row["expected"].strip()
                passed += row["passed"]
            writer.write_table(pa.Table.from_pylist(batch, schema))
    print(passed)


def compare(kind: str, tasks: int, rounds: int, folder: Path) -> dict[str, Any]:
    from harness import EVALMILL, Measured, measure

    def prepare(count: int) -> Path:
        path = folder / f"answers-{count}.{kind}"
        measure([sys.executable, __file__, "--tasks", count, "--write", path])  # apart, to keep us small
        return path

    def score(path: Path, count: int) -> Measured:
        with tempfile.TemporaryDirectory(dir=folder) as out:
            options = ["--agent", "recorded", "--check", "exact", "--min-pass-rate", "0", "--json"]
            run = measure([EVALMILL, "run", path, *options, "--out", Path(out, "run")])
        if run.exit or json.loads(run.stdout)["variants"][0]["passed"] != count * 4 // 5:
            sys.exit(f"evalmill did not score {path.name} rightly:\n{run.stderr}")
        return run

    def loop(path: Path) -> Measured:
        run = measure([sys.executable, __file__, "--bare", path, folder / "bare.parquet"])
        if run.exit or int(run.stdout) != tasks * 4 // 5:
            sys.exit(f"The bare loop did not score {path.name} rightly:\n{run.stderr}")
        return run

    tenth, path = score(prepare(tasks // 10), tasks // 10), prepare(tasks)
    pairs = [(loop(path), score(path, tasks)) for _ in range(rounds)]
    bare, ours = (min(runs, key=lambda run: run.wall_s) for runs in zip(*pairs, strict=True))
    return {
        "format": kind,
        "tasks": tasks,
        "bare s": bare.wall_s,
        "evalmill s": ours.wall_s,
        "ratio": ours.wall_s / bare.wall_s,
        "CPU ratio": ours.cpu_s / bare.cpu_s,
        "peak MB": ours.peak_mb,
        "peak MB at a tenth": tenth.peak_mb,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3, help="the fastest round of each counts")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--bare", nargs=2, type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        return write_answers(options.write, options.tasks)
    if options.bare:
        return bare_loop(*options.bare)
    from harness import print_table

    with tempfile.TemporaryDirectory() as folder:
        rows = [compare(kind, options.tasks, options.rounds, Path(folder)) for kind in options.formats]
    print_table(rows)
    missed = [row["format"] for row in rows if row["ratio"] > GOAL]
    return sys.exit(f"Over {GOAL} times the bare loop: {', '.join(missed)}." if missed else None)


if __name__ == "__main__":
    main()
