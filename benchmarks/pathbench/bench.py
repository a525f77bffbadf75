"""Timing one program in a fresh folder, and checking that it did its work."""

import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import harness

_ROUNDS = 3
_ENOUGH_S = 0.5


@dataclass(frozen=True)
class Trial:
    """One job at one size. Each program is the arguments of a Python, and runs in a folder of its own."""

    programs: Mapping[str, Sequence[object]]
    """By `Floor`, `CLI` and `API`."""
    outcome: Callable[[Path, str], object]
    """Reads what a program did from its folder and its standard output."""
    expected: object
    calls: int = 0
    starts_from: Mapping[str, Path] = field(default_factory=dict)
    """For each program, a folder to copy to `run` first."""
    python: Path = Path(sys.executable)
    env: Mapping[str, str] = field(default_factory=dict)
    leaves: str | None = None
    """The name under which other trials can use the CLI's run folder."""


class Bench:
    def __init__(self, scratch: Path, provider: harness.Provider) -> None:
        self.scratch, self.provider = scratch, provider

    def cases(self, count: int, kind: str = "short", suffix: str = "jsonl") -> Path:
        path = self.scratch / f"{kind}-{count}.{suffix}"
        if not path.exists():
            self.prepare(["-m", "pathbench.inputs", path, count, kind])
        return path

    def left_by(self, trial: Trial) -> Path:
        folder = self.scratch / str(trial.leaves)
        if not folder.exists():
            self._once(trial, "CLI")
        return folder

    def prepare(self, program: Sequence[object], env: Mapping[str, str] = {}, exit: int = 0) -> None:
        """Untimed work. It is done in a child, since a child's peak memory starts from this process's."""
        done = harness.measure([sys.executable, *program], self._env(env), cwd=self.scratch, limit=7200)
        if done.exit != exit:
            sys.exit(f"{' '.join(map(str, program))} exited {done.exit}:\n{done.stderr[-2000:]}")

    def time(self, trial: Trial, name: str) -> harness.Measured:
        """A short program is run up to three times, and its fastest counts."""
        laps = [self._once(trial, name)]
        while len(laps) < _ROUNDS and sum(lap.wall_s for lap in laps) < _ENOUGH_S:
            laps.append(self._once(trial, name))
        return min(laps, key=lambda lap: lap.wall_s)

    def profile(self, trial: Trial, name: str, output: Path) -> None:
        self._once(trial, name, ["-m", "cProfile", "-o", output.absolute()])

    def _once(self, trial: Trial, name: str, wrapper: Sequence[object] = ()) -> harness.Measured:
        folder = self.scratch / "work"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        if name in trial.starts_from:
            shutil.copytree(trial.starts_from[name], folder / "run")
        command, before = [trial.python, *wrapper, *trial.programs[name]], self._calls()
        done = harness.measure(command, self._env(trial.env), cwd=folder, limit=7200)
        found = None if done.exit else (trial.outcome(folder, done.stdout), self._calls() - before)
        if found != (trial.expected, trial.calls):
            sys.exit(
                f"{' '.join(map(str, command))}\nexited {done.exit}. Its outcome and calls are {found}, and should "
                f"be {trial.expected, trial.calls}.\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
            )
        if name == "CLI" and trial.leaves and not (self.scratch / trial.leaves).exists():
            (folder / "run").rename(self.scratch / trial.leaves)
        return done

    def _env(self, more: Mapping[str, str]) -> dict[str, str]:
        own = {"PYTHONPATH": str(harness.BENCHMARKS), "XDG_DATA_HOME": str(self.scratch)}
        return self.provider.env | own | dict(more)

    def _calls(self) -> int:
        return int(self.provider.get("/calls")["calls"])
