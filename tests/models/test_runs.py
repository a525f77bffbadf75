"""Faults, credit and limits through the installed command."""

import json
import subprocess
import time

import pyarrow.parquet as pq

from evalmill import Eval
from evalmill.standin import Response

JUDGED = ["--model", "openai/agent", "--judge-model", "openai/judge", "--check", "judge", "--json"]
SEVEN = {"choices": [{"message": {"content": "7"}, "finish_reason": "stop"}]}


def table(run):
    columns = [
        "task_id",
        "status",
        "score",
        "output",
        "scores",
        "input_tokens",
        "output_tokens",
        "error_kind",
    ]
    return pq.read_table(f"{run}/results", columns=columns).sort_by("task_id").to_pylist()


def test_broken_requests_leave_the_table_as_it_would_have_been(provider, evalmill, sums):
    cases = sums(300)
    provider()
    assert evalmill("run", cases, *JUDGED, "--out", "calm").returncode == 0
    server = provider(faults=0.2)
    assert evalmill("run", cases, *JUDGED, "--out", "rough").returncode == 0
    assert server.stats()["faults"] > 100
    assert table("rough") == table("calm")


def test_no_credit_leaves_the_rest_pending_and_resume_finishes_it(provider, evalmill, sums):
    paid = {"replies": 100}

    def script(_):
        paid["replies"] -= 1
        return Response(429, {"error": {"type": "insufficient_quota"}}) if paid["replies"] < 0 else None

    server = provider(script=script)
    done = evalmill(
        "run", sums(1000), "--model", "openai/agent", "--check", "number", "--json", "--out", "run"
    )
    variant = json.loads(done.stdout)["variants"][0]
    assert (done.returncode, variant["errors"], variant["pending"]) == (3, 0, 900)
    assert server.stats()["requests"] < 300
    paid["replies"] = 900
    assert evalmill("resume", "run").returncode == 1
    assert len(table("run")) == 1000


def test_silent_and_trickling_replies_are_timeouts_and_the_rest_is_saved(provider, evalmill, sums):
    stuck = {"What is 1 + 7?": Response(hang=True), "What is 2 + 7?": Response(trickle=0.5)}
    provider(script=lambda request: stuck.get(request.prompt))
    done = evalmill("run", sums(20), *JUDGED, "--timeout", 2, "--retries", 0, "--out", "run")
    errors = {row["task_id"]: row["error_kind"] for row in table("run") if row["status"] == "error"}
    assert (done.returncode, errors, len(table("run"))) == (3, {"sum-1": "timeout", "sum-2": "timeout"}, 20)


def test_a_stop_says_that_it_waits_for_slow_replies_and_keeps_them(provider, evalmill, sums):
    no_credit = Response(429, {"error": {"type": "insufficient_quota"}})
    slow = Response(body=SEVEN, delay=2)
    provider(script=lambda request: no_credit if "is 4 " in request.prompt else slow)
    done = evalmill("run", sums(5), "--model", "openai/agent", "--check", "number", "--out", "run")
    assert (done.returncode, len(table("run"))) == (3, 4)
    assert "Stopping (no credit). Waiting for the calls in flight" in done.stderr


def test_waiting_behind_our_own_calls_at_a_server_does_not_time_a_task_out(provider):
    free_at = 0.0

    def one_at_a_time(_):
        nonlocal free_at
        free_at = max(free_at, time.monotonic()) + 0.06
        return Response(body=SEVEN, delay=free_at - time.monotonic())

    async def agent(task, ctx):
        for step in range(6):
            reply = await ctx.chat("openai/agent", f"{task.input} {step}")
        return reply.text

    provider(script=one_at_a_time)
    cases = [{"input": f"Task {n}", "expected": "7"} for n in range(8)]
    Eval(cases, agent=agent, checks=["number"], timeout=1.5).run("run")
    assert {row["status"] for row in table("run")} == {"passed"}


def test_a_low_open_file_limit_is_respected(provider, sums):
    server = provider(latency=0.05)
    command = f"ulimit -n 96; evalmill run {sums(300)} {' '.join(JUDGED)} --concurrency 500 --retries 0"
    done = subprocess.run(["sh", "-c", command], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert 10 < server.stats()["peak_in_flight"] < 96
