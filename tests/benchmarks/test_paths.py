"""The table of paths runs, and believes no program that has not done its work."""

import re
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def python(*words):
    command = [sys.executable, *words]
    return subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True, check=False)


def test_the_table_has_a_row_for_each_chosen_path():
    done = python("paths.py", "--sizes", "7", "--only", "a judge|csv")

    assert done.returncode == 0, done.stderr
    heading, _, *rows = done.stdout.splitlines()
    assert heading == "| Path | 7 tasks: floor | CLI | API |"
    names = ["A model and a judge", "Recorded, .csv", "`report`, .csv"]
    assert [row.split(" | ")[0].removeprefix("| ") for row in rows] == names
    assert [len(re.findall(r"\d \**×\d", row)) for row in rows] == [2, 2, 1]


def test_a_program_that_skips_its_calls_is_not_timed():
    idle_floor = "import paths, pathbench.catalog as c; c._CALLS[:] = ['-c', '']; paths.main()"

    done = python("-c", idle_floor, "--sizes", "5", "--only", "^A model$")

    assert done.returncode == 1
    assert "are ((0, 0), 0), and should be ((4, 1), 5)" in done.stderr
