import gzip
import json

import pytest

from evalmill import load
from evalmill.judge.numbers import last_number


def statuses(evalmill, *args):
    done = evalmill("run", *args, "--agent", "recorded", "--out", "run")
    assert done.returncode == 1, done.stderr
    return {row["input"]: row["status"] == "passed" for row in load("run").to_arrow().to_pylist()}


@pytest.mark.parametrize(
    ("name", "right"), [("snarks", 106), ("word_sorting", 101), ("multistep_arithmetic_two", 119)]
)
def test_big_bench_hard_verdict_for_verdict(evalmill, shared_data, name, right):
    path = shared_data / "bbh" / f"{name}.json.gz"
    options = ["--field", "rows=outputs", "--field", "output=prediction", "--check", "exact"]
    found = statuses(evalmill, path, *options, "--extract", r"(?s)\A.*the answer is (.*?)\.?\s*\Z")
    rows = json.loads(gzip.decompress(path.read_bytes()))["outputs"]
    wanted = [
        row["prediction"].split("the answer is ")[-1].strip().removesuffix(".") == row["target"]
        for row in rows
    ]
    assert [found[row["input"]] for row in rows] == wanted
    assert sum(wanted) == right


def test_every_gsm8k_reference_is_read_as_its_stated_answer(shared_data):
    answers = [
        json.loads(line)["answer"] for line in (shared_data / "gsm8k/test.jsonl").read_bytes().splitlines()
    ]
    stated = [int(answer.rpartition("####")[2].replace(",", "")) for answer in answers]
    assert [last_number(answer).value for answer in answers] == stated
