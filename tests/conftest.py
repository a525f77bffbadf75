import json
import os
import random
import signal
import subprocess
import sys
from contextlib import ExitStack
from datetime import date
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parent.parent

# A shell starts background jobs with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own folder, and cannot reach a real provider with the developer's keys."""
    random.seed(0)  # The retries' jitter
    monkeypatch.setattr("evalmill.models.retirement.today", lambda: date(2025, 1, 1))  # No model has retired.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "_API_BASE", "_AUTH_TOKEN")):
            monkeypatch.delenv(name)
    for name in ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"):  # Nor ask a cloud's metadata service for any.
        monkeypatch.setenv(name, "true")


@pytest.fixture
def provider(monkeypatch):
    """Start a stand-in provider, and point the environment at it."""
    from evalmill.standin import StandIn

    with ExitStack() as servers:

        def start(**options):
            server = servers.enter_context(StandIn(**options))
            for name, value in server.env.items():
                monkeypatch.setenv(name, value)
            return server

        yield start


@pytest.fixture
def evalmill():
    """Run the installed command."""

    def run(*args, env=None):
        command = ["evalmill", *map(str, args)]
        return subprocess.run(
            command, capture_output=True, text=True, env=os.environ | (env or {}), check=False
        )

    return run


@pytest.fixture
def sums(tmp_path):
    """Write cases of which the stand-in gets four in five right."""

    def write(count, name="sums.jsonl"):
        rows = (
            {
                "id": f"sum-{a}",
                "input": f"What is {a} + 7?",
                "expected": str(a + 7),
                "category": f"group-{a % 4}",
            }
            for a in range(count)
        )
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture
def shared_data():
    """Public data sets, which are not part of this repository."""
    folder = Path(os.environ.get("EVALMILL_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("Set EVALMILL_TEST_DATA to a folder with the public data sets.")
    return folder
