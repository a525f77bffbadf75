import json
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "data" / "demo"


def test_the_cases_are_what_the_generator_writes():
    assert (
        subprocess.check_output([sys.executable, DEMO / "generate.py"]) == (DEMO / "cases.jsonl").read_bytes()
    )


def test_the_demo_needs_no_key_and_fails_exactly_the_wrong_answers(evalmill):
    cases = [json.loads(line) for line in (DEMO / "cases.jsonl").read_bytes().splitlines()]
    wrong = sum(int(case["input"].split()[2]) % 5 == 0 for case in cases)
    done = evalmill("run", DEMO / "eval.yaml", "--out", "it's a run", "--json")
    assert done.returncode == 0, done.stderr
    [summary] = json.loads(done.stdout)["variants"]
    assert (summary["total"], summary["failed"], summary["errors"]) == (3000, wrong, 0)
    shown = subprocess.check_output([sys.executable, DEMO / "query.py", "it's a run"], text=True)
    assert all(category in shown for category in {case["category"] for case in cases})
