"""What the benchmarks share: a provider process, measured commands, peers' environments and tables.

Import little beside it: on Linux a child's peak memory never reads below its parent's at launch.
"""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from evalmill.standin.server import environment

BENCHMARKS = Path(__file__).resolve().parent
ROOT = BENCHMARKS.parent
ENVS = ROOT / ".envs"
EVALMILL = Path(sys.executable).with_name("evalmill")
JUDGED = ["--model", "openai/agent", "--judge-model", "openai/judge", "--check", "judge"]


@dataclass(frozen=True)
class Provider:
    url: str

    @property
    def env(self) -> dict[str, str]:
        """Variables that send a child's calls here, and stop litellm fetching its prices."""
        return environment(self.url) | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "NO_PROXY": "127.0.0.1"}

    def stats(self) -> dict[str, float]:
        return self.get("/stats")

    def get(self, path: str) -> dict[str, float]:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + path) as reply:
            counts: dict[str, float] = json.load(reply)
        return counts


@contextlib.contextmanager
def provider(**options: object) -> Iterator[Provider]:
    """The stand-in in a process of its own, with `StandIn`'s options, such as `rpm=600, no_headers=True`.

    A `script` is named as `module:attribute`, from this folder.
    """
    _allow_many_connections()
    command = [sys.executable, "-c", SERVE, json.dumps(options, default=str), str(BENCHMARKS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        url = server.stdout.readline().strip() if server.stdout else ""
        if not url:
            sys.exit("The stand-in provider did not start.")
        yield Provider(url)


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is too low for the provider and its clients, which inherit this."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_000 if hard == resource.RLIM_INFINITY else min(10_000, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


# It serves until its input closes, so it cannot outlive a benchmark that is killed.
SERVE = """
import json, pkgutil, sys
from evalmill.standin import StandIn
options = json.loads(sys.argv[1])
sys.path.append(sys.argv[2])
if "script" in options:
    options["script"] = pkgutil.resolve_name(options["script"])
with StandIn(**options) as server:
    print(server.url, flush=True)
    sys.stdin.read()
"""


@dataclass(frozen=True)
class Measured:
    """A whole process's cost, start-up and the children that it waited for included."""

    exit: int
    wall_s: float
    cpu_s: float
    peak_mb: float
    stdout: str
    stderr: str


def measure(
    command: Sequence[object],
    env: Mapping[str, str] | None = None,
    *,
    cwd: Path | None = None,
    limit: float = 600,
) -> Measured:
    """Run a command with `env` added to the environment, and kill it after `limit` seconds."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        start = time.monotonic()
        child = subprocess.Popen(
            [str(word) for word in command],
            # Without cached bytecode, start-up would be compile time, which no installed tool pays.
            env={**os.environ, "PYTHONDONTWRITEBYTECODE": "", **(env or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            process_group=0,
        )
        timer = threading.Timer(limit, _kill_group, (child.pid,))
        timer.start()
        try:
            _, status, used = os.wait4(child.pid, 0)
            wall = time.monotonic() - start
        finally:
            timer.cancel()
            _kill_group(child.pid)
        child.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        return Measured(
            exit=child.returncode,
            wall_s=wall,
            cpu_s=used.ru_utime + used.ru_stime,
            peak_mb=used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
            stdout=out.read().decode(errors="replace"),
            stderr=err.read().decode(errors="replace"),
        )


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def write_sums(path: Path, count: int) -> Path:
    """Cases of which the stand-in gets four in five right."""
    with path.open("w") as file:
        for a in range(count):
            case = {"id": f"sum-{a}", "input": f"What is {a} + 7?", "expected_output": str(a + 7)}
            print(json.dumps({**case, "metadata": {"category": f"group-{a % 4}"}}), file=file)
    return path


def python_env(name: str, *pins: str) -> Path:
    """The interpreter of an environment under .envs/ that holds these packages, made on first use.

    Its first run compiles bytecode, so warm it up before timing it.
    """
    folder, uv = ENVS / name, [sys.executable, "-m", "uv", "--quiet"]
    python = folder / "bin" / "python"
    _install(
        folder,
        pins,
        [*uv, "venv", "--python", sys.executable, str(folder)],
        [*uv, "pip", "install", "--python", str(python), *pins],
    )
    return python


def node_env(name: str, *pins: str) -> str:
    """A PATH that holds these npm packages' commands and Node 22 or newer, installed on first use."""
    folder, path = ENVS / name, _path_with_node()
    npm = ["npm", "install", "--prefix", str(folder), "--no-audit", "--no-fund", "--loglevel=error", *pins]
    _install(folder, pins, ["env", f"PATH={path}", *npm])
    return f"{folder / 'node_modules' / '.bin'}{os.pathsep}{path}"


def conda_env(name: str, *pins: str) -> Path:
    """The bin folder of a conda-forge environment under .envs/, made on first use."""
    folder = ENVS / name
    if not (shutil.which("micromamba") or _holds(folder, pins)):
        sys.exit(f"Install {' '.join(pins)}, or micromamba, with which the benchmark installs it.")
    _install(folder, pins, ["micromamba", "create", "-qy", "-p", str(folder), "-c", "conda-forge", *pins])
    return folder / "bin"


def _path_with_node() -> str:
    if shutil.which("node"):
        version = subprocess.check_output(["node", "--version"], text=True)
        if int(version.lstrip("v").split(".")[0]) >= 22:
            return os.environ["PATH"]
    return f"{conda_env('node', 'nodejs>=22,<25')}{os.pathsep}{os.environ['PATH']}"


def _holds(folder: Path, pins: Sequence[str]) -> bool:
    stamp = folder / "pins.txt"
    return stamp.exists() and stamp.read_text().split("\n") == list(pins)


def _install(folder: Path, pins: Sequence[str], *commands: list[str]) -> None:
    if _holds(folder, pins):
        return
    print(f"Installing {' '.join(pins)} in {folder}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    ENVS.mkdir(exist_ok=True)
    for command in commands:
        if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
            sys.exit(f"Could not install {' '.join(pins)}.")
    (folder / "pins.txt").write_text("\n".join(pins))


def only_loopback() -> bool:
    """Whether this process has no route off the machine."""
    v4, v6 = Path("/proc/net/route"), Path("/proc/net/ipv6_route")
    if not v4.exists():
        return False
    devices = [line.split()[0] for line in v4.read_text().splitlines()[1:]]
    devices += [line.split()[-1] for line in v6.read_text().splitlines()] if v6.exists() else []
    return set(devices) <= {"lo"}


def leave_the_network() -> None:
    """Start this script again in a namespace that has only loopback, or exit if there can be none.

    Peers may report their use over the network. Install them first, then call this before running any.
    """
    if only_loopback():
        return
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    lift = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
    inside = ["unshare", "--net", *as_root, "sh", "-c", lift, "sh"]
    probe = [sys.executable, "-c", "import harness, sys; sys.exit(not harness.only_loopback())"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*inside, *probe], cwd=BENCHMARKS, check=False).returncode
    ):
        sys.exit(
            "Peers may report their use over the network, so they run only in a loopback-only namespace, "
            "and none can be made here. That needs Linux, `unshare`, `ip`, and root or user namespaces."
        )
    sys.stdout.flush()
    os.execvp("unshare", [*inside, sys.executable, *sys.orig_argv[1:]])


def print_table(rows: Iterable[Mapping[str, object]]) -> None:
    """A Markdown table, with the rows' keys as its columns."""
    rows = list(rows)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    for cells in [columns, ["---"] * len(columns), *([row.get(key) for key in columns] for row in rows)]:
        print_row(cells)
    print(flush=True)


def print_row(values: Iterable[object]) -> None:
    print(f"| {' | '.join(map(cell, values))} |", flush=True)


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "" if value is None else str(value)
