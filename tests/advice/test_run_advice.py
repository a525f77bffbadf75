"""Advice on money, judges, gates and the run's folder, followed to the letter, gives the right rows."""

import shlex
from itertools import count
from pathlib import Path

import pytest

from evalmill import Eval, UsageError, resume
from evalmill.standin import Response
from evalmill.store.folder import RunFolder
from support import advised
from support.advice import HTTP, MODEL, NUMBER, PRICE, PYTHON, ROUTED, A, advice, printed, routed, verdicts
from support.advised import CASES, RIGHT
from support.driving import write_cases
from support.hints import add, change, drop, move, paste, suggested, swap, take, then

ABOUT = {"kind": "sum", "parts": [1, 7]}
RERUN = paste("run", **{"CASES...": "sums.jsonl"})


def damage_tasks(args, message):
    [copy] = Path("run/checkpoint").glob("tasks*")
    copy.write_bytes(b"damaged")


MONEY = [
    advice("such as --price", f"{MODEL} --price openai/agent=cheap", drop("--price"), take("--price", 1)),
    advice("has no known price", f"{MODEL} --max-cost 9", take("--price", **PRICE)),
    advice(
        "earlier calls too",
        [MODEL, f"{NUMBER} --model openai/other --price openai/other=1,2 --max-cost 9"],
        take("--price", **PRICE),
    ),
    advice(
        "earlier calls too",
        [MODEL, f"{NUMBER} --model openai/other --price openai/other=1,2 --max-cost 9"],
        change("--out other"),
    ),
    advice("budget is spent", f"{MODEL} --price openai/agent=1,2 --max-cost 1e-9", change("--max-cost 9")),
    advice("budget is spent", f"{HTTP}/paid --max-cost 0.15", paste("resume"), add("--max-cost 9")),
    advice(
        "has no known cost",
        f"{NUMBER} --agent {A}:reports_tokens --max-cost 9",
        paste("resume"),
        take("--price", **PRICE),
    ),
    advice(
        "agent's cost is unknown",
        f"{HTTP} --max-cost 9",
        add("--reuse"),
        take("--adapter-option", 1, USD="0"),
    ),
    advice(
        "agent's cost is unknown",
        f"{HTTP}/tokens --max-cost 9",
        add("--reuse"),
        take("--adapter-option", NAME="own"),
        take("--price", NAME="own", **PRICE),
    ),
    advice("never fit in --tpm", f"{MODEL} --tpm 2", change("--tpm 1000000")),
    advice("cannot use --ray", f"{MODEL} --batch --ray", drop("--ray")),
    advice("cannot stop early", f"{MODEL} --batch --until-decided", drop("--until-decided")),
    advice("needs the answer's cost", f"{MODEL} --check max_cost=1", take("--price", **PRICE)),
    advice("have no latency", f"{MODEL} --check max_latency=60000 --batch", drop("--batch")),
    advice("--batch cannot call", f"{NUMBER} --model standin/agent --batch", drop("--batch")),
]

THE_RUN = [
    advice("opposite things", [PYTHON, f"{PYTHON} --fresh --reuse"], drop("--fresh")),
    advice("opposite things", [PYTHON, f"{PYTHON} --fresh --reuse"], drop("--reuse")),
    advice("nothing to decide", f"{MODEL} --until-decided --min-pass-rate 0", change("--min-pass-rate 0.5")),
    advice("cannot go with --shard", f"{MODEL} --shard 1/1 --until-decided", drop("--until-decided")),
    advice(
        "an --out of its own",
        [f"{MODEL} --shard 1/2", f"{MODEL} --shard 2/2"],
        change("--out other"),
        "merge run other --out whole",
    ),
    advice("this run's own folder", [PYTHON, f"{PYTHON} --baseline run"], change("--out other")),
    advice(
        "no case has it",
        f"{MODEL} --by levle",
        drop("--by"),
        lambda args, message: [*args, "--by", message.split("'")[1]],
    ),
    advice("the model under test openai/agent,", f"{MODEL} --check judge", add("--judge-model openai/judge")),
    advice("--rubric has no effect", f"{MODEL} --rubric Polite", take("--check")),
    advice(
        "Leave out --ray", f"{PYTHON} --stage {A}:first_stage --ray", drop("--ray"), marks=pytest.mark.heavy
    ),
    advice(
        "leave out --ray",
        f"{HTTP} --environment {A}:Desk --check {A}:has_desk --ray",
        drop("--ray"),
        marks=pytest.mark.heavy,
    ),
    advice(
        "To correct a model's name",
        f"{NUMBER} --model openai/typo",
        RERUN,
        then("--check number --model openai/agent"),
    ),
    advice(
        "To correct a model's name",
        f"{HTTP} --check judge --judge-model openai/typo",
        RERUN,
        then("--check number --agent $URL --check judge --judge-model openai/judge"),
    ),
    advice(
        "missing or damaged",
        [PYTHON, damage_tasks, "resume run"],
        RERUN,
        then(f"--check number --agent {A}:solve"),
    ),
    advice(
        "only its final state",
        [f"{PYTHON} --environment {A}:Desk", f"rejudge run --check {A}:has_desk"],
        paste("run"),
        then(f"{PYTHON} --environment {A}:Desk --check {A}:has_desk".removeprefix("run")),
    ),
    advice(
        "not a run folder",
        [f"{HTTP}/flaky", "resume run/results"],
        lambda _, message: ["resume", suggested(message, "such as")[0][1]],
    ),
    advice(
        "Join the shards",
        [f"{MODEL} --shard 1/2", f"{MODEL} --shard 2/2".replace("--out run", "--out other")],
        paste("merge", **{"RUN...": "run other", "RUN": "whole"}),
    ),
    advice(
        "not shards of the same run",
        [
            f"{PYTHON} --shard 1/2",
            f"{PYTHON} --shard 2/2 --check contains".replace("--out run", "--out other"),
            "merge run other --out whole",
        ],
        lambda *_: shlex.split(f"{PYTHON} --shard 1/2 --check contains"),
        add("--reuse"),
        "merge run other --out whole",
    ),
    advice(
        "not a shard",
        [MODEL, "merge run --out whole"],
        lambda *_: shlex.split(MODEL),
        swap("--out run", "--out one"),
        take("--shard", **{"I/N": "1/1"}),
        "merge one --out whole",
    ),
    advice(
        "the suffix picks the format",
        f"{MODEL} --output other",
        swap("--out run", ""),
        move("--output", "--out"),
    ),
    advice(
        "only to be given its secrets",
        [f"{HTTP} --max-cost 9", "resume run --adapter-option max_turn_cost=0"],
        RERUN,
        then("--check number --agent $URL --max-cost 9 --adapter-option max_turn_cost=0"),
    ),
    advice(
        "a secret of its own",
        [
            routed(headers={"x-api-key": "k-123456789"}),
            f"{ROUTED} --agent $URL/flaky",
            routed(headers={"x-api-key": "k-123456789", "x-b": "c"}),
            "resume run",
        ],
        routed(headers={"x-api-key": "k-123456789"}),
        paste("run", **{"CASES...": "routed.yaml"}),
        then("--agent $URL/flaky"),
    ),
    advice("Cannot write to", f"{MODEL}".replace("--out run", "--out sums.jsonl/run"), change("--out run")),
    advice(
        "needs an LLM judge",
        f"{PYTHON} --check judge",
        take("--judge-model", PROVIDER="openai", NAME="judge"),
    ),
    advice(
        "reply was cut off",
        f"{MODEL} --check judge --judge-model openai/judge --judge-max-tokens 5",
        change("--judge-max-tokens 500"),
    ),
    advice(
        "reply was cut off",
        f"{HTTP} --check judge --judge-model openai/judge --judge-max-tokens 5",
        add("--reuse"),
        change("--judge-max-tokens 500"),
    ),
    advice(
        "refused to grade",
        f"{MODEL} --check judge --judge-model openai/refusing",
        change("--judge-model openai/judge"),
    ),
]


@pytest.mark.parametrize("entry", MONEY + THE_RUN)
def test_following_the_advice_gives_the_right_rows(follow, entry):
    follow(*entry)


def test_a_setting_that_resume_cannot_change_is_changed_by_the_run_that_it_names(places):
    Eval("sums.jsonl", agent=advised.solve, check="exact").run("run")
    with pytest.raises(UsageError, match="cannot change --check") as refusal:
        resume("run", check="number")

    args = RERUN([], str(refusal.value))
    printed([*args, "--agent", f"{A}:solve", "--check", "number"])

    assert verdicts("run") == RIGHT


def test_a_judge_that_has_moved_is_called_at_its_new_address(places, provider):
    args = shlex.split(f"{PYTHON} --check judge --judge-model openai/judge")
    provider(credit=1)
    printed(args)
    moved = provider()

    printed(add("--reuse")(args, printed(["resume", "run"])))

    assert (verdicts("run"), moved.stats()["judge_ok"]) == (RIGHT, 3)


def test_a_provider_with_no_batch_api_is_called_without_it(places, provider):
    provider(no_batches=True)
    args = shlex.split(f"{MODEL} --batch")
    printed(drop("--batch")(args, printed(args)))

    assert verdicts("run") == RIGHT


def test_a_folder_that_another_run_is_writing_to_is_left_for_another(places):
    args = shlex.split(PYTHON)
    with RunFolder.at("run").locked():
        printed(change("--out other")(args, printed(args)))

    assert verdicts("other") == RIGHT


def test_a_wait_that_is_beyond_the_longest_outage_is_sat_out_once_that_is_raised(places, provider):
    asked = count()
    provider(script=lambda _: Response(429, headers={"retry-after": "0.2"}) if next(asked) < 2 else None)
    args = shlex.split(f"{MODEL} --concurrency 1 --max-outage 0.01")
    printed(change("--max-outage 60")(args, printed(args)))

    assert verdicts("run") == RIGHT


@pytest.mark.parametrize("command", ["run", "plan"])
@pytest.mark.parametrize("key", ["levle", "about.kind.name", "about.parts.2", "temperature", "empty"])
def test_a_breakdown_by_a_key_that_nothing_has_is_refused_before_any_call(provider, command, key):
    server = provider()
    write_cases("sums.jsonl", [case | {"level": 1, "about": ABOUT, "empty": None} for case in CASES])

    assert f"--by {key}: no case has it" in printed([command, *shlex.split(MODEL)[1:], "--by", key])
    assert (server.stats()["requests"], Path("run").exists()) == (0, False)


def test_a_breakdown_takes_any_key_that_one_case_a_setting_or_a_column_has(provider):
    provider()
    cases = [*CASES[:2], CASES[2] | {"level": 0, "about": ABOUT, "a.b": False}]
    keys = [
        "level",
        "metadata.level",
        "about.kind",
        "about.parts.1",
        "a.b",
        "temperature",
        "error_kind",
        "model",
    ]
    run = Eval(cases, model="openai/agent", temperature=[0, 1], check="number", by=keys).run("run")

    assert list(run.summary["variants"][0]["by"]) == keys
