"""The summary's cost and the cap, held against what the server billed."""

import json
import threading
from collections import Counter
from pathlib import Path

import pytest

from evalmill import Eval, UsageError
from evalmill.standin import Response
from evalmill.store.manifest import read_manifest, write_manifest
from support.driving import rows, started, sum_cases, wait_until

MODEL = "openai/m"
PLAIN = ["--model", MODEL, "--check", "number", "--out", "run"]


def reply(tokens_in=10, tokens_out=100, reason="stop", delay=0.0):
    choice = {"message": {"role": "assistant", "content": "7"}, "finish_reason": reason}
    usage = {"prompt_tokens": tokens_in, "completion_tokens": tokens_out}
    return Response(body={"choices": [choice], "usage": usage}, delay=delay)


def run(count, price=None, **options):
    options = {"model": MODEL, "checks": ["number"], "prices": {MODEL: price} if price else {}, **options}
    return Eval(sum_cases(count), **options).run("run").summary


def failing_once(failure):
    asked = Counter()

    def script(request):
        asked[request.prompt] += 1
        return failure if asked[request.prompt] == 1 else reply()

    return script


def forget_the_count():
    """As a kill before the first flush leaves it."""
    manifest = read_manifest(Path("run"))
    manifest.spend, manifest.invocations[-1].finished_at = {}, None
    write_manifest(Path("run"), manifest)


@pytest.mark.parametrize("cap", [None, 1.0])
def test_a_broken_reply_with_usage_is_counted_once_and_durably(provider, evalmill, cap):
    provider(script=failing_once(reply(reason="error")))
    summary = run(5, "0,1000", max_tokens=100, max_cost=cap)
    spend = summary["spend"]
    assert (summary["complete"], spend["calls"], spend["assumed_usd"]) == (True, 10, 0)
    assert spend["cost_usd"] == pytest.approx(1)
    assert "10 calls, cost $1.00" in evalmill("report", "run").stdout
    forget_the_count()
    recounted = run(5, "0,1000", max_tokens=100, max_cost=cap)["spend"]
    assert recounted | {"cost_usd": spend["cost_usd"], "roles": spend["roles"]} == spend
    assert recounted["cost_usd"] is None  # What a killed process had in flight is not known.


def test_a_batchs_broken_reply_is_counted_once(provider):
    provider(script=failing_once(reply(reason="error")))
    summary = run(5, "0,2000", max_tokens=100, max_cost=1.0, batch=True)
    assert (summary["complete"], summary["spend"]["assumed_usd"]) == (True, 0)
    assert summary["spend"]["cost_usd"] == pytest.approx(1)


def test_replies_cut_off_by_the_cap_are_in_the_spend_that_its_message_gives(provider):
    server = provider(script=lambda request: reply(0, request.body["max_tokens"], "length"))
    summary = run(3, "0,100", max_cost=1)
    bill = sum(body["max_tokens"] for body in server.requests) / 10_000
    assert 0 < bill <= 1
    assert summary["spend"]["cost_usd"] == pytest.approx(bill)
    assert summary["stopped"]["message"].startswith(f"${bill:.4g} of the $1 budget is spent, and the next")


@pytest.mark.parametrize(("cap", "assumed"), [(None, 0), (5, 0.1)])
def test_a_timeout_keeps_the_total_from_being_shown_as_whole(provider, evalmill, cap, assumed):
    provider(script=failing_once(reply(delay=30)))
    spend = run(1, "0,1000", max_tokens=100, timeout=1, max_cost=cap)["spend"]
    assert (spend["calls"], spend["lost_requests"], spend["cost_usd"]) == (1, 1, None)
    assert (spend["known_cost_usd"], spend["assumed_usd"]) == pytest.approx((0.1, assumed))
    shown = evalmill("report", "run").stdout
    assert "at least $0.1000" in shown
    assert "may have been billed" in shown
    forget_the_count()
    assert run(1, "0,1000", max_tokens=100, timeout=1, max_cost=cap)["spend"] == spend


def test_an_error_status_is_not_taken_for_billed(provider):
    provider(script=failing_once(Response(500, {"error": {"message": "No."}})))
    spend = run(2, "1,1000", max_tokens=100, max_cost=1)["spend"]
    assert (spend["calls"], spend["lost_requests"], spend["assumed_usd"]) == (2, 0, 0)


def test_earlier_unpriced_calls_count_once_they_have_a_price(provider):
    server = provider(script=lambda _: reply(tokens_out=5))
    assert run(20, max_tokens=5)["spend"]["cost_usd"] is None
    for _ in range(2):
        summary = run(30, "0,10000", max_tokens=5, max_cost=1.05)
        assert (summary["stopped"]["kind"], len(server.requests)) == ("budget", 21)
        assert summary["spend"]["cost_usd"] == pytest.approx(1.05)


@pytest.mark.parametrize(("batch", "cost"), [(False, 0.1), (True, 0.05)])
def test_rows_made_from_stored_replies_show_their_cost(provider, batch, cost):
    provider(script=lambda _: reply())
    run(2, batch=batch)
    summary = run(2, "0,1000", checks=["exact"])
    assert [row["cost_usd"] for row in rows("run")] == pytest.approx([cost] * 2)
    assert summary["spend"]["cost_usd"] == pytest.approx(2 * cost)


def test_a_cap_is_refused_over_earlier_calls_that_still_have_no_price(provider):
    server = provider()
    run(2, model="openai/old")
    before = Path("run/manifest.json").read_bytes()
    with pytest.raises(UsageError, match="--price openai/old="):
        run(2, "1,1", max_cost=1)
    assert (len(server.requests), Path("run/manifest.json").read_bytes()) == (2, before)


@pytest.mark.parametrize("concurrency", [None, 16])
def test_tokens_that_a_gateway_adds_do_not_overshoot_the_cap(provider, concurrency):
    server = provider(script=lambda _: reply(3000, 1, delay=0.05))
    for _ in range(2):
        summary = run(30, "100,0", max_tokens=10, max_cost=1, concurrency=concurrency)
        assert (summary["stopped"]["kind"], len(server.requests)) == ("budget", 3)


def test_a_long_first_prompt_does_not_hide_what_a_gateway_adds(provider):
    billed = []

    def script(request):
        billed.append(3000 + len(request.prompt) // 4)
        return reply(billed[-1], 1, delay=0.05)

    provider(script=script)
    cases = [{"input": "word " * (1 if n else 1000) + str(n), "expected": "7"} for n in range(30)]
    options = {"prices": {MODEL: "100,0"}, "max_tokens": 10, "max_cost": 2, "concurrency": 16}
    Eval(cases, model=MODEL, checks=["number"], **options).run("run")
    assert 1.5 < sum(billed) / 10_000 <= 2


def test_a_first_reply_leaves_room_for_what_a_gateway_adds(provider):
    billed = []

    def script(request):
        billed.append(3000 + request.body["max_tokens"])
        return reply(3000, request.body["max_tokens"], "length")

    provider(script=script)
    run(3, "100,100", max_cost=0.7)
    assert 0 < sum(billed) <= 7000


def test_other_models_leave_room_for_what_a_gateway_adds_to_a_first_call(provider):
    billed = []

    def script(request):
        billed.append(5000 if request.model == "late" else 100)
        return reply(billed[-1], 1, delay=0.5 if request.model == "late" else 0)

    provider(script=script)
    prices = {MODEL: "100,0", "openai/late": "100,0"}
    cases = [{"input": f"Task {n}", "expected": "7"} for n in range(200)]
    options = {"prices": prices, "max_tokens": 10, "max_cost": 1, "concurrency": 200}
    Eval(cases, model=list(prices), checks=["number"], **options).run("run")
    assert 5000 < sum(billed) <= 10_000


def test_calls_in_flight_at_a_kill_count_against_the_cap(provider, evalmill, sums):
    hangs = threading.Event()
    hangs.set()
    server = provider(script=lambda _: reply(delay=60 if hangs.is_set() else 0))
    options = [sums(20), *PLAIN, "--price", f"{MODEL}=0,1000", "--max-tokens", 100, "--max-cost", 1]
    for sent in (3, 6):
        with started("run", *options, "--concurrency", 3) as process:
            wait_until(lambda sent=sent: len(server.requests) == sent)
            process.kill()
            process.wait()
    hangs.clear()
    for _ in range(2):
        summary = json.loads(evalmill("resume", "run", "--json").stdout)
        assert (len(server.requests), summary["spend"]["cost_usd"]) == (10, None)
        assert summary["spend"]["assumed_usd"] == pytest.approx(0.6)
        assert "$0.4 of the $1 budget is spent and $0.6 more" in summary["stopped"]["message"]


@pytest.mark.parametrize("first", [None, "0,1"])
def test_an_added_or_corrected_price_reaches_every_row_with_no_call(provider, first):
    server = provider(script=lambda _: reply(tokens_out=5))
    run(4, first)
    summary = run(4, "0,10000")
    assert summary["variants"][0]["cost_usd"] == summary["spend"]["cost_usd"] == pytest.approx(0.2)
    assert len(server.requests) == 4
    assert run(4, "0,10000")["invocations"][-1]["reuse"]["kept"] == 4
