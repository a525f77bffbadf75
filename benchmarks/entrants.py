"""The tools that race, and a run of one on their common work: sums, each an agent call and a judge call."""

import os
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import harness

PEERS = Path(__file__).with_name("peers")
ROUTES = ("openai", "anthropic")


@dataclass(frozen=True)
class Entrant:
    name: str
    label: str
    pins: tuple[str, ...] = ()
    npm: bool = False
    checkout: Path | None = None
    """Where evalmill's source is taken from, if not from the installed one."""
    route: str = "openai"
    """The provider whose API it calls."""
    routes: tuple[str, ...] = ("openai",)

    @property
    def is_peer(self) -> bool:
        return self.name not in {"evalmill", "floor"}

    def install(self) -> tuple[Path, dict[str, str]]:
        """Its interpreter and the variables that it needs."""
        if self.checkout:
            paths = [str(self.checkout / name) for name in ("stages", "pipeline")]
            return Path(sys.executable), {"PYTHONPATH": os.pathsep.join(paths)}
        if self.npm:
            return Path(sys.executable), {"PATH": harness.node_env(self.name, *self.pins)}
        return harness.python_env(self.name, *self.pins) if self.pins else Path(sys.executable), {}


ENTRANTS = {
    entrant.name: entrant
    for entrant in [
        Entrant("evalmill", "evalmill", routes=ROUTES),
        Entrant(
            "floor", "Floor: the HTTP calls alone", ("aiohttp==3.14.5", "uvloop==0.24.0", "orjson==3.13.0")
        ),
        Entrant("curator", "Curator 0.1.31", ("bespokelabs-curator==0.1.31",)),
        Entrant("promptfoo", "promptfoo 0.126.0", ("promptfoo@0.126.0",), npm=True),
        Entrant("maseval", "MASEval 0.5.1", ("maseval==0.5.1", "openai==3.77.0")),
        Entrant("litellm", "A litellm 1.115.1 loop", ("litellm==1.115.1",)),
        Entrant(
            "pydantic",
            "pydantic-evals 2.85.0",
            ("pydantic-evals==2.85.0", "pydantic-ai-slim[openai]==2.85.0"),
        ),
        Entrant(
            "inspect",
            "Inspect AI 0.3.299",
            ("inspect-ai==0.3.299", "openai==3.77.0", "anthropic==2.25.0"),
            routes=ROUTES,
        ),
    ]
}


@dataclass(frozen=True)
class Lap:
    """One run: the process's cost, and the provider's own count of what it was asked."""

    entrant: Entrant
    tasks: int
    process: harness.Measured
    stats: dict[str, float]

    @property
    def judged(self) -> int:
        return int(self.stats["judge_ok"] - self.stats["judge_repeats"])

    @property
    def finished(self) -> bool:
        return self.judged >= self.tasks and self.process.exit == 0

    @property
    def tasks_per_s(self) -> float:
        return min(self.judged, self.tasks) / self.process.wall_s

    @property
    def last_words(self) -> str:
        return f"{self.process.stdout[-600:]}{self.process.stderr[-1200:]}(exit code {self.process.exit})"


def prepare(names: Iterable[str]) -> list[Entrant]:
    """Install these entrants and warm them up. If any is a peer, the script starts again with no network."""
    entrants = [ENTRANTS[name] for name in names]
    for entrant in entrants:
        entrant.install()
    if any(entrant.is_peer for entrant in entrants):
        harness.leave_the_network()
    for entrant in entrants:
        lap = run(entrant, tasks=5, concurrency=5)
        if not lap.finished:
            sys.exit(f"{entrant.label} failed its warm-up:\n{lap.last_words}")
    return entrants


def run(entrant: Entrant, tasks: int, concurrency: int | None, limit: float = 600, **provider: object) -> Lap:
    """Run an entrant against a fresh stand-in with these options, such as `latency=1` or `rpm=600`.

    Only evalmill takes a `concurrency` of None, and then finds its own.
    """
    if entrant.is_peer and not harness.only_loopback():
        sys.exit(f"{entrant.label} runs only in a loopback-only namespace: call prepare() first.")
    python, env = entrant.install()
    with tempfile.TemporaryDirectory() as scratch, harness.provider(**provider) as server:
        cases, out = harness.write_sums(Path(scratch, "sums.jsonl"), tasks), Path(scratch, "out")
        out.mkdir()
        if entrant.name == "evalmill":
            command = _evalmill(cases, entrant.route, concurrency, out)
        else:
            command = [python, PEERS / f"{entrant.name}_peer.py", cases, server.url, concurrency, out]
        env |= server.env | {"RACE_ROUTE": entrant.route}
        process = harness.measure(command, env, cwd=Path(scratch), limit=limit)
        return Lap(entrant, tasks, process, server.stats())


def _evalmill(cases: Path, route: str, concurrency: int | None, out: Path) -> list[object]:
    judged = ["--model", f"{route}/agent", "--judge-model", f"{route}/judge", "--check", "judge"]
    ceiling = ["--concurrency", concurrency] if concurrency else []
    return [harness.EVALMILL, "run", cases, *judged, *ceiling, "--out", out / "run"]
