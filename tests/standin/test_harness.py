"""The benchmarks' figures are only as good as their harness."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("harness")


@pytest.fixture
def entrants(harness):
    return importlib.import_module("entrants")


def test_a_command_is_measured(harness):
    work = (
        "import time; held = b'x' * 300 * 2**20\nwhile time.process_time() < 0.2: pass\nprint('hi'); exit(4)"
    )
    measured = harness.measure([sys.executable, "-c", work])
    assert (measured.exit, measured.stdout) == (4, "hi\n")
    assert measured.peak_mb > 300
    assert min(measured.wall_s, measured.cpu_s) >= 0.19


def test_a_command_is_stopped_at_its_limit(harness):
    assert harness.measure(["sleep", "600"], limit=0.1).exit == -9


def test_evalmill_runs_a_lap_under_the_providers_options(entrants):
    lap = entrants.run(entrants.ENTRANTS["evalmill"], 20, 4)
    assert lap.finished, lap.last_words
    short = entrants.run(entrants.ENTRANTS["evalmill"], 20, 4, credit=10)
    assert (short.finished, short.stats["ok"]) == (False, 10)


def test_a_peer_is_refused_while_there_is_a_network(entrants, harness, monkeypatch):
    monkeypatch.setattr(harness, "only_loopback", lambda: False)
    monkeypatch.setattr(harness, "measure", lambda *args, **kwargs: pytest.fail("It ran."))
    with pytest.raises(SystemExit, match="loopback-only"):
        entrants.run(entrants.Entrant("peer", "A peer"), 1, 1)


def test_a_script_goes_on_with_only_loopback_or_not_at_all(harness):
    Path("script.py").write_text(
        "import harness, sys\nharness.leave_the_network()\n"
        "with harness.provider() as server: print(harness.only_loopback(), server.stats()['ok'], sys.argv[1])"
    )

    def run(**env):
        env = {"PYTHONPATH": str(BENCHMARKS), "PATH": "/usr/bin:/bin", **env}
        return subprocess.run([sys.executable, "script.py", "a b"], env=env, capture_output=True, text=True)

    def refused(done):
        return done.returncode == 1 and not done.stdout and "loopback-only" in done.stderr

    done = run()
    assert done.stdout == "True 0 a b\n" or refused(done)
    assert harness.only_loopback() or refused(run(PATH="/nowhere"))
