"""The same Benchmark subclass under MASEval and under evalmill.benchmark, and how evalmill's time grows.

`plain` work calls no model, and `judged` work makes an agent's call and a judge's to the stand-in provider.
The floor is the hooks in a bare loop on evalmill's classes, with plain requests and no time limit or storage.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import entrants
import harness

PROGRAM = entrants.PEERS / "maseval_port_peer.py"
OURS = (Path(sys.executable), "evalmill.benchmark")
CASES = {
    "plain-1": ("plain", 1),
    "plain-8": ("plain", 8),
    "judged-1": ("judged", 1),
    "judged-64": ("judged", 64),
}

Row = dict[str, object]


def run(tool: tuple[Path, str], work: str, tasks: int, workers: int) -> harness.Measured:
    python, package = tool
    with tempfile.TemporaryDirectory() as scratch, harness.provider() as server:
        command = [python, PROGRAM, package, work, tasks, workers]
        process = harness.measure(command, server.env, cwd=Path(scratch), limit=1800)
        calls = server.stats()["agent_ok"] + server.stats()["judge_ok"]
    if process.exit or calls != (2 * tasks if work == "judged" else 0):
        sys.exit(f"{package} failed, after {calls:,} calls:\n{process.stderr[-2000:]}")
    return process


def compare(maseval: Path, work: str, tasks: int, workers: int) -> Iterator[Row]:
    theirs = run((maseval, "maseval"), work, tasks, workers)
    runs = {"MASEval": theirs, "evalmill": run(OURS, work, tasks, workers)}
    if workers == 1:
        runs["Floor"] = run(OURS, work, tasks, 0)
    for name, process in runs.items():
        if json.loads(process.stdout) != json.loads(theirs.stdout):
            sys.exit(f"{name}'s evaluations of {tasks:,} tasks differ from MASEval's.")
        about: Row = {"Work": work, "Workers": workers, "Tasks": tasks, "Tool": name}
        times = {"Seconds": process.wall_s, "CPU, s": process.cpu_s}
        yield about | times | {"Times as fast": theirs.wall_s / process.wall_s}


def growth(work: str, sizes: list[int], workers: int) -> Iterator[Row]:
    start = run(OURS, work, 1, workers)
    for tasks in sizes:
        process = run(OURS, work, tasks, workers)
        about: Row = {"Work": work, "Workers": workers, "Tasks": tasks, "Seconds": process.wall_s}
        yield about | {"CPU a task beyond start-up, ms": 1000 * (process.cpu_s - start.cpu_s) / tasks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tasks", type=int, default=10_000, help="for the comparison")
    parser.add_argument("--sizes", type=int, nargs="*", default=[1000, 10_000, 30_000], help="for the growth")
    options = parser.parse_args()
    cases = [CASES[name] for name in options.cases]
    maseval, _ = entrants.ENTRANTS["maseval"].install()
    harness.leave_the_network()
    list(compare(maseval, "judged", 5, 1))  # A warm-up, which compiles bytecode.
    harness.print_table(row for work, n in cases for row in compare(maseval, work, options.tasks, n))
    if options.sizes:
        harness.print_table(row for work, n in cases for row in growth(work, options.sizes, n))


if __name__ == "__main__":
    main()
