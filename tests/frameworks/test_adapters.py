"""Runs the contract in each framework's environment."""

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
