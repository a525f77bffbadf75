"""Killing and interrupting the real command while batches are at the provider."""

import json
import signal
from pathlib import Path

import pytest

from evalmill import Eval
from evalmill.standin import Response
from evalmill.standin.server import KEY
from support.batching import (
    FOREVER,
    GPT,
    both,
    first,
    intercept,
    is_creation,
    is_download,
    records,
    sizes,
)
from support.driving import rows, started, sum_cases, wait_until, write_cases


def command(model, count=20, *more):
    cases = write_cases("cases.jsonl", sum_cases(count))
    return ["run", cases, "--model", model, "--check", "number", "--out", "run", "--batch", *more]


def kill_when(condition, arguments):
    with started(*arguments) as process:
        wait_until(lambda: condition() or process.poll() is not None)
        assert process.poll() is None, process.stderr.read()


def is_submitted():
    return any(record["id"] for record in records("run"))


def again(model=GPT, cases=None, **options):
    return Eval(cases or "cases.jsonl", model=model, checks=["number"], **options).run("run").summary


def release_once_polled(server):
    def change(request):
        if request.method == "GET" and "standin" in request.path:
            server.batches.release()

    intercept(server, change)


@pytest.mark.parametrize("batch", [True, False])
def test_a_kill_after_submitting_reattaches_with_or_without_the_option(provider, batch):
    server = provider(batch_latency=FOREVER)
    kill_when(is_submitted, command(GPT))
    assert not [
        path for path in Path("run").rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()
    ]
    release_once_polled(server)
    summary = again(batch=batch)
    assert (summary["complete"], summary["spend"]["calls"]) == (True, 20)
    assert (sizes(server), server.stats()["requests"], records("run")) == ([20], 20, [])


@both
def test_a_kill_before_the_id_is_known_finds_the_batch_among_look_alikes(provider, model):
    server = provider(batch_latency=FOREVER)
    intercept(server, first(1, is_creation, {"hang": True}))
    kill_when(lambda: sizes(server), command(model))
    assert [record["id"] for record in records("run")] == [None]

    # Someone else's batch of the same size, which ends first.
    server.batches.latency = 0
    Eval(sum_cases(120, 100), model=model, checks=["number"], batch=True).run("other")
    downloads = first(0, lambda request: is_download(request) or model == GPT, None)
    intercept(
        server, lambda request: downloads(request) or (server.batches.release() if downloads.seen else None)
    )
    summary = again(model, batch=True)
    assert (summary["variants"][0]["passed"], summary["spend"]["calls"], sizes(server)) == (16, 20, [20, 20])


def test_a_kill_before_the_provider_has_it_submits_it_once(provider, monkeypatch):
    monkeypatch.setattr("evalmill.batch.batch.SHOWS_WITHIN_S", 0.3)
    server, lost = provider(), first(1, is_creation, Response(hang=True))
    intercept(server, lost)
    kill_when(lambda: lost.seen, command(GPT))
    assert again(batch=True, retries=0)["complete"]
    assert sizes(server) == [20]


def test_a_batch_that_shows_late_in_the_list_is_waited_for(provider):
    server = provider()
    intercept(server, first(1, is_creation, {"hang": True}))
    kill_when(lambda: sizes(server), command(GPT))
    intercept(server, first(3, lambda request: "limit=100" in request.query, {"body": {"data": []}}))
    assert again(batch=True)["complete"]
    assert sizes(server) == [20]


def test_a_kill_midway_through_the_results_counts_each_reply_once(provider):
    server = provider(script=lambda request: Response(500) if "is 3 +" in request.prompt else None)
    downloads = first(1, lambda request: request.path.endswith("error/content"), Response(hang=True))
    intercept(server, downloads)
    kill_when(lambda: downloads.seen, command(GPT))
    server.provider.script = None
    summary = again(batch=True)
    assert (summary["complete"], summary["spend"]["calls"], sizes(server)) == (True, 20, [20, 1])


def test_edited_cases_pay_only_for_the_edit_and_unwanted_replies_are_counted(provider):
    server = provider(batch_latency=FOREVER)
    kill_when(is_submitted, command(GPT))
    edited = [{**case, "input": f"Now: {case['input']}"} for case in sum_cases(5)] + sum_cases(15, 5)[::-1]
    release_once_polled(server)
    summary = again(cases=edited, batch=True)
    assert (len(rows("run")), summary["spend"]["calls"], sizes(server)) == (15, 25, [20, 5])
    assert again(batch=True)["complete"]
    assert server.stats()["requests"] == 25  # Undoing the edit is free.


def test_a_batch_that_no_task_wants_holds_nothing_up_and_is_counted_later(provider, capsys):
    server = provider(batch_latency=FOREVER)
    kill_when(is_submitted, command(GPT))
    others = sum_cases(103, 100)
    assert again(cases=others)["spend"]["calls"] == 3
    assert "Left running at the provider: batch_standin0" in capsys.readouterr().err
    server.batches.release()
    assert (again(cases=others)["spend"]["calls"], records("run")) == (23, [])


def test_the_budget_counts_what_an_earlier_invocation_submitted(provider):
    usage = {"prompt_tokens": 9, "completion_tokens": 10}
    server = provider(batch_latency=FOREVER, script=lambda _: {"content": "7", "usage": usage})
    kill_when(is_submitted, command("openai/mine", 20, "--price", "mine=0,1000", "--max-tokens", 10))
    polls = first(0, lambda request: request.path.endswith("standin0"), None)
    intercept(
        server, lambda request: polls(request) or (server.batches.release() if len(polls.seen) > 4 else None)
    )
    options = {"prices": {"mine": "0,1000"}, "max_tokens": 10, "max_cost": 0.125, "batch": True}
    summary = again("openai/mine", sum_cases(40)[::-1], **options)
    assert (sizes(server), summary["spend"]["known_cost_usd"]) == ([20, 5], pytest.approx(0.125))


def test_ctrl_c_leaves_the_batch_running_and_resume_goes_on_in_batches(provider, evalmill):
    server = provider(batch_latency=FOREVER)
    with started(*command(GPT, 20, "--check", "judge")) as process:
        wait_until(is_submitted)
        process.send_signal(signal.SIGINT)
        _, said = process.communicate()
    assert process.returncode == 130
    assert "Left running at the provider: batch_standin0 (20 requests)" in said
    assert "evalmill resume run" in said
    server.batches.release()
    resumed = evalmill("resume", "run", "--json")
    assert (json.loads(resumed.stdout)["complete"], sizes(server)) == (True, [20, 20])


def test_progress_says_what_it_waits_for(provider, monkeypatch, capsys):
    monkeypatch.setattr("evalmill.run.progress._LINE_EVERY_S", 0.05)
    provider(batch_latency=0.8)
    again(cases=sum_cases(20), batch=True)
    assert "waiting for batch batch_standin0: 0/20 answered" in capsys.readouterr().err


def test_a_batch_that_the_key_cannot_see_is_not_paid_for_again(provider):
    server = provider(batch_latency=FOREVER)
    kill_when(is_submitted, command(GPT))
    intercept(server, lambda request: Response(404) if "standin" in request.path else None)
    assert again(batch=True)["variants"][0]["pending"] == 20
    stopped = json.loads(Path("run/manifest.json").read_text())["invocations"][-1]["stopped"]
    assert "Use a key of the project that submitted it" in stopped["message"]
    assert (sizes(server), len(records("run"))) == ([20], 1)


def test_another_base_url_never_hears_of_the_batch(provider, capsys):
    provider(batch_latency=FOREVER)
    kill_when(is_submitted, command(GPT))
    elsewhere, asked = provider(), first(0, lambda request: "batch" in request.path, None)
    intercept(elsewhere, asked)
    assert again()["complete"]
    assert (asked.seen, len(records("run"))) == ([], 1)
    assert "the base URL now points elsewhere" in capsys.readouterr().err
