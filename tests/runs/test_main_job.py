import asyncio
import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import duckdb
import pandas as pd
import pytest

from evalmill import Context, Eval, Task, UsageError, judge
from evalmill.standin import Response
from support.driving import JUDGED, log_of, rows, sum_cases, write_cases

CONTRACT_COLUMNS = """variant task_id repeat status score input expected output category metadata scores error_stage
error_kind error_message finish_reason latency_s attempts input_tokens output_tokens cached_tokens reasoning_tokens
cost_usd judge_cost_usd started_at dataset model served_model settings"""


def test_cases_and_a_model_give_a_judged_table(evalmill, provider, sums):
    server = provider()
    done = evalmill("run", sums(50), *JUDGED, "--out", "run", "--json")
    summary = json.loads(done.stdout)
    assert done.returncode == 1
    assert summary == json.loads(Path("run/summary.json").read_text())
    assert summary["complete"]
    assert {key: summary["variants"][0][key] for key in ("total", "passed", "failed", "cost_usd")} == {
        "total": 50,
        "passed": 40,
        "failed": 10,
        "cost_usd": None,
    }
    assert (server.stats()["agent_ok"], server.stats()["judge_ok"]) == (50, 50)
    frame = pd.read_parquet("run/results")
    assert list(frame.columns) == CONTRACT_COLUMNS.split()
    assert frame.set_index("task_id").loc["sum-3", "output"] == "The answer is 10."
    assert duckdb.sql("select count(*) from 'run/results/*.parquet' where status = 'passed'").fetchall() == [
        (40,)
    ]
    steps = [(row["kind"], row["role"]) for row in rows("run", "traces") if row["task_id"] == "sum-3"]
    assert steps == [
        ("message", "user"),
        ("model_call", "agent"),
        ("message", "assistant"),
        ("model_call", "judge"),
    ]
    assert not list(Path("run").rglob("journal*"))


def test_the_gate_sets_the_exit_code_of_run_and_report(evalmill, provider, sums):
    provider()
    assert evalmill("run", sums(10), *JUDGED, "--min-pass-rate", "0.8").returncode == 0
    [folder] = Path("runs").iterdir()
    assert evalmill("report", folder).returncode == 0
    assert evalmill("report", folder, "--min-pass-rate", "0.9").returncode == 1


def test_the_system_prompt_and_sampling_options_reach_the_model(evalmill, provider, sums):
    server = provider()
    Path("prompt.txt").write_text("Be brief.\n")
    options = ["--system", "@prompt.txt", "--temperature", "0", "--top-p", "0.5", "--param", 'stop=["x"]']
    evalmill("run", sums(1), "--model", "openai/agent", "--check", "number", *options)
    [request] = server.requests
    assert request["messages"][0] == {"role": "system", "content": "Be brief.\n"}
    assert (request["temperature"], request["top_p"], request["stop"]) == (0, 0.5, ["x"])


def test_a_config_file_holds_the_same_options_and_flags_override_it(evalmill, provider, sums):
    server = provider()
    Path("suite").mkdir()
    sums(10, "suite/sums.jsonl")
    Path("suite/prompt.txt").write_text("Add.")
    Path("suite/eval.yaml").write_text(
        "cases: sums.jsonl\nmodel: openai/agent\ncheck: [number]\nsystem: '@prompt.txt'\nmin-pass-rate: 0.5\n"
        "repeats: 3\nversion: 1.10\nout: run\n"
    )
    assert evalmill("run", "suite/eval.yaml", "--repeats", "2").returncode == 0
    assert len(rows("suite/run")) == 20
    assert server.requests[0]["messages"][0]["content"] == "Add."
    assert json.loads(Path("suite/run/manifest.json").read_text())["settings"]["version"] == "1.10"


@pytest.mark.parametrize(
    ("files", "args", "told"),
    [
        ({}, ["absent.jsonl"], ["absent.jsonl"]),
        ({"c.jsonl": '{"input": "a", "expected": "a"}\n{"input": \n'}, ["c.jsonl"], ["c.jsonl", "line 2"]),
        (
            {"c.jsonl": '{"id": 1, "input": "a"}\n{"id": "1", "input": "b"}\n'},
            ["c.jsonl"],
            ["line 1", "line 2"],
        ),
        ({}, ["sums.jsonl", "--concurency", "3"], ["--concurency", "--concurrency"]),
        ({}, ["sums.jsonl", "--repeats", "0"], ["--repeats", "a whole number from 1"]),
        ({}, ["sums.jsonl", "--min-pass-rate", "80%"], ["--min-pass-rate", "a number from 0 to 1"]),
        ({}, ["sums.jsonl", "--judge-model", "openai/a,openai/b"], ["Repeat the option"]),
        ({}, ["sums.jsonl", "--param", "system=Add."], ["'system'", "--system"]),
        ({"prompt.txt": "Add."}, ["sums.jsonl", "--system", "prompt.txt"], ["@prompt.txt"]),
        ({"e.yaml": "cases: sums.jsonl\nbase_url: x\n"}, ["e.yaml"], ["line 2", "OPENAI_BASE_URL"]),
        ({}, ["sums.jsonl", "--system", "@absent.txt"], ["--system", "absent.txt"]),
        ({}, ["sums.jsonl", "--agent", "absent:agent"], ["absent"]),
        ({"e.yaml": "cases: sums.jsonl\nrepeets: 2\n"}, ["e.yaml"], ["e.yaml, line 2", "'repeats'"]),
        ({"e.yaml": "cases: sums.jsonl\nrepeats: two\n"}, ["e.yaml"], ["e.yaml, line 2", "'two'"]),
        ({"e.yaml": "check: number\nsystem: Say: hi\n"}, ["e.yaml"], ["e.yaml, line 2", "quotes"]),
        ({"e.yaml": "repeats: 2\n"}, ["e.yaml"], ["no cases"]),
    ],
)
def test_bad_input_exits_2_with_nothing_spent_or_left(evalmill, provider, sums, files, args, told):
    server = provider()
    sums(3)
    for name, text in files.items():
        Path(name).write_text(text)
    done = evalmill("run", *args, "--model", "openai/agent", "--out", "run")
    assert done.returncode == 2
    assert [word for word in told if word not in done.stderr] == [], done.stderr
    assert not server.requests
    assert not Path("run").exists()


def test_a_missing_key_is_named(evalmill, sums):
    done = evalmill("plan", sums(1), "--model", "openai/gpt-6-luna")
    assert done.returncode == 0
    with pytest.raises(UsageError, match="OPENAI_API_KEY"):
        Eval(sums(1), model="openai/gpt-6-luna").run("run")
    assert not Path("run").exists()


def test_an_outage_is_an_error_and_never_a_score(evalmill, provider, sums):
    provider(script=lambda request: Response(status=500) if "is 3 +" in request.prompt else None)
    done = evalmill(
        "run", sums(5), "--model", "openai/agent", "--check", "number", "--retries", "0", "--out", "my run"
    )
    assert done.returncode == 3
    assert "evalmill resume 'my run'" in done.stderr
    broken = rows("my run")[3]
    assert (broken["status"], broken["score"], broken["error_stage"]) == ("error", None, "execute")
    assert [line["task_id"] for line in log_of("my run") if line["event"] == "task error"] == ["sum-3"]


async def asking(task: Task, ctx: Context) -> str:
    return (await ctx.chat("openai/agent", task.input)).text


def test_the_python_api_works_with_and_without_a_running_loop(provider, sums):
    provider()
    sums_eval = Eval(sums(10), agent=asking, checks=[judge.number()])

    async def in_a_notebook():
        return sums_eval.run("blocking"), await sums_eval.arun("awaited")

    for run in (sums_eval.run("plain"), *asyncio.run(in_a_notebook())):
        assert run.summary["variants"][0]["pass_rate"] == 0.8
        assert len(run.to_pandas()) == 10


def test_cases_may_come_from_an_async_iterable(provider):
    provider()

    async def cases():
        for case in sum_cases(5):
            await asyncio.sleep(0)
            yield case

    assert Eval(cases(), model="openai/agent", check="number").run().summary["variants"][0]["passed"] == 4


def test_json_output_stays_clean_when_the_agent_prints(evalmill):
    Path("noisy.py").write_text(
        "import os\nprint('hello')\ndef agent(input):\n    os.system('echo child')\n    return input\n"
    )
    write_cases("c.jsonl", [{"input": "a", "expected": "a"}])
    done = evalmill("run", "c.jsonl", "--agent", "noisy:agent", "--check", "exact", "--json")
    assert json.loads(done.stdout)["complete"]
    assert "child" in done.stderr


def test_a_terminal_shows_live_progress(provider, sums):
    provider(latency=0.3)
    ours, theirs = pty.openpty()
    command = ["evalmill", "run", sums(40), *JUDGED, "--concurrency", "8"]
    with subprocess.Popen(
        command, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        shown = b""
        while b"aggregate" not in shown:
            shown += os.read(ours, 4096)
        os.close(ours)
    assert [
        word for word in (b"/40 done", b"errors", b"cost", b"/s", b"left", b"queued") if word not in shown
    ] == []


def test_help_loads_nothing_heavy():
    code = "import sys; from evalmill.cli import cli; cli.main(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "Usage:" in loaded
    assert not {"litellm", "pyarrow", "duckdb", "pandas"} & set(loaded)


def test_a_checks_file_is_found_beside_the_config(evalmill, provider, sums):
    server = provider()
    Path("suite").mkdir()
    Path("suite/rubric.txt").write_text("Be fair.")
    Path("suite/eval.yaml").write_text("model: openai/agent\ncheck: [{judge: {rubric: '@rubric.txt'}}]\n")
    assert evalmill("run", "suite/eval.yaml", sums(1)).returncode == 0
    assert "Be fair." in server.requests[-1]["messages"][0]["content"]


def test_a_missing_recorded_output_is_no_verdict_and_an_empty_one_is():
    cases = [
        {"id": id, "input": "x", "expected": "y", "output": output} for id, output in (("a", None), ("b", ""))
    ]
    run = Eval(cases, agent="recorded", check="exact").run()
    assert [row["status"] for row in rows(run.path)] == ["error", "failed"]


@pytest.mark.parametrize(("takes_schema", "kind"), [(True, None), (False, "judge_unreadable")])
def test_a_judge_that_rambles_is_at_last_held_to_the_schema(provider, takes_schema, kind):
    def script(request):
        if "response_format" in request.body:
            return None if takes_schema else Response(status=400)
        return "Looks fine to me."

    provider(script=script)
    run = Eval(sum_cases(1), model="openai/agent", check="judge").run()
    assert rows(run.path)[0]["error_kind"] == kind


def test_a_long_prompt_given_for_a_path_is_bad_usage():
    with pytest.raises(UsageError):
        Eval(["word " * 100], model="standin/agent").run()


LEAVING = """
import asyncio, sys, time
from evalmill.models.http import Http

class Dawdling(asyncio.SelectorEventLoop):
    def call_soon_threadsafe(self, *args, **options):
        handle = super().call_soon_threadsafe(*args, **options)
        time.sleep(0.1)
        return handle

class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

async def main():
    pool = Http(30)
    await pool.send("GET", sys.argv[1], {})
    await pool.close()

Dawdling().run_until_complete(main())
sys.last = SlowToGo()
"""


def test_a_process_may_exit_as_soon_as_its_pool_is_closed(provider):
    assert (
        subprocess.run([sys.executable, "-c", LEAVING, f"{provider().url}/stats"], check=False).returncode
        == 0
    )


def test_the_printed_command_finishes_the_run_and_its_reports(evalmill, provider, sums):
    is_broken = [True]
    provider(script=lambda _: Response(402, {"error": {"message": "No credit."}}) if is_broken else None)
    options = ["--model", "openai/agent", "--check", "number", "--output", "my report.csv", "--out", "run"]
    stopped = evalmill("run", sums(5), *options)
    is_broken.clear()
    evalmill(*shlex.split(stopped.stderr.rpartition("To finish this run: evalmill ")[2]))
    assert len(pd.read_csv("my report.csv")) == 5
