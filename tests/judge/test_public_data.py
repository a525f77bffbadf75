import gzip
import json
import re
from pathlib import Path

import pytest

from evalmill import load
from evalmill.judge.numbers import final_expression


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
    assert [int(final_expression(answer).replace(",", "")) for answer in answers] == stated


def rows_of(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def passes(evalmill, check, cases):
    """Whether each case passes, in order."""
    Path("cases.jsonl").write_text("\n".join(json.dumps(case | {"id": n}) for n, case in enumerate(cases)))
    done = evalmill("run", "cases.jsonl", "--agent", "recorded", "--check", check, "--out", "run", "--fresh")
    assert done.returncode in (0, 1), done.stderr
    results = sorted(load("run").to_arrow().to_pylist(), key=lambda row: int(row["task_id"]))
    assert len(results) == len(cases) and all(row["status"] != "error" for row in results)
    return [row["status"] == "passed" for row in results]


@pytest.mark.parametrize(("model", "published"), [("llama3-70b-base", 503), ("gemini-1.5-pro", 678)])
def test_mmlu_pro_is_read_as_well_as_its_publisher_reads_it(evalmill, shared_data, model, published):
    path = shared_data / "mmlu-pro" / f"{model}.jsonl.gz"
    done = evalmill("run", path, "--agent", "recorded", "--check", "choice", "--out", "whole", "--json")
    assert json.loads(done.stdout)["variants"][0]["passed"] >= 0.99 * published

    rows = rows_of(path)
    wrong = [chr(ord("A") + (ord(row["answer"]) - ord("A") + 1) % len(row["options"])) for row in rows]
    cases = [
        {"input": row["question"], "expected": letter, "output": row["output"]}
        for row, letter in zip(rows, wrong, strict=True)
    ]
    picked_it = sum(row["pred"] == letter for row, letter in zip(rows, wrong, strict=True))
    assert sum(passes(evalmill, "choice", cases)) <= picked_it + 0.005 * len(rows)


def test_no_math_500_solution_passes_for_an_answer_made_wrong(evalmill, shared_data):
    rows = rows_of(shared_data / "math/math500.jsonl.gz")
    right = [{"input": row["problem"], "expected": row["answer"], "output": row["solution"]} for row in rows]
    wrong = [
        case | {"expected": re.sub(r"\d+", lambda digits: str(int(digits[0]) + 1), case["expected"], count=1)}
        for case in right
        if re.search(r"\d", case["expected"])
    ]
    assert (len(wrong), sum(passes(evalmill, "number", wrong))) == (489, 0)
    assert sum(passes(evalmill, "number", right)) >= 495


def test_qwens_math_replies_get_the_published_verdicts(evalmill, shared_data):
    rows = rows_of(shared_data / "math/qwen-replies.jsonl.gz")
    cases = [{"input": row["question"], "expected": row["answer"], "output": row["output"]} for row in rows]
    found = passes(evalmill, "number", cases)
    # The publisher fails 10000 for 10{,}000.
    assert {row["id"] for row, passed in zip(rows, found, strict=True) if passed != row["published"]} == {72}
