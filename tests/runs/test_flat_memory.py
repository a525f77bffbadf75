import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.heavy
@pytest.mark.timeout(1200)
def test_ten_times_the_tasks_with_long_answers_and_a_slow_judge_take_no_more_memory():
    script = Path(__file__).parents[2] / "benchmarks/million.py"
    options = ["--tasks", "10000", "100000", "--answer-bytes", "10000", "--slow-judge"]
    done = subprocess.run([sys.executable, script, *options], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
