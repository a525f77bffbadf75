import json
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from pytest import approx

import evalmill as mill
from evalmill.aggregate import parts, totals
from evalmill.aggregate.summary import summarize
from evalmill.config.gates import GateSettings
from evalmill.store.manifest import Invocation, Spend, read_manifest, write_manifest
from evalmill.store.schemas import RESULTS, TRACES
from support.hints import suggested
from support.runs import row, rows, write_run


def summary_of(results, gate=None, **options):
    return summarize(write_run("run", results, **options), GateSettings(min_pass_rate=gate))


def figures(results, **options):
    return summary_of(results, **options)["variants"][0]


def test_errors_are_no_verdicts_and_meet_no_gate():
    summary = summary_of(rows("P" + "E" * 9), gate=0.9)
    [found] = summary["variants"]
    assert (found["passed"], found["errors"], found["total"]) == (1, 9, 10)
    assert (found["pass_rate"], found["mean_score"], found["bounds"]) == (1, 1, [0.1, 1])
    assert (summary["complete"], summary["exit_code"]) == (False, 3)


@pytest.mark.parametrize("outcomes", ["EE", ""])
def test_nothing_scored_is_null(outcomes):
    summary = summary_of(rows(outcomes), gate=0, total=2)
    [found] = summary["variants"]
    assert {found[key] for key in ("pass_rate", "mean_score", "interval", "stderr", "cost_usd")} == {None}
    assert (found["pass_at_k"], found["bounds"], summary["exit_code"]) == ({"1": None}, [0, 1], 3)


def test_pending_tasks_widen_the_bounds():
    summary = summary_of(rows("PPF"), gate=0.1, total=10)
    assert (summary["variants"][0]["pending"], summary["variants"][0]["bounds"]) == (7, [0.2, 0.9])
    assert summary["exit_code"] == 3


def test_no_pass_in_25_still_has_an_interval():
    assert figures(rows("F" * 25))["interval"] == [0, approx(0.133, abs=5e-4)]


def test_identical_repeats_add_no_precision():
    found = figures(rows(["P" * 10, "F" * 10] * 5))
    assert (found["stderr"], found["flaky"]) == (approx(0.167, abs=5e-4), 0)
    assert found["interval"][0] < 0.25


def test_pass_at_k_and_pass_hat_k():
    found = figures(rows(["PPFFF"]))
    assert (found["pass_at_k"]["2"], found["pass_hat_k"]["2"], found["flaky"]) == (
        approx(0.7),
        approx(0.1),
        1,
    )


@pytest.mark.parametrize("tries", ["PFE", "PF."])
def test_pass_at_k_is_null_with_fewer_than_k_verdicts(tries):
    found = figures(rows([tries]), total=3, settings={"repeats": 3})
    assert found["pass_at_k"] == {"1": 0.5, "2": 1, "3": None}


@pytest.mark.parametrize(
    ("passes", "total", "gate", "code"),
    [
        (80, 100, 0.8, 0),
        (79, 100, 0.8, 1),
        (7, 100, 0.07, 0),
        (55, 100, 0.55, 0),
        (9, 10, None, 1),
        (0, 3, 0, 0),
    ],
)
def test_a_rate_exactly_at_the_gate_meets_it(passes, total, gate, code):
    assert summary_of(rows("P" * passes + "F" * (total - passes)), gate=gate)["exit_code"] == code


def test_a_cost_with_an_unknown_part_is_not_shown_as_whole(evalmill):
    found = figures([row(0, cost_usd=0.5, input_tokens=3), row(1, input_tokens=4)])
    assert (found["cost_usd"], found["total_cost_usd"], found["known_cost_usd"]) == (None, None, 0.5)
    assert (found["usage"]["agent"]["input_tokens"], found["usage"]["agent"]["output_tokens"]) == (7, None)
    assert "at least $0.5000" in evalmill("report", "run").stdout


def test_a_refused_request_leaves_the_cost_known_and_an_unpriced_judge_does_not():
    call = {"variant": "m", "kind": "model_call", "role": "judge", "input_tokens": 9}
    found = figures([row(0, cost_usd=0.5, judge_cost_usd=None), row(1, "E")], traces=[call])
    assert (found["cost_usd"], found["judge_cost_usd"], found["total_cost_usd"]) == (0.5, None, None)
    assert found["usage"]["judge"]["input_tokens"] == 9


def test_causes_are_grouped_and_counted():
    results = [
        *rows("EEP"),
        row(3, "F", error_kind="no_answer"),
        row(4, "F", error_kind="truncated", finish_reason="length"),
    ]
    found = figures(results)
    assert (found["cut_off"], found["no_answer"]) == (1, 1)
    first = {"status": "error", "stage": "execute", "kind": "server", "count": 2, "example": "HTTP 500"}
    assert (found["causes"][0], len(found["causes"])) == (first, 3)


def test_scattered_ragged_rows_give_pandas_figures(monkeypatch):
    monkeypatch.setattr(parts, "_BATCH_ROWS", 50)
    rng = random.Random(0)
    results = [
        row(task, outcome, repeat=repeat + 1, category=f"c{task % 3}", latency_s=rng.randrange(5000) / 1000)
        | {"scores": [{"name": "exact", "passed": {"P": True, "F": False}.get(outcome)}]}
        for task in range(400)
        for repeat, outcome in enumerate(rng.choices("PPPFE", k=rng.choice([2, 3, 3])))
    ]
    rng.shuffle(results)
    found = figures(results, part_rows=37)
    table = pd.read_parquet("run/results").assign(passed=lambda table: table.status == "passed")
    scored = table[table.status != "error"]
    tasks = scored.groupby("task_id").passed.agg(["size", "sum", "mean"])
    assert (found["pass_rate"], found["tasks_scored"]) == (approx(scored.passed.mean()), len(tasks))
    assert found["pass_hat_k"]["3"] == approx((tasks[tasks["size"] == 3]["sum"] == 3).mean())
    assert found["flaky"] == tasks["mean"].between(0, 1, "neither").sum()
    assert found["latency_s"]["p90"] == approx(table.latency_s.quantile(0.9))
    assert found["checks"]["exact"]["passed"] == table.passed.sum()
    rates = {name: group["pass_rate"] for name, group in found["categories"].items()}
    assert rates == approx(scored.groupby("category").passed.mean().to_dict())


@pytest.mark.parametrize("tries", [1, 3])
def test_a_large_run_is_added_up_as_a_small_one_is(monkeypatch, tries):
    pick = random.Random(tries).choice
    results = [
        row(task, pick("PPPFFE"), variant=variant, repeat=repeat)
        | {
            "category": pick([None, "x", "y"]) if variant == "few" else f"c{task}",
            "latency_s": pick([None, 0.0005, 0.0015, task / 7]),
            "finish_reason": pick([None, "stop", "length"]),
            "served_model": pick([None, "", "m1", "m2"]),
            "cost_usd": pick([None, 0.25]),
            "input_tokens": 3,
            "scores": pick([None, [], [{"name": "a", "passed": True, "score": 0.5}, {"name": "b"}]]),
        }
        | pick(
            [{}, {}, {"error_kind": None}, {"error_kind": "no_answer", "error_message": f"none in {task}"}]
        )
        for task in range(500)
        for variant in ("few", "many")
        for repeat in range(tries)
    ]
    traces = [
        {"variant": each["variant"], "kind": pick(["message", "model_call"]), "role": pick([None, "judge"])}
        | {"name": pick([None, "j"]), "output_tokens": 2}
        for each in results
    ]
    traces += [{"variant": "few", "kind": "message"}] * 1000
    folder = write_run("run", results, traces=traces, part_rows=900)
    small = summarize(folder)
    monkeypatch.setattr(totals, "_LARGE_RUN", 0)
    assert summarize(folder) == small


def test_variants_are_ranked_and_tested_against_the_best():
    outcomes = {"low": "F" * 40, "near": "F" + "P" * 39, "top": "P" * 40}
    summary = summary_of([each for name, text in outcomes.items() for each in rows(text, variant=name)])
    assert [(each["variant"], each["rank"]) for each in summary["variants"]] == [
        ("top", 1),
        ("near", 2),
        ("low", 3),
    ]
    assert [each["versus_best"]["verdict"] for each in summary["variants"][1:]] == ["inconclusive", "worse"]


def test_breakdown_by_any_metadata_key(evalmill):
    metadata = [{"a.b": 1, "x": {"y": "z"}, "it's/~": True}, {"a.b": 2}, {"a.b": 2}]
    write_run("run", [row(at, "PPF"[at], metadata=json.dumps(each)) for at, each in enumerate(metadata)])
    done = evalmill("report", "run", "--json", "--by", "a.b", "--by", "x.y", "--by", "it's/~")
    by = json.loads(done.stdout)["variants"][0]["by"]
    assert {
        key: {name: each["pass_rate"] for name, each in groups.items()} for key, groups in by.items()
    } == {
        "a.b": {"1": 1, "2": 0.5},
        "x.y": {"z": 1, "(none)": 0.5},
        "it's/~": {"true": 1, "(none)": 0.5},
    }
    misspelt = evalmill("report", "run", "--by", "a.c")
    assert (misspelt.returncode, "Did you mean 'a.b'" in misspelt.stderr) == (2, True)


def test_the_summary_says_who_took_part_and_what_stopped_it(evalmill):
    write_run(
        "run",
        rows("P", variant="standin/x"),
        total=2,
        traces=[{"variant": "standin/x", "kind": "model_call", "role": "judge"}],
        judge={"models": ["standin/x"], "self_judged": True},
        spend={"agent": Spend(calls=2, unpriced_calls=1, priced_usd=0.25)},
        invocations=[Invocation("run", "now", {}, stopped={"kind": "credit", "message": "No credit left."})],
    )
    shown = evalmill("report", "run")
    assert shown.returncode == 3
    for words in ("stand-in", "judge is the model under test", "No credit left.", "Incomplete: 1/2 scored"):
        assert words in shown.stdout
    assert "evalmill resume run" in shown.stderr
    spend = mill.load("run").summary["spend"]
    assert (spend["cost_usd"], spend["known_cost_usd"]) == (None, 0.25)


def test_report_keeps_the_runs_gate_unless_given_another(evalmill):
    write_run("run", rows("PPPF"), settings={"min_pass_rate": 0.7})
    flags = [(), ("--min-pass-rate", "0.8"), ("--min-pass-rate", "80")]
    assert [evalmill("report", "run", *each).returncode for each in flags] == [0, 1, 2]


@pytest.mark.parametrize("name", ['it\'s "x"', "a[1]*?", "variant=z", "a:b", "back\\slash [é]", "{a,b}"])
def test_any_folder_name_will_do(name):
    write_run("a1xy", rows("F" * 5))
    folder = write_run(name, rows("PF"))
    run = mill.load(folder)
    assert run.query("SELECT variant, count(*) AS n FROM results GROUP BY ALL").to_pylist() == [
        {"variant": "m", "n": 2}
    ]
    assert (len(run.to_pandas()), run.exit_code, run.compare(run)["paired"]) == (2, 1, 2)


def test_parts_may_be_replaced_while_they_are_read():
    folder = write_run("run", rows("P" * 50))
    versions = [write_run(f"v{size}", rows("P" * 50, output="x" * size)) for size in (1, 3000)]
    stop = threading.Event()

    def replace_again_and_again():
        while not stop.wait(0.03):
            versions.reverse()
            draft = shutil.copy(versions[0] / "results/part-000000.parquet", folder / "results/.draft")
            Path(draft).replace(folder / "results/part-000000.parquet")

    writer = threading.Thread(target=replace_again_and_again)
    writer.start()
    try:
        for _ in range(15):
            run = mill.load(folder)
            assert run.summary["variants"][0]["passed"] == len(run.query("SELECT output FROM results")) == 50
    finally:
        stop.set()
        writer.join()


def test_a_read_that_a_replaced_part_broke_is_tried_again():
    folder, attempts = write_run("run", rows("P")), []

    def read():
        attempts.append(1)
        if len(attempts) == 1:
            write_run(folder, rows("PP"))
            raise OSError("torn")
        return len(attempts)

    assert parts.retry_if_parts_changed([folder], read) == 2


@pytest.mark.parametrize(
    "command", [("report", "run"), ("compare", "run", "run"), ("query", "run", "FROM results")]
)
def test_a_damaged_part_is_named(evalmill, command):
    (write_run("run", rows("P")) / "results/part-000000.parquet").write_bytes(b"not Parquet at all")
    done = evalmill(*command)
    assert (done.returncode, "part-000000.parquet" in done.stderr, "Traceback" in done.stderr) == (
        2,
        True,
        False,
    )


@pytest.mark.parametrize("older_parts", [[0], [1], [0, 1]])
def test_columns_that_older_parts_lack_are_null(evalmill, older_parts):
    call = {"variant": "m", "kind": "model_call", "role": "agent", "first_token_s": 1.0}
    folder = write_run("run", rows("PF", category="c"), traces=[call, call], part_rows=1)
    for table, lacked in (("results", "category"), ("traces", "first_token_s")):
        for number in older_parts:
            part = folder / table / f"part-{number:06}.parquet"
            pq.write_table(pq.read_table(part).drop_columns(lacked), part)
    run = mill.load(folder)
    categories = [None if number in older_parts else "c" for number in (0, 1)]
    assert (run.to_arrow().schema, run.to_arrow("traces").schema) == (RESULTS, TRACES)
    assert run.to_arrow()["category"].to_pylist() == categories
    assert run.query("FROM results ORDER BY task_id")["category"].to_pylist() == categories
    assert run.query("FROM traces")["first_token_s"].null_count == len(older_parts)
    assert list(run.summary["variants"][0]["categories"]) == ["c", "(none)"] * any(categories)
    evalmill("report", "run", "--output", "rows.csv", "--output", "page.html", "--min-pass-rate", "0")
    assert list(pd.read_csv("rows.csv", keep_default_na=False)["category"]) == [
        each or "" for each in categories
    ]


def test_six_variants_with_long_names_fit_a_hundred_columns(evalmill):
    names = [f"openai/gpt-large-2027 system=terse template=few-shot t=0.{number}" for number in range(6)]
    write_run("run", [each for name in names for each in rows("PPF", variant=name, category="sums")])
    shown = evalmill("report", "run", "--min-pass-rate", "0").stdout
    tables = [line for line in shown.splitlines() if line.startswith("  ")]
    assert max(map(len, tables)) <= 100
    assert all(sum(f"t=0.{number}" in line for line in tables) >= 2 for number in range(6))


def test_a_stand_in_is_known_by_its_model_and_not_by_the_variants_name():
    folder = write_run("run", [*rows("P", variant="terse"), *rows("P", variant="standin/only-by-name")])
    manifest = read_manifest(folder)
    for record, model in zip(manifest.variants, ("standin/a", "openai/gpt"), strict=True):
        record.identity = {"model": model}
    write_manifest(folder, manifest)
    assert [each["stand_in"] for each in summarize(folder)["variants"]] == [True, False]
    compared = mill.load(folder).compare(folder)
    assert [compared[side]["stand_in"] for side in "ab"] == [True, False]


def test_rows_served_by_different_models_are_pointed_out(evalmill):
    served = ["gpt-1", "gpt-2", "gpt-1", None]
    results = [row(task, served_model=name, model="gpt", dataset="sums") for task, name in enumerate(served)]
    write_run("run", [*results, row(0, variant="steady", served_model="gpt-1, small")])
    shown = evalmill("report", "run", "--by", "served_model", "--output", "rows.csv").stdout
    [advice] = suggested(evalmill("report", "run").stdout, "--by")
    assert "By served_model" in evalmill("report", "run", *advice).stdout
    assert shown.count("not all served by the same model") == 1 and "(gpt-1: 2 rows; gpt-2: 1 row)" in shown
    mixed, steady = summarize(Path("run"), by=["served_model", "model", "dataset"])["variants"]
    assert (mixed["served_models"], steady["served_models"]) == (
        {"gpt-1": 2, "gpt-2": 1},
        {"gpt-1, small": 1},
    )
    assert {key: {name: it["total"] for name, it in by.items()} for key, by in mixed["by"].items()} == {
        "served_model": {"gpt-1": 2, "gpt-2": 1, "(none)": 1},
        "model": {"gpt": 4},
        "dataset": {"sums": 4},
    }
    assert list(pd.read_csv("rows.csv")["served_model"][:2]) == ["gpt-1", "gpt-2"]


def test_a_cases_own_field_comes_before_the_column_of_its_name():
    folder = write_run("run", rows("P", dataset="file", metadata='{"dataset": "own"}'))
    assert list(summarize(folder, by=["dataset"])["variants"][0]["by"]["dataset"]) == ["own"]


def test_a_summary_loads_nothing_heavy():
    write_run("run", rows(["PF", "PP"], category="c", latency_s=0.1, scores=[{"name": "exact"}]))
    script = """
import sys, evalmill
from evalmill.cli.show import show_summary
show_summary(evalmill.load("run").summary, as_json=False)
print(sorted({"pandas", "duckdb", "scipy", "litellm", "rich", "jinja2", "pyarrow.compute"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("\n[]\n")


def test_query_prints_a_table_json_or_csv(evalmill):
    write_run("run", rows("PPF"))
    sql = (
        "SELECT status, count(*) AS n, avg(score)::DECIMAL(3, 1) AS d FROM results GROUP BY ALL ORDER BY ALL"
    )
    assert evalmill("query", "run", sql).stdout.split()[3:] == ["failed", "1", "0.0", "passed", "2", "1.0"]
    assert json.loads(evalmill("query", "run", sql, "--json").stdout)[1] == {
        "status": "passed",
        "n": 2,
        "d": 1,
    }
    assert evalmill("query", "run", sql, "--csv").stdout.split() == [
        "status,n,d",
        "failed,1,0.0",
        "passed,2,1.0",
    ]


@pytest.mark.parametrize("sql", ["SELECT nothing FROM results", "SELEC", " "])
def test_bad_sql_is_bad_usage(sql):
    with pytest.raises(mill.UsageError, match="results"):
        mill.load(write_run("run", rows("P"))).query(sql)


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(mill.UsageError, match="not a run folder"):
        mill.load(tmp_path)


def test_a_stand_in_that_an_agent_calls_is_labelled_too():
    call = {"variant": "m", "kind": "model_call", "role": "agent", "name": "standin/x"}
    summary = summary_of(rows("P"), traces=[call])
    assert (summary["stand_in"], summary["variants"][0]["stand_in"]) == (True, True)
    assert not summary_of(rows("P"), traces=[call | {"name": "openai/standin/x"}])["stand_in"]


@pytest.mark.parametrize("table", ["results", "traces"])
def test_a_stray_copy_is_never_counted_and_resume_moves_it(evalmill, sums, table):
    evalmill("run", sums(10), "--model", "standin/demo", "--check", "number", "--out", "run")
    shutil.copy(f"run/{table}/part-000000.parquet", f"run/{table}/part-000000 copy.parquet")
    for command in (["report", "run"], ["compare", "run", "run"], ["query", "run", "FROM results"]):
        done = evalmill(*command)
        assert done.returncode == 2 and "copy.parquet" in done.stderr and "evalmill resume" in done.stderr
    evalmill("resume", "run")
    assert "10/10" in evalmill("report", "run").stdout


@pytest.mark.parametrize("total", [5, 10])
def test_a_copy_under_a_parts_name_is_never_counted(total):
    write_run("run", rows("PPPPF"), total=total)
    shutil.copy("run/results/part-000000.parquet", "run/results/part-000001.parquet")
    with pytest.raises(mill.UsageError, match=r"part-000001\.parquet repeats rows of part-000000"):
        summarize(Path("run"))


def test_rows_beyond_the_total_are_never_counted():
    run = mill.load(write_run("run", rows("PPP"), total=2))
    for read in (lambda: run.summary, lambda: run.compare(run)):
        with pytest.raises(
            mill.UsageError, match=r"holds 3 rows of m, which should have 2 .*evalmill resume"
        ):
            read()


def test_a_damaged_part_names_resume_which_repairs_it_with_no_call(evalmill, provider, sums):
    server = provider()
    evalmill("run", sums(10), "--model", "openai/m", "--check", "number", "--out", "run")
    part = Path("run/results/part-000000.parquet")
    part.write_bytes(part.read_bytes()[:-20])
    for command in (["report", "run"], ["compare", "run", "run"], ["query", "run", "FROM results"]):
        assert "evalmill resume" in evalmill(*command).stderr
    evalmill("resume", "run")
    assert "10/10" in evalmill("report", "run").stdout
    assert server.stats()["requests"] == 10
