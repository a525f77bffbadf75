"""Whether memory and time per task stay flat from 100,000 to 1,000,000 judged tasks with 1 kB answers."""

import argparse
import json
import random
import shutil
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

from harness import EVALMILL, JUDGED, measure, print_table, provider

SLOW_CHECK = """
import asyncio
async def check(output):
    return await asyncio.sleep(0.04, True)
"""

# More distinct answers than a compressor's window holds, so that the bytes on disk are not flattered.
DISTINCT_BYTES = 20_000_000


def write_inputs(folder: Path, tasks: int, answer_bytes: int) -> tuple[Path, Path]:
    """The cases, and the stand-in's answers: words drawn by Zipf's law, which compress about as prose does."""
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlucmfw", k=chance.randint(2, 8))) for _ in range(5000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    distinct = DISTINCT_BYTES // answer_bytes
    cases, answers = folder / "cases.jsonl", folder / "answers.jsonl"
    with answers.open("w") as file:
        for n in range(distinct):
            text = " ".join(chance.choices(words, cum_weights=weights, k=answer_bytes // 3))[:answer_bytes]
            print(json.dumps({"input": f"Question {n}", "output": text}), file=file)
    with cases.open("w") as file:
        for n in range(tasks):
            print(
                json.dumps({"id": f"task-{n}", "input": f"Question {n % distinct}", "expected": "Yes"}),
                file=file,
            )
    return cases, answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--answer-bytes", type=int, default=1000)
    parser.add_argument("--slow-judge", action="store_true", help="add a check that holds the agent back")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        cases, answers = write_inputs(Path(name), max(options.tasks), options.answer_bytes)
        Path(name, "slow.py").write_text(SLOW_CHECK)
        slow = ["--check", "slow:check"] if options.slow_judge else []
        for tasks in options.tasks:
            out = Path(name, "run")
            with provider(replay=answers, no_repeats=True) as server:
                command = [
                    EVALMILL,
                    "run",
                    cases,
                    "--limit",
                    tasks,
                    *JUDGED,
                    "--concurrency",
                    64,
                    *slow,
                    "--out",
                    out,
                ]
                done = measure(command, server.env, cwd=Path(name), limit=3600)
                if done.exit or server.stats()["ok"] != 2 * tasks:
                    sys.exit(done.stderr)
            files = [file for file in out.rglob("*") if file.is_file()]
            rows.append(
                {
                    "tasks": tasks,
                    "seconds": done.wall_s,
                    "µs a task": 1e6 * done.wall_s / tasks,
                    "CPU µs a task": 1e6 * done.cpu_s / tasks,
                    "peak MB": done.peak_mb,
                    "bytes on disk a task": sum(file.stat().st_size for file in files) // tasks,
                    "files in results/": sum(file.parent.name == "results" for file in files),
                }
            )
            shutil.rmtree(out)
    print_table(rows)
    if rows[-1]["peak MB"] > 1.25 * rows[0]["peak MB"]:
        sys.exit("Peak memory grew by over 25%.")


if __name__ == "__main__":
    main()
