import itertools
import json
import math
import random
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalmill import Eval, UsageError, rejudge, resume
from evalmill.standin import Response
from support.driving import JUDGED, calls_made, rows, stable_rows, sum_cases, write_cases

OPTIONS = {"model": "openai/agent", "judge_model": "openai/judge", "checks": ["number", "judge"]}
PRICES = {"openai/agent": "1,2", "openai/judge": "1,2"}


@pytest.fixture
def server(provider):
    return provider()


def paid(server, cases, out="run", **options):
    """Plans, runs, checks that the plan was right, and gives the agent's and the judge's calls."""
    sums_eval = Eval(cases, **OPTIONS | options)
    with calls_made(server) as calls:
        planned = sums_eval.plan(out)["calls"]
        sums_eval.run(out)
    assert planned["agent"] == calls["agent"]
    assert planned["judge"] >= calls["judge"]
    return calls["agent"], calls["judge"]


def test_limits_keys_and_paths_are_no_part_of_the_work(server, monkeypatch):
    assert paid(server, write_cases("a.jsonl", sum_cases(20))) == (20, 20)
    before = rows("run")
    shutil.move("run", "moved")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-another-key-123")
    limits = {"concurrency": 2, "rpm": 600, "retries": 1, "timeout": 9, "min_pass_rate": 0.1}
    assert paid(server, write_cases("b.jsonl", sum_cases(20)), "moved", **limits) == (0, 0)
    assert rows("moved") == [row | {"dataset": "b"} for row in before]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": "openai/other"}, "model"),
        ({"system": "Add."}, "system"),
        ({"temperature": 0}, "temperature"),
    ],
)
def test_a_changed_agent_reuses_nothing_and_says_what_changed(server, capsys, change, named):
    paid(server, sum_cases(10))
    assert paid(server, sum_cases(10), **change)[0] == 10
    assert f"Changed: {named}" in capsys.readouterr().err
    assert len(rows("run")) == len(rows("run", "history")) == 10
    assert paid(server, sum_cases(10)) == (0, 0)


def test_another_endpoint_is_redone_by_run_and_refused_by_resume(provider, capsys):
    provider(script=lambda request: Response(status=500) if "is 3 +" in request.prompt else None)
    Eval(sum_cases(5), **OPTIONS, retries=0).run("run")
    other = provider()
    with pytest.raises(UsageError, match="base URL"):
        resume("run")
    assert paid(other, sum_cases(5)) == (5, 5)
    assert "endpoint" in capsys.readouterr().err


def test_edits_to_cases_run_only_what_they_touch(server, capsys):
    cases = sum_cases(100)
    paid(server, cases)
    cases = [*cases[1:], *sum_cases(103, start=100)]
    random.Random(0).shuffle(cases)
    for case in [case for case in cases if case["id"] in ("sum-5", "sum-6")]:
        case["input"] += " Think."
    assert paid(server, cases) == (5, 5)
    assert len(rows("run")) == 102
    assert (
        "97 reused; 2 to run again, since their input changed; 3 new or not yet done; 1 no longer"
        in capsys.readouterr().err
    )
    cases[0]["expected"] = "-1"
    assert paid(server, cases) == (0, 1)
    cases[1]["category"] = "moved"
    assert paid(server, cases) == (0, 0)
    assert [row["task_id"] for row in rows("run") if row["category"]] == [cases[1]["id"]]


def test_a_new_rubric_costs_judge_calls_and_a_new_threshold_or_check_nothing(server):
    paid(server, sum_cases(10))
    assert paid(server, sum_cases(10), rubric="Be strict.") == (0, 10)
    assert paid(server, sum_cases(10), rubric="Be strict.", threshold=0.5) == (0, 0)
    assert paid(server, sum_cases(10), checks=["exact"]) == (0, 0)
    assert {row["status"] for row in rows("run")} == {"failed"}


def test_each_repeat_and_variant_has_its_own_answer(provider):
    counter = itertools.count()
    server = provider(script=lambda request: f"Number {next(counter)}")
    options = {"checks": ["number"], "repeats": 5}
    assert paid(server, sum_cases(1), **options) == (5, 0)
    first = [row["output"] for row in rows("run")]
    assert len(set(first)) == 5
    assert paid(server, sum_cases(1), **options) == (0, 0)
    assert paid(server, sum_cases(1), **options | {"repeats": 8}) == (3, 0)
    assert paid(server, sum_cases(1), **options | {"model": ["openai/agent", "openai/other"]}) == (5, 0)
    assert [row["output"] for row in rows("run")][:5] == first


@pytest.mark.parametrize(("broken_model", "expected_calls"), [("agent", (3, 3)), ("judge", (0, 3))])
def test_resume_retries_errors_and_nothing_else(provider, broken_model, expected_calls):
    broken = {f"is {a} +" for a in (11, 12, 13)}

    def script(request):
        is_broken = request.model == broken_model and any(mark in request.prompt for mark in broken)
        return Response(status=500) if is_broken else None

    server = provider(script=script)
    assert Eval(sum_cases(50), **OPTIONS, retries=0).run("run").exit_code == 3
    settled = [row for row in rows("run") if row["status"] != "error"]
    broken.clear()
    with calls_made(server) as calls:
        assert resume("run").summary["complete"]
    assert (calls["agent"], calls["judge"]) == expected_calls
    assert [row for row in settled if row not in rows("run")] == []
    assert [row["status"] for row in rows("run", "history")] == ["error"] * 3


def test_rejudge_needs_neither_the_cases_nor_the_agent(server, evalmill, sums, monkeypatch):
    evalmill("run", sums(10), "--model", "openai/agent", "--check", "exact", "--out", "run")
    Path("sums.jsonl").unlink()
    with calls_made(server) as calls:
        evalmill("rejudge", "run", "--check", "judge", "--judge-model", "openai/judge")
    assert calls == {"agent": 0, "judge": 10}
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.delenv("OPENAI_API_KEY")
    assert rejudge("run", check="number").summary["variants"][0]["passed"] == 8
    with pytest.raises(UsageError, match="--temperature"):
        rejudge("run", temperature=1)


def test_plan_estimates_cost_and_writes_nothing(server, evalmill, sums):
    args = [sums(20), *JUDGED, "--price", "openai/agent=1,2", "--price", "openai/judge=1,2", "--out", "run"]
    plan = json.loads(evalmill("plan", *args, "--rpm", "60", "--json").stdout)
    assert (plan["calls"], plan["seconds"]) == ({"agent": 20, "judge": 20}, 20)
    assert plan["cost_usd"] > 0
    assert "unknown" in evalmill("plan", sums(20), *JUDGED).stdout
    assert not server.requests
    assert not Path("run").exists()


def test_fresh_sets_work_aside_and_superseded_money_is_still_counted(server):
    def spend():
        manifest = json.loads(Path("run/manifest.json").read_text())
        return sum(role["priced_usd"] for role in manifest["spend"].values()), manifest["set_aside_usd"]

    def cost_of_rows(folder, table="results"):
        return sum(row["cost_usd"] + row["judge_cost_usd"] for row in rows(folder, table))

    paid(server, sum_cases(5), prices=PRICES)
    paid(server, sum_cases(10, start=5), prices=PRICES)
    both = cost_of_rows("run") + cost_of_rows("run", "history")
    assert spend() == (pytest.approx(both), 0)
    assert paid(server, sum_cases(10, start=5), prices=PRICES, fresh=True) == (5, 5)
    assert spend() == pytest.approx((cost_of_rows("run"), both))
    [earlier] = Path("run/set-aside").iterdir()
    with calls_made(server) as calls:
        assert resume(earlier).summary["complete"]
    assert calls == {"agent": 0, "judge": 0}


EDITS = st.one_of(
    st.tuples(st.sampled_from(["input", "expected", "remove", "add", "shuffle", "stop"]), st.integers(0, 11)),
    st.tuples(st.just("option"), st.sampled_from([
        ("repeats", 1), ("repeats", 2), ("system", "Add."), ("system", None), ("rubric", "Strict."), ("rubric", None),
        ("threshold", 0.5), ("model", ("openai/agent", "openai/other")), ("model", ("openai/other",)),
    ])),
)  # fmt: skip


def edit(cases, options, kind, value):
    if kind == "option":
        options[value[0]] = value[1]
    elif kind == "shuffle":
        random.Random(value).shuffle(cases)
    elif kind == "add":
        cases += [case for case in sum_cases(value + 1, value) if case["id"] not in {c["id"] for c in cases}]
    elif kind == "remove" and len(cases) > 1:
        del cases[value % len(cases)]
    elif kind == "stop":  # With new work for it to cut short
        for case in cases[::2]:
            case["input"] += " Go."
    elif kind in ("input", "expected"):
        cases[value % len(cases)][kind] += "0"


def test_any_edits_stops_and_reruns_end_in_a_fresh_runs_table_with_no_call_repeated(provider):
    account = SimpleNamespace(credit=math.inf, answered=0)

    def script(request):
        if account.answered >= account.credit:
            return Response(
                status=429, body={"error": {"type": "insufficient_quota", "message": "No credit."}}
            )
        account.answered += 1
        return None

    provider(script=script)

    @settings(max_examples=25)
    @given(st.lists(EDITS, min_size=1, max_size=6))
    def holds(steps):
        cases, options, needed = sum_cases(6), dict(OPTIONS, model=("openai/agent",)), set()
        with tempfile.TemporaryDirectory() as scratch:
            calls_so_far = 0
            for kind, value in [("shuffle", 0), *steps, ("shuffle", 1)]:
                edit(cases, options, kind, value)
                fresh = Eval(cases, **options).run(tempfile.mkdtemp(dir=scratch)).path
                for row in rows(fresh):  # Each distinct request of each row needs paying for once.
                    key = (row["variant"], row["task_id"], row["repeat"], row["input"])
                    needed |= {
                        (*key, options.get("system")),
                        (*key, row["output"], row["expected"], options.get("rubric")),
                    }
                account.answered, account.credit = 0, value if kind == "stop" else math.inf
                Eval(cases, **options).run(f"{scratch}/run")
                calls_so_far, account.credit = calls_so_far + account.answered, math.inf
                assert calls_so_far <= len(needed)
                for table in ("results", "traces"):
                    found, wanted = stable_rows(f"{scratch}/run", table), stable_rows(fresh, table)
                    assert [row for row in found if row not in wanted] == []
                    assert kind == "stop" or found == wanted

    holds()


def test_rejudge_leaves_errors_alone_and_can_clear_an_option(provider):
    provider(script=lambda request: Response(status=500) if "is 3 +" in request.prompt else None)
    Eval(sum_cases(5), model="openai/agent", check="exact", extract="(nothing)", retries=0).run("run")
    [variant] = rejudge("run", check="number", extract="").summary["variants"]
    assert (variant["passed"], variant["errors"], variant["pending"]) == (3, 1, 0)
    assert not json.loads(Path("run/manifest.json").read_text())["finished"]


def test_rejudge_changes_nothing_when_answers_are_lost(server):
    before = rows(Eval(sum_cases(5), **OPTIONS).run("run").path)
    Path("run/checkpoint/memory/part-000000.parquet").write_bytes(b"PAR1")
    with pytest.raises(UsageError, match="lost 5 of the answers"):
        rejudge("run", check="number")
    assert rows("run") == before
    with calls_made(server) as calls:
        again = Eval(sum_cases(5), model="openai/agent", check="number").run("run", reuse=True)
    assert ([row["output"] for row in rows(again.path)], calls["agent"]) == (
        [row["output"] for row in before],
        5,
    )


def test_a_generator_can_be_planned_and_then_run(server):
    assert paid(server, iter(sum_cases(4))) == (4, 4)
