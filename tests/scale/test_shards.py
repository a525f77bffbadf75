import json
import shutil
import signal
from pathlib import Path

import pytest

from evalmill import Eval, UsageError, resume
from evalmill.distributed.merge import merge
from evalmill.standin import Response
from support.driving import JUDGED, calls_made, rows, stable_rows, started, sum_cases, wait_until, write_cases

OPTIONS = {"model": "openai/agent", "judge_model": "openai/judge", "checks": ["number", "judge"]}
FIGURES = [
    "total",
    "passed",
    "failed",
    "errors",
    "pending",
    "pass_rate",
    "interval",
    "pass_at_k",
    "categories",
]


def run_shards(cases, count, numbers=None, **options):
    folders = [f"shard-{number}" for number in numbers or range(1, count + 1)]
    for folder in folders:
        Eval(cases, **OPTIONS | options).run(folder, shard=f"{folder[6:]}/{count}")
    return folders


def figures(summary):
    return [{name: variant[name] for name in FIGURES} for variant in summary["variants"]]


def contents(*folders):
    return {
        path: path.read_bytes() for folder in folders for path in Path(folder).rglob("*") if path.is_file()
    }


def test_four_shards_merge_into_what_one_run_gives(provider, sums, evalmill):
    server, cases = provider(), sums(1000)
    whole = Eval(cases, **OPTIONS).run("whole")
    with calls_made(server) as made:
        folders = run_shards(cases, 4)
    before = contents(*folders)

    merged = evalmill("merge", *folders, "--out", "merged", "--json", "--min-pass-rate", 0.8)

    summary = json.loads(merged.stdout)
    assert (merged.returncode, summary["complete"], made) == (0, True, {"agent": 1000, "judge": 1000})
    assert all(200 < len(rows(folder)) < 300 for folder in folders)
    assert len({row["task_id"] for row in rows("merged")}) == 1000
    assert stable_rows("merged") == stable_rows("whole")
    assert stable_rows("merged", "traces") == stable_rows("whole", "traces")
    assert figures(summary) == figures(whole.summary)
    assert summary["spend"] == whole.summary["spend"]
    assert summary == json.loads(Path("merged/summary.json").read_text())
    assert "shard" not in summary
    assert contents(*folders) == before


def test_a_missing_shard_is_pending_and_resume_runs_only_that(provider, sums, evalmill):
    server, cases = provider(), sums(1000)
    folders = run_shards(cases, 4, [1, 2, 4])
    missing = 1000 - sum(len(rows(folder)) for folder in folders)
    cases.unlink()

    merged = evalmill("merge", *folders, "--out", "merged")

    assert merged.returncode == 3
    assert "Shard 3/4 is missing" in merged.stdout
    assert "evalmill resume merged" in merged.stderr
    summary = json.loads(evalmill("report", "merged", "--json").stdout)
    [variant] = summary["variants"]
    assert (summary["complete"], variant["total"], variant["pending"]) == (False, 1000, missing)
    with calls_made(server) as made:
        finished = resume("merged").summary
    assert made == {"agent": missing, "judge": missing}
    assert (finished["complete"], finished["variants"][0]["passed"]) == (True, 800)
    assert finished["spend"]["calls"] == 2000


def test_a_killed_shard_keeps_its_journal_and_a_running_one_is_refused(provider, sums, evalmill):
    server, cases = provider(latency=0.02), sums(200)
    [first] = run_shards(cases, 2, [1])
    before = server.stats()["ok"]
    with started("run", cases, *JUDGED, "--shard", "2/2", "--concurrency", 1, "--out", "second") as process:
        wait_until(lambda: server.stats()["ok"] >= before + 10)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(UsageError, match="second is still being written"):
            merge([first, "second"], "merged")
        assert not Path("merged").exists()

    merged = merge([first, "second"], "merged")

    assert merged.exit_code == 3
    assert merged.summary["stopped"]["message"] == "Shard 2/2 is unfinished."
    assert merged.summary["spend"]["calls"] >= before + 8
    assert resume("merged").summary["spend"]["calls"] == 400
    assert server.stats()["ok"] <= 402


def test_a_killed_shards_calls_in_flight_count_against_the_merged_budget(provider, sums):
    server = provider(script=lambda request: Response(hang=True))
    capped = ["--max-cost", 5, "--price", "openai/agent=1,1", "--price", "openai/judge=1,1"]
    with started("run", sums(20), *JUDGED, *capped, "--shard", "1/2", "--out", "killed"):
        wait_until(lambda: server.requests)

    assert merge(["killed"], "merged").summary["spend"]["assumed_usd"] > 0


def test_a_merged_run_is_rejudged_and_rerun_for_nothing(provider, sums, evalmill):
    server, cases = provider(), sums(40)
    merge(run_shards(cases, 3), "merged")
    with calls_made(server) as made:
        again = Eval(cases, **OPTIONS).run("merged")
        rejudged = evalmill("rejudge", "merged", "--check", "judge", "--threshold", 0.5, "--json")
    assert again.summary["reuse"]["kept"] == 40
    assert json.loads(rejudged.stdout)["complete"]
    assert made == {"agent": 0, "judge": 0}


@pytest.mark.parametrize("choice", [{"limit": 17}, {"sample": 17, "seed": 3}, {"limit": 9, "repeats": 3}])
def test_shards_split_what_the_other_options_chose(provider, sums, choice):
    provider()
    cases, options = sums(60), choice | {"model": ["openai/a", "openai/b"]}
    whole = Eval(cases, **OPTIONS | options).run("whole")
    merged = merge(run_shards(cases, 3, **options), "merged")
    assert stable_rows("merged") == stable_rows("whole")
    assert figures(merged.summary) == figures(whole.summary)


def test_a_task_keeps_its_shard_when_others_come_and_go(provider):
    provider()
    Eval(sum_cases(40), **OPTIONS).run("all", shard="2/3")
    Eval(sum_cases(40, start=15)[::-1], **OPTIONS).run("some", shard="2/3")
    later = [row["task_id"] for row in rows("all") if int(row["task_id"][4:]) >= 15]
    assert [row["task_id"] for row in rows("some")] == later != []


def test_an_empty_shard_is_complete_and_says_that_it_is_a_shard(provider, evalmill):
    provider()
    cases = write_cases("one.jsonl", sum_cases(2, start=1))
    runs = [
        evalmill("run", cases, *JUDGED, "--shard", f"{n}/2", "--out", n, *more)
        for n, more in ((1, ["--json"]), (2, ["--output", "report.md"]))
    ]
    assert [run.returncode for run in runs] == [0, 0]
    assert json.loads(runs[0].stdout)["shard"] == "1/2"
    assert "shard 2/2" in runs[1].stdout + runs[1].stderr
    assert sorted(len(rows(n)) for n in "12") == [0, 1]
    assert [evalmill("report", n).returncode for n in "12"] == [0, 0]
    assert merge(["1", "2"], "merged").exit_code == 0


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": "openai/other"}, r"variants differs \(.*agent.* against .*other"),
        ({"temperature": 0.5}, r"temperature of openai/agent differs \(unset against 0.5\)"),
        ({"rubric": "Be kind."}, "rubric differs"),
        ({"checks": ["number"]}, "checks differs"),
        ({"repeats": 2}, r"repeats differs \(1 against 2\)"),
        ({"limit": 5}, r"limit differs \(unset against 5\); the tasks differ, first at case 6"),
        ({"cases": [*sum_cases(7), {**sum_cases(8)[7], "expected": "0"}]}, "the expected of 'sum-7'"),
        ({"shard": "1/2"}, "both shard 1/2"),
        ({"shard": "2/3"}, "may overlap"),
        ({"shard": None}, "a whole run, not a shard"),
    ],
)
def test_what_is_not_a_shard_of_the_same_run_is_refused_by_name(provider, change, named):
    provider()
    [first] = run_shards(sum_cases(8), 2, [1])
    options = OPTIONS | {"shard": "2/2"} | change
    Eval(options.pop("cases", sum_cases(8)), **options).run("other")
    with pytest.raises(UsageError, match=named):
        merge([first, "other"], "merged")
    assert not Path("merged").exists()


def test_limits_and_paths_may_differ_and_budgets_add_up(provider, sums):
    provider()
    prices = {"openai/agent": "1,1", "openai/judge": "1,1"}
    folders = run_shards(sums(20), 3, [1], max_cost=2, prices=prices)
    folders += run_shards(sums(20, "copy.jsonl"), 3, [2], max_cost=2, prices=prices, concurrency=3)
    merge(folders, "merged")
    assert json.loads(Path("merged/manifest.json").read_text())["settings"]["max_cost"] == 6


def test_merge_writes_only_to_a_new_folder_and_refuses_damage(provider, sums):
    provider()
    folders = run_shards(sums(20), 2)
    merge(folders, "merged")
    before = contents(*folders, "merged")
    for out in (folders[0], f"{folders[1]}/results/inner", "merged", "sums.jsonl"):
        with pytest.raises(UsageError, match="--out"):
            merge(folders, out)
    assert contents(*folders, "merged") == before

    shutil.copytree(folders[1], "copy")
    Path("copy/results/part-000000.parquet").write_bytes(b"PAR1")
    with pytest.raises(UsageError, match=r"damaged\. Mend it with: evalmill resume .*copy"):
        merge([folders[0], "copy"], "again")
    resume("copy")
    assert merge([folders[0], "copy"], "again").summary["complete"]


def test_a_folder_keeps_to_its_shard(provider, sums):
    provider()
    cases = sums(20)
    [folder] = run_shards(cases, 2, [1])
    before = rows(folder)
    with pytest.raises(UsageError, match="holds shard 1/2, not shard 2/2"):
        Eval(cases, **OPTIONS).run(folder, shard="2/2")
    with pytest.raises(UsageError, match="holds shard 1/2"):
        resume(folder, shard="1/3")
    assert resume(folder).summary["shard"] == "1/2"
    assert rows(folder) == before


@pytest.mark.parametrize("shard", ["0/4", "5/4", "1", "1/0", "a/b", "-1/4", "1/2/3"])
def test_a_shard_that_is_none_is_refused(sums, shard):
    with pytest.raises(UsageError, match="I from 1 to N"):
        Eval(sums(3), model="standin/agent").run("run", shard=shard)
    assert not Path("run").exists()


def test_a_shard_cannot_decide_for_the_whole_run(sums):
    with pytest.raises(UsageError, match="--until-decided"):
        Eval(sums(3), model="standin/agent").run(shard="1/2", until_decided=True, min_pass_rate=0.5)
