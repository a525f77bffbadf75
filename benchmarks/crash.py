"""Kill the real process at seeded random moments, and check that nothing is lost, doubled or paid for twice.

Each trial kills one run up to four times, so that later kills land in a resume, and then lets it finish. A third
of the kills are aimed at a file being written. Trials alternate between a model and a three-call Python agent.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
from harness import EVALMILL, Provider, measure, print_table, provider, write_sums

CONCURRENCY = 8
IN_FLIGHT = 2 * CONCURRENCY  # The agent's model and the judge's

CONVERSATION = """
async def agent(input, ctx):
    messages = []
    for turn in ("Hello.", "Think first.", input):
        messages.append({"role": "user", "content": turn})
        messages.append((await ctx.chat("openai/agent", messages)).message)
    return messages[-1]["content"]
"""
AGENTS = [["--model", "openai/agent"], ["--agent", "conversation:agent", "--version", "1"]]
OPTIONS = [
    "--judge-model",
    "openai/judge",
    "--check",
    "number",
    "--check",
    "judge",
    "--concurrency",
    CONCURRENCY,
]


def stable(folder: Path, table: str) -> list[str]:
    rows = pq.read_table(folder / table)
    rows = rows.drop_columns(
        [
            name
            for name in ("latency_s", "first_token_s", "attempts", "started_at")
            if name in rows.column_names
        ]
    )
    return sorted(map(repr, rows.to_pylist()))


def is_writing(out: Path) -> bool:
    return any(name.endswith(".tmp") for _, _, names in os.walk(out) for name in names)


def kill_once(command: list[object], server: Provider, out: Path, after_s: float, aimed: bool) -> str:
    """Says what the kill met."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        list(map(str, command)), env=os.environ | server.env, cwd=out.parent, **quiet
    ) as child:
        deadline = time.monotonic() + after_s
        while child.poll() is None and (time.monotonic() < deadline or (aimed and not is_writing(out))):
            time.sleep(0.0005)
        child.kill()
    return "too late" if child.returncode >= 0 else "in a write" if is_writing(out) else "elsewhere"


def check_readable(out: Path) -> None:
    if any(out.glob("results/*.parquet")):
        ids = pq.read_table(out / "results")["task_id"].to_pylist()
        if len(ids) != len(set(ids)):
            sys.exit("A killed run shows a row twice.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--tasks", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, seen = random.Random(options.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as name, provider(latency=0.02) as server:
        scratch = Path(name)
        (scratch / "conversation.py").write_text(CONVERSATION)
        run = [EVALMILL, "run", write_sums(scratch / "sums.jsonl", options.tasks), *OPTIONS]
        undisturbed = []
        for number, agent in enumerate(AGENTS):
            before = server.stats().get("ok", 0)
            done = measure([*run, *agent, "--out", f"whole-{number}"], server.env, cwd=scratch)
            undisturbed.append((scratch / f"whole-{number}", done.wall_s, server.stats()["ok"] - before))
        while seen["kills"] < options.kills:
            number, out = seen["trials"] % 2, scratch / f"trial-{seen['trials']}"
            whole, wall_s, needed = undisturbed[number]
            again = [*run, *AGENTS[number], "--out", out]
            before, kills = server.stats()["ok"], 0
            for attempt in range(chance.randint(1, 4)):
                resumes = chance.random() < 0.5 and any(out.glob("checkpoint/journal-*"))
                command = [EVALMILL, "resume", out] if resumes else again
                met = kill_once(
                    command, server, out, chance.uniform(0, wall_s) / (attempt + 1), chance.random() < 1 / 3
                )
                check_readable(out)
                if met != "too late":
                    kills += 1
                    seen.update({"kills": 1, "in a write": met == "in a write", "in a resume": attempt > 0})
            last = measure(again, server.env, cwd=scratch)
            repeated = int(server.stats()["ok"] - before - needed)
            if last.exit != 1 or any(
                stable(out, table) != stable(whole, table) for table in ("results", "traces")
            ):
                sys.exit(f"Trial {seen['trials']} differs from an undisturbed run.\n{last.stderr}")
            if repeated > kills * IN_FLIGHT:
                sys.exit(f"Trial {seen['trials']} repeated {repeated} calls in {kills} kills.")
            seen.update({"trials": 1, "calls repeated": repeated})
    print_table([{**seen, "most that were in flight": seen["kills"] * IN_FLIGHT}])


if __name__ == "__main__":
    main()
