"""--max-cost, for an agent that tells what a turn cost only afterwards."""

import threading
import time

import pytest

from evalmill import Eval, resume
from support.agent_servers import Raw
from support.driving import rows, started, wait_until


def run(server, count, max_cost, **options):
    cases = [{"input": str(number), "expected": "Paris"} for number in range(count)]
    return Eval(cases, agent=server.url, checks="contains", max_cost=max_cost, **options).run("run")


@pytest.mark.parametrize(("cheap", "count"), [(0.001, 1), (0.001, 30), (0.01, 20), (0, 3)])
def test_turns_that_grow_dearer_do_not_overshoot(serve, cheap, count):
    bills = []

    def agent(request):
        bills.append(cost := cheap if int(request.body["query"]) < count else 0.1)
        time.sleep(0.02 if cost == 0.1 else 0)
        return {"output": "Paris", "cost": cost}

    assert run(serve(agent), 150, 1).exit_code == 3
    assert 0.9 <= round(sum(bills), 9) <= 1


@pytest.mark.parametrize(("max_cost", "stated", "alone"), [(1000, {}, 15), (0.5, {"max_turn_cost": 0.01}, 0)])
def test_a_generous_cap_or_a_stated_bound_lets_turns_go_together(serve, max_cost, stated, alone):
    together = threading.Barrier(8)

    def agent(request):
        if int(request.body["query"]) >= alone:
            together.wait(30)
        return {"output": "Paris", "cost": 0.01}

    assert run(serve(agent), alone + 8, max_cost, adapter_options=stated).exit_code == 0


@pytest.mark.parametrize("later", [{"output": "Paris"}, {"error": "boom"}, Raw(["{"], cut=True)])
def test_a_turn_of_unknown_cost_counts_as_the_dearest(serve, later):
    server = serve(lambda request: later if len(server.posts) > 1 else {"output": "Paris", "cost": 0.1})
    run(server, 20, 0.55)

    spend = resume("run").summary["spend"]

    assert (len(server.posts), spend["assumed_usd"]) == (5, pytest.approx(0.4))


def test_a_refused_request_counts_as_nothing(serve):
    server = serve(lambda request: Raw("No.", 400) if len(server.posts) > 1 else {"output": "a", "cost": 0.1})

    assert (run(server, 9, 0.25).summary["spend"]["assumed_usd"], len(server.posts)) == (0, 9)


def test_a_turn_that_a_kill_cut_off_counts_as_the_dearest(serve, sums):
    release = threading.Event()
    server = serve(
        lambda request: (len(server.posts) != 2 or release.wait(60)) and {"output": "a", "cost": 0.1}
    )
    with started(
        "run", sums(9), "--agent", server.url, "--check", "number", "--max-cost", "0.55", "--out", "run"
    ):
        wait_until(lambda: len(server.posts) == 2)
    release.set()

    assert (resume("run").exit_code, len(server.posts)) == (3, 5)


def test_a_cap_that_cannot_be_kept_stops_the_run_until_a_cost_is_stated(serve, evalmill):
    server = serve(lambda request: {"output": "Paris", "tokens": {"input": 9, "output": 9}})

    assert (run(server, 9, 1).exit_code, len(server.posts)) == (3, 1)
    assert "max_turn_cost=USD" in evalmill("resume", "run").stdout

    assert run(server, 9, 1, reuse=True, adapter_options={"max_turn_cost": 0}).exit_code == 0
    assert (len(rows("run")), len(server.posts)) == (9, 9)
