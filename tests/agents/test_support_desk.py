import runpy
import subprocess
import sys
from pathlib import Path

from evalmill.standin import Response
from support.driving import rows, stable_rows, started, wait_until

EXAMPLE = Path(__file__).parents[2] / "data" / "support_desk"
CASES = 8


def test_the_example_runs_offline_and_finds_the_breach_of_policy():
    done = subprocess.run([sys.executable, EXAMPLE / "offline.py", "run"], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    [failed] = [row for row in rows("run") if row["status"] != "passed"]
    assert (
        failed["scores"][0]["reason"] == "Order 102 has the status 'refunded', and should have 'delivered'."
    )
    calls = [
        row
        for row in rows("run", "traces")
        if row["kind"] == "tool_call" and row["task_id"] == "cancel-in-time"
    ]
    assert {(row["agent"], row["name"]) for row in calls} == {
        ("front_desk", "look_up"),
        ("front_desk", "ask_billing"),
        ("billing", "look_up"),
        ("billing", "cancel"),
    }


def test_killed_midway_it_resumes_without_paying_again_and_ends_the_same(provider, evalmill):
    play = runpy.run_path(EXAMPLE / "offline.py")["play"]
    answered, held, holds = [], [], []

    def script(request):
        # The customer's last word, or billing's after it has changed the database
        is_late = "cancelled" in request.prompt or "refunded" in request.prompt or "<END>" in play(request)
        if holds and is_late:
            held.append(request)
            return Response(hang=True)
        answered.append(request)
        return play(request)

    provider(script=script)
    options = [EXAMPLE / "eval.yaml", "--concurrency", CASES, "--out"]
    assert evalmill("run", *options, "whole").returncode == 0
    calls_needed = len(answered)

    answered.clear()
    holds.append(True)
    with started("run", *options, "killed") as process:
        wait_until(lambda: len(held) == CASES)
        process.kill()
    assert calls_needed / 2 < len(answered) < calls_needed
    holds.clear()
    assert evalmill("resume", "killed").returncode == 0
    assert len(answered) == calls_needed
    assert stable_rows("killed") == stable_rows("whole")
    assert stable_rows("killed", "traces") == stable_rows("whole", "traces")
