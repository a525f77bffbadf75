"""How much of a provider's quota evalmill uses with no limit option given, and the peers under a tight one.

"Used" is the requests admitted over those that the provider would have admitted from the first request to
the last, a full bucket at the start included. Under slots it is the calls completed over those that
ever-busy slots would have completed, at the mean reply time, so short runs scatter round the true share.
"To last reply" is the same share with the wait for the last replies counted too, which no client can
shorten. Every count is the provider's. It exits 1 if a target is missed.
"""

import argparse
import json
import math
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Semaphore

import harness
from entrants import ENTRANTS, prepare, run

from evalmill.models.http import usable_sockets

PROMPT_CHARACTERS, PROMPT_TOKENS = 384, 100
MEAN_OVER_MEDIAN = math.exp(0.5**2 / 2)
NOT_A_VERDICT = 'response_format={"type": "json_schema", "json_schema": {"schema": {"type": "string"}}}'
"""Otherwise the stand-in's judge, as an agent, answers with the very verdict that it gives later."""
RACE_RPM, RACE_CONCURRENCY = 600, 64
START_GAP = 2
"""Seconds between starts, so that start-ups do not all want the CPU at once."""


@dataclass(frozen=True)
class Case:
    wire: str = "openai"
    rpm: int = 0
    tpm: int = 0
    slots: int = 0
    burst: int = 1
    latency: float = 0.05
    headers: bool = True
    shared: bool = False
    """Agent and judge are one model."""
    stretch: int = 1
    """Where requests are few, the run is longer, since a single refusal would be a large share of them."""
    times: str = ""
    """`rising`, `falling` or `mixed`: the order of reply times that range from `latency` to a hundred times that."""

    @property
    def label(self) -> str:
        limit = (
            f"{self.slots} slots"
            if self.slots
            else f"{self.rpm or self.tpm:,} {'rpm' if self.rpm else 'tpm'}"
        )
        notes = [] if self.slots else [f"burst {self.burst} s"] + ["no headers"] * (not self.headers)
        seconds = (
            f"{self.times} {self.latency:g} to {100 * self.latency:g} s"
            if self.times
            else f"{self.latency:g} s"
        )
        return ", ".join([self.wire, limit, *notes, seconds, *["with judge"] * self.shared])

    @property
    def per_second(self) -> float:
        if self.slots:
            return self.slots / (self.latency * MEAN_OVER_MEDIAN)
        return (self.rpm or self.tpm / PROMPT_TOKENS) / 60

    @property
    def at_once(self) -> float:
        return self.slots or self.per_second * self.burst

    @property
    def is_heavy(self) -> bool:
        """It takes a real share of a core."""
        return self.per_second >= (100 if self.wire == "openai" else 50)

    @property
    def targets(self) -> tuple[float, float]:
        return (0.95, 0.01) if self.headers and not self.slots else (0.85, 0.05)


CASES = [
    *(Case(rpm=rpm, burst=burst) for rpm in (60, 600, 30_000) for burst in (1, 60)),
    Case(rpm=60, latency=20, stretch=2),
    *(Case(rpm=rpm, latency=20) for rpm in (600, 6000, 30_000)),
    Case(rpm=3000, burst=60, latency=20),
    *(Case(rpm=rpm, latency=1) for rpm in (600, 3000)),
    Case(rpm=600, latency=1, shared=True),
    *(Case(tpm=60_000, burst=burst, latency=1) for burst in (1, 60)),
    *(Case("anthropic", rpm=rpm, burst=burst, latency=1) for rpm in (600, 3000) for burst in (1, 60)),
    *(Case("anthropic", tpm=60_000, burst=burst) for burst in (1, 60)),
    *(Case(rpm=60, burst=burst, latency=1, headers=False) for burst in (1, 60)),
    *(Case(rpm=rpm, burst=burst, headers=False) for rpm in (600, 30_000) for burst in (1, 60)),
    Case(rpm=600, latency=20, headers=False),
    Case(tpm=60_000, latency=1, headers=False),
    Case("anthropic", rpm=600, latency=1, headers=False),
    *(Case(rpm=600, latency=0.2, times=times) for times in ("rising", "falling", "mixed")),
    *(Case(rpm=600, latency=0.2, times=times, headers=False) for times in ("rising", "mixed")),
    Case(rpm=3000, latency=0.2, times="rising"),
    Case(slots=8),
    Case(slots=8, latency=1),
    Case(slots=200, latency=1),
    Case(slots=8, latency=20, stretch=2),
    Case(slots=64, latency=20, stretch=2),
    Case("anthropic", slots=16, latency=1),
]


def write_cases(path: Path, count: int, case: Case) -> Path:
    starts = [f"{case.latency * 100 ** (a / count):.3f} " if case.times else "" for a in range(count)]
    if case.times == "mixed":
        random.Random(0).shuffle(starts)
    elif case.times == "falling":
        starts.reverse()
    prompts = (f"{start}What is {a} + 7?".ljust(PROMPT_CHARACTERS, ".") for a, start in enumerate(starts))
    path.write_text("".join(json.dumps({"input": text, "expected": "7"}) + "\n" for text in prompts))
    return path


@contextmanager
def provider(case: Case, script: Path | None) -> Iterator[harness.Provider]:
    """The stand-in, or a script that takes the same options as flags and prints its URL first."""
    options = {"rpm": case.rpm, "tpm": case.tpm, "burst": case.burst, "slots": case.slots or None}
    if case.times or not script:  # Only the stand-in takes its reply times from the prompt.
        timing = {"script": "reply_times:as_prompted"} if case.times else {"latency": case.latency}
        with harness.provider(no_headers=not case.headers, **timing, **options) as server:
            yield server
        return
    flags = [f"--{name}={value}" for name, value in options.items() if value]
    flags += [f"--latency={case.latency}", *["--no-headers"] * (not case.headers)]
    with subprocess.Popen([sys.executable, script, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip() if process.stdout else ""
            yield harness.Provider(url or sys.exit(f"{script} printed no URL."))
        finally:
            process.kill()


def time_sending(
    case: Case, calls: int, server: harness.Provider, running: Future[harness.Measured]
) -> float:
    """Seconds from the first request until the last is admitted."""
    began = now = time.monotonic()
    while not running.done():
        stats, now = server.stats(), time.monotonic()
        began = began if stats.get("requests") else now
        left = calls - stats.get("requests", 0) + stats.get("throttled", 0)
        if left <= 0:
            break
        # Only the first and the last request need timing, and looking costs CPU.
        time.sleep(min(2, max(0.1, left / case.per_second / 4)) if left < calls else 0.1)
    return now - began


def measure(case: Case, seconds: float, turn: Semaphore, script: Path | None) -> dict[str, object]:
    tasks = int(case.per_second * seconds * case.stretch + case.at_once) // (1 + case.shared)
    calls = tasks * (1 + case.shared)
    # The stand-in gives verdicts under this name only.
    model, check = (f"{case.wire}/judge", "judge") if case.shared else (f"{case.wire}/agent", "number")
    with (
        tempfile.TemporaryDirectory() as scratch,
        provider(case, script) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        cases = write_cases(Path(scratch, "cases.jsonl"), tasks, case)
        command = [harness.EVALMILL, "run", cases, "--model", model, "--check", check, "--json"]
        command += ["--param", NOT_A_VERDICT] if case.shared else []
        with turn:
            running = pool.submit(harness.measure, command, server.env, cwd=Path(scratch), limit=20 * seconds)
            sending = time_sending(case, calls, server, running)
        process, stats = running.result(), server.stats()
    summary = json.loads(process.stdout)["variants"][0] if process.stdout else {"passed": 0, "failed": 0}
    lost = tasks - summary["passed"] - summary["failed"]
    used = stats.get("ok", 0) / (case.per_second * sending + case.at_once)
    refused = stats.get("throttled", 0) / max(1, stats.get("requests", 0))
    to_last_reply = stats.get("ok", 0) / (case.per_second * stats["busy_s"] + case.at_once)
    row = {"Case": case.label, "Calls": calls, "Used %": 100 * used, "To last reply %": 100 * to_last_reply}
    row |= {"Refused %": 100 * refused, "Lost": lost}
    row["Met"] = "yes" if used >= case.targets[0] and refused < case.targets[1] and not lost else "NO"
    print(*row.values(), sep=" | ", file=sys.stderr)
    return row


def measure_all(
    cases: list[Case], seconds: float, at_once: int, script: Path | None
) -> list[dict[str, object]]:
    """Cases take turns to send, the longest first, so that they do not starve each other of CPU."""
    heavy, light, running = Semaphore(at_once), Semaphore(4 * at_once), {}
    with ThreadPoolExecutor(len(CASES)) as pool:
        for case in sorted(cases, key=lambda case: -case.stretch):
            running[case] = pool.submit(measure, case, seconds, heavy if case.is_heavy else light, script)
            time.sleep(START_GAP if case.wire == "openai" else 2 * START_GAP)
    return [running[case].result() for case in cases]


def race(names: list[str], seconds: float) -> None:
    """Each has a provider of its own and mostly waits, so all run at once, for at most twice the time needed."""
    tasks = int(RACE_RPM / 60 * seconds)

    def lap_row(name: str) -> dict[str, object]:
        time.sleep(2 * START_GAP * names.index(name))
        entrant = ENTRANTS[name]
        concurrency = RACE_CONCURRENCY if entrant.is_peer else None
        lap = run(entrant, tasks, concurrency, 2 * seconds, rpm=RACE_RPM, latency=0.5)
        allowed = 2 * RACE_RPM / 60 * (lap.stats["busy_s"] + 1)
        return {
            "Entrant": entrant.label,
            "Judged": lap.judged,
            "Seconds": lap.process.wall_s,
            "Ended": "stopped" if lap.process.exit < 0 else f"exit {lap.process.exit}",
            "Used %": 100 * lap.stats["ok"] / allowed,
            "Refused %": 100 * lap.stats["throttled"] / max(1, lap.stats["requests"]),
        }

    with ThreadPoolExecutor(len(names)) as pool:
        rows = list(pool.map(lap_row, names))
    print(f"## {tasks} tasks, {RACE_RPM} requests a minute for each of two models, until the last reply\n")
    harness.print_table(rows)


def main() -> int:
    field = [name for name in ENTRANTS if name != "floor"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--match", default="", metavar="REGEX", help="only the cases whose label matches")
    add("--seconds", type=float, default=60, help="the length of a run; the targets are set for 60 or more")
    add(
        "--at-once",
        type=int,
        default=2,
        help="heavy cases at the same time, beside four times as many light ones",
    )
    add(
        "--race", nargs="*", choices=field, metavar="NAME", help="race these entrants instead; by default all"
    )
    add(
        "--provider", type=Path, metavar="SCRIPT", help="a Python script that serves in place of the stand-in"
    )
    options = parser.parse_args()
    if options.race is not None:
        race([entrant.name for entrant in prepare(options.race or field)], options.seconds)
        return 0
    usable_sockets()  # Providers inherit the open-file limit that this raises.
    cases = [case for case in CASES if re.search(options.match, case.label)]
    rows = measure_all(cases, options.seconds, options.at_once, options.provider)
    harness.print_table(rows)
    return 0 if rows and all(row["Met"] == "yes" for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
