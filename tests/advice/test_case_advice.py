"""Advice on reading cases, followed to the letter, gives the right rows."""

import json
import shlex
from pathlib import Path

import pytest

from support import advised
from support.advice import (
    ROUTED,
    A,
    advice,
    printed,
    routed,
)
from support.advised import CASES
from support.driving import rows
from support.hints import add, change, drop, rewrite, take, then

AGENT = f"--out run --check number --agent {A}:solve"
LOGGED = "run cases.json --out run --check number --agent recorded"
JSON, CSV = f"run cases.json {AGENT}", f"run cases.csv {AGENT}"
PAIRS = [(case["input"], case["expected"]) for case in CASES]


def document(data):
    return rewrite("cases.json", json.dumps(data))


def each(row):
    """A file with the row that this makes of each question and its answer."""
    return document([row(*pair) for pair in PAIRS])


def table(*header):
    return rewrite("cases.csv", "\n".join([*header, *(",".join(pair) for pair in PAIRS)]))


def encoded(encoding):
    text = "".join(f"\n{question} Café,{answer}" for question, answer in PAIRS)
    return lambda *_: Path("cases.csv").write_text(f"input,expected{text}", encoding)


DOCUMENTS = [
    advice(
        "holds no cases",
        [document({"sums": [{"q1": q, "expected_": a} for q, a in PAIRS]}), JSON],
        take("--field", NAME="sums"),
        then("--field input=q1 --field expected=expected_"),
    ),
    advice(
        "could each hold the cases",
        [document({"cases": CASES, "examples": CASES[:1]}), JSON],
        take("--field"),
    ),
    advice("cases are nested", [document({"my suite": {"cases": CASES}}), JSON], take("--field")),
    advice(
        "cases are nested",
        [document({"suite": {case["id"]: case for case in CASES}, "v": 1}), JSON],
        take("--field"),
    ),
    advice(
        "duplicate id",
        [each(lambda q, a: {"id": 1, "key": a, "input": q, "expected": a}), JSON],
        take("--field", NAME="key"),
    ),
    advice(
        "different numbers in `repeat`",
        [
            document(
                [case | {"go": go, "output": advised.solve(case["input"])} for case in CASES for go in (0, 1)]
            ),
            LOGGED,
        ],
        take("--field", NAME="go"),
        tries=2,
    ),
    advice(
        "there is no input", [each(lambda q, a: {"sum": q, "expected": a}), JSON], take("--field", NAME="sum")
    ),
    advice(
        "names no field",
        [document(CASES), f"{JSON} --field input="],
        drop("--field"),
        take("--field", 1, NAME="input"),
    ),
    advice(
        "could each be the input",
        [each(lambda q, a: {"question": q, "prompt": "Add up.", "expected": a}), JSON],
        take("--template"),
    ),
    advice(
        "could each be the expected",
        [each(lambda q, a: {"input": q, "expected": a, "Expected": a}), JSON],
        take("--field"),
    ),
    advice(
        "is a list, not text",
        [each(lambda q, a: {"input": q, "expected": a, "output": [advised.solve(q), 1]}), LOGGED],
        take("--field"),
    ),
    advice(
        "is an object with the keys",
        [each(lambda q, a: {"input": q, "expected": {"by": 1, "text": a}}), JSON],
        take("--field", -1),
    ),
    advice(
        "build the input with",
        [each(lambda q, a: {"input": {"a": int(a) - 7, "b": 7}, "expected": a}), JSON],
        add("--template 'What is {input.a} + {input.b}?'"),
    ),
    advice(
        "Give only the turns",
        [each(lambda q, a: {"turns": [q], "input": q, "expected": a}), f"{JSON} --template 'Add: {{input}}'"],
        drop("--template"),
    ),
    advice(
        "needs an expected value",
        [each(lambda q, a: {"input": q, "sum": a}), JSON],
        take("--field", PATH="sum"),
    ),
    advice(
        "No case matches all",
        [
            each(lambda q, a: {"id": a, "input": q, "expected": a, "tags": ["all", f"t{a}"]}),
            f"{JSON} --id 8 --tag t9",
        ],
        drop("--id"),
        change("--tag all"),
    ),
    advice(
        "--repeats and --min-pass-rate",
        [routed(thresholds={"variance": {"runs": 2}}), f"{ROUTED} --agent $URL"],
        routed(),
        add("--repeats 2"),
        add("--min-pass-rate 0.5"),
        tries=2,
    ),
    advice(
        "would not reach the model",
        [routed(mocks={"seed": 1}), f"{ROUTED} --model openai/agent"],
        add(f"--tool {A}:slow_tool"),
    ),
    advice(
        "The answer could be any of",
        [document(CASES), JSON.replace(":solve", ":with_working")],
        add("--reuse"),
        take("--field"),
    ),
    advice(
        "Give its whole path",
        [
            each(
                lambda q, a: {
                    "input": q,
                    "expected": a,
                    "output": {"answer": advised.solve(q), "result": "ok"},
                }
            ),
            LOGGED,
        ],
        take("--field", PATH="output.answer"),
    ),
    advice(
        "only name its judge",
        [
            each(
                lambda q, a: {
                    "input": q,
                    "expected": a,
                    "checks": [{"judge": {"model": {"model": "openai/judge"}}}],
                }
            ),
            JSON,
        ],
        each(lambda q, a: {"input": q, "expected": a, "checks": ["judge"]}),
        add("--judge-model openai/judge"),
    ),
]

TABLES = [
    advice(
        "found no header",
        [table("Sum,Total"), CSV],
        take("--field", 0, NAME="Sum"),
        take("--field", 1, NAME="Total"),
    ),
    advice("found no header", [table(), CSV], take("--field", 2), take("--field", 3)),
    advice("found no header", [table(), CSV], take("--columns")),
    advice(
        "a header of its own",
        [table("question,answer"), f"{CSV} --columns input,expected"],
        drop("--columns"),
    ),
    advice(
        "Correct either", [table(), f"{CSV} --columns id,input,expected"], change("--columns input,expected")
    ),
    advice("name its encoding", [encoded("cp1252"), CSV], take("--encoding")),
    advice("name its encoding", [encoded("utf-16"), CSV], take("--encoding", 1)),
]


@pytest.mark.parametrize("entry", DOCUMENTS + TABLES)
def test_following_the_advice_gives_the_right_rows(follow, entry):
    follow(*entry)


PICTURE = [
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}
]
OTHER_ROWS = [
    (
        "compare it as data",
        {"expected": {"a": 1}, "output": '{"a": 1.0}'},
        "--check exact",
        [drop("--check"), take("--check")],
        "passed",
    ),
    (
        "compare it as data",
        {"expected": {"a": 1}, "output": '{"a": 2}'},
        "--check exact",
        [drop("--check"), take("--check")],
        "failed",
    ),
    (
        "takes any JSON",
        {"expected": "a list", "output": "[1]"},
        "--check json",
        [drop("--check"), take("--check")],
        "passed",
    ),
    ("a check that needs none", {"expected": "Lima", "output": "Lima"}, "", [take("--check")], "passed"),
    (
        "not shown images",
        {"input": PICTURE, "output": "Lima"},
        "--judge-model openai/judge",
        [add("--rubric Polite")],
        "passed",
    ),
]


@pytest.mark.parametrize(("says", "case", "options", "steps", "status"), OTHER_ROWS)
def test_a_recorded_answer_is_graded_by_the_check_that_is_advised(
    provider, says, case, options, steps, status
):
    provider()
    Path("cases.json").write_text(json.dumps([{"input": "Which?"} | case]))
    args = shlex.split(f"run cases.json --out run --agent recorded {options}")
    message = printed(args)
    assert says in message

    for step in steps:
        args = step(args, message)
    shown = printed(args)

    assert "Error:" not in shown
    assert [(row["status"], row["output"]) for row in rows("run")] == [(status, case["output"])], shown


def test_a_first_row_that_looks_like_a_header_is_a_case_once_the_columns_are_named():
    Path("cases.csv").write_text("Question,noun,noun\nAsk,verb,noun")
    args = shlex.split("run cases.csv --out run --agent recorded --check exact")
    message = printed([*args, *shlex.split("--field input=1 --field expected=2 --field output=3")])
    shown = printed(add("--columns input,expected,output")(args, message))

    assert sorted((row["input"], row["status"]) for row in rows("run")) == [
        ("Ask", "failed"),
        ("Question", "passed"),
    ], shown
