"""The same Benchmark subclass under MASEval and under evalmill.benchmark. It calls no model.

Each size runs with one worker and with several, since MASEval's cost for each task differs between the two.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import entrants
import harness

PROGRAM = entrants.PEERS / "maseval_port_peer.py"


def run(python: Path, package: str, tasks: int, workers: int) -> harness.Measured:
    with tempfile.TemporaryDirectory() as scratch:
        process = harness.measure([python, PROGRAM, package, tasks, workers], cwd=Path(scratch))
    if process.exit:
        sys.exit(f"{package} failed:\n{process.stderr[-2000:]}")
    return process


def compare(maseval: Path, tasks: int, workers: int) -> dict[str, object]:
    theirs = run(maseval, "maseval", tasks, workers)
    ours = run(Path(sys.executable), "evalmill.benchmark", tasks, workers)
    if json.loads(ours.stdout) != json.loads(theirs.stdout):
        sys.exit(f"The two tools' evaluations of {tasks:,} tasks differ.")
    return {
        "Tasks": tasks,
        "Workers": workers,
        "MASEval, s": theirs.wall_s,
        "evalmill, s": ours.wall_s,
        "Times as fast": theirs.wall_s / ours.wall_s,
        "MASEval CPU, s": theirs.cpu_s,
        "evalmill CPU, s": ours.cpu_s,
        "evalmill CPU a task, ms": 1000 * ours.cpu_s / tasks,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, nargs="+", default=[2500, 10_000])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 8])
    options = parser.parse_args()
    maseval, _ = entrants.ENTRANTS["maseval"].install()
    harness.leave_the_network()
    compare(maseval, 5, 1)  # A warm-up, which compiles bytecode.
    harness.print_table(
        compare(maseval, tasks, workers) for workers in options.workers for tasks in options.tasks
    )


if __name__ == "__main__":
    main()
