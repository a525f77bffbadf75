"""Runs the contract in each framework's environment."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support import envs

HERE = Path(__file__).parent
HOMES = {
    "frameworks": (envs.FRAMEWORKS, "smolagents langgraph llamaindex openai_agents pydantic_ai"),
    "crewai": (envs.CREWAI, "crewai"),
    "camel": (envs.CAMEL, "camel"),
}


@pytest.mark.heavy
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("home", HOMES)
def test_each_adapter_keeps_the_contract(home, tmp_path):
    pins, names = HOMES[home]
    python = envs.python_env(home, *pins, evalmill=True)
    settings = {"FRAMEWORKS": names, "PYTHONPATH": str(HERE), "XDG_DATA_HOME": str(tmp_path)}
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "contract.py"]
    environment = os.environ | envs.NO_TELEMETRY | settings
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


@pytest.mark.heavy
@pytest.mark.timeout(1500)
def test_the_manuals_example_runs(provider, sums):
    provider()
    page = (envs.ROOT / "docs" / "frameworks.md").read_text()
    Path("agent.py").write_text(page.partition('```python title="agent.py"\n')[2].partition("```")[0])
    python = envs.python_env("frameworks", *envs.FRAMEWORKS, evalmill=True)
    command = [
        python,
        "-m",
        "evalmill",
        "run",
        sums(5),
        "--agent",
        "agent:assistant",
        "--check",
        "number",
        "--json",
    ]
    done = subprocess.run(command, env=os.environ | envs.NO_TELEMETRY, capture_output=True, check=False)
    [variant] = json.loads(done.stdout)["variants"]
    assert (variant["variant"], variant["passed"], variant["failed"]) == ("agent:assistant", 4, 1), (
        done.stderr
    )
