"""A CPU-bound agent with and without --ray, and the CPU that a task and a call cost the driver and a worker."""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness import EVALMILL, measure, print_table, provider, write_sums

AGENTS = """
import os, threading, time

def heavy(task):
    sum(n * n % 7 for n in range(int(os.environ["LOOPS"])))
    return task.expected

async def calling(task, ctx):
    for step in range(int(os.environ["CALLS"])):
        await ctx.chat(os.environ["MODEL"], task.input)
    return task.expected

def note_cpu():
    role = "worker" if "RAY_RAYLET_PID" in os.environ else "driver"
    with open(f"cpu-{role}-{os.getpid()}", "wb", buffering=0) as file:
        while True:
            os.pwrite(file.fileno(), b"%12.4f" % time.process_time(), 0)
            time.sleep(0.02)

threading.Thread(target=note_cpu, daemon=True).start()
"""


def run(scratch: Path, *options: object, env: dict[str, str]) -> tuple[float, float]:
    """Seconds for the whole command, and for the pipeline alone."""
    done = measure([EVALMILL, "run", *options, "--check", "exact", "--json"], env, cwd=scratch)
    if done.exit:
        sys.exit(done.stderr + done.stdout)
    return done.wall_s, json.loads(done.stdout)["wall_s"]


def speedup(scratch: Path, tasks: int) -> None:
    options = [write_sums(scratch / "heavy.jsonl", tasks), "--agent", "agents:heavy"]
    alone, spread = (run(scratch, *options, *more, env={"LOOPS": "3000000"}) for more in ([], ["--ray"]))
    print_table(
        {"CPU-bound agent": label, "one process, s": one, "--ray, s": many, "times as fast": one / many}
        for label, one, many in zip(("whole command", "without start-up"), alone, spread, strict=True)
    )


def cpu_seconds(scratch: Path, tasks: int, options: list[object], env: dict[str, str]) -> Counter[str]:
    run(scratch, write_sums(scratch / "sums.jsonl", tasks), "--agent", "agents:calling", *options, env=env)
    used = Counter[str]()
    for path in scratch.glob("cpu-*"):
        used[path.name.split("-")[1]] += float(path.read_text())
        path.unlink()
    return used


def costs(scratch: Path, tasks: int) -> None:
    """From the difference between a long run and a short one, which leaves out start-up."""
    kinds = {
        "no call": (0, "openai/agent", 4 * tasks, 256),
        "no call, one task at a time": (0, "openai/agent", tasks // 2, 1),
        "2 direct calls": (2, "openai/agent", 2 * tasks, 256),
        "2 direct calls, one task at a time": (2, "openai/agent", tasks // 4, 1),
        "2 calls through litellm": (2, "anthropic/agent", tasks // 3, 64),
    }
    rows = []
    with provider() as server:
        for label, (calls, model, count, width) in kinds.items():
            env = server.env | {"CALLS": str(calls), "MODEL": model}
            row: dict[str, object] = {"ms of CPU a task": label}
            for more, columns in (
                ([], {"driver": "one process"}),
                (["--ray"], {"driver": "driver", "worker": "workers"}),
            ):
                short, long = (
                    cpu_seconds(scratch, n, ["--concurrency", width, *more], env) for n in (20, 20 + count)
                )
                row |= {column: 1000 * (long[role] - short[role]) / count for role, column in columns.items()}
            rows.append(row)
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--tasks", type=int, default=400, help="for the CPU-bound agent; 0 skips it")
    parser.add_argument("--cost-tasks", type=int, default=2000, help="for the costs; 0 skips them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "agents.py").write_text(AGENTS)
        if options.tasks:
            speedup(Path(name), options.tasks)
        if options.cost_tasks:
            costs(Path(name), options.cost_tasks)


if __name__ == "__main__":
    main()
