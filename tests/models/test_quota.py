"""Pacing against simulated providers, in virtual time."""

import asyncio
import random
from email.utils import formatdate
from time import time

import pytest

from evalmill.errors import Halted
from evalmill.models.faults import sort_status
from support.simulation import (
    Server,
    Sized,
    finish_tasks,
    keep_busy,
    now,
    run_tasks,
    run_virtually,
    virtual_models,
)


def simulate(server, seconds, size=lambda: 100, **settings):
    async def main():
        async with virtual_models(**settings) as models:
            return await keep_busy(models, server, seconds, size), models.bottleneck()

    return run_virtually(main)


def long_enough(per_minute):
    """Where requests are few, one refusal would be a large share of a minute's."""
    return max(60, 300 / per_minute * 60)


@pytest.mark.parametrize("latency", [0.05, 20])
@pytest.mark.parametrize("burst", [1, 60])
@pytest.mark.parametrize("rpm", [60, 90, 600])
@pytest.mark.parametrize(("headers", "least", "most"), [("openai", 0.95, 0.01), (None, 0.85, 0.05)])
def test_a_request_quota_is_filled_and_not_overrun(headers, least, most, rpm, burst, latency):
    server = Server(rpm=rpm, burst=burst, latency=latency, headers=headers)
    used, _ = simulate(server, long_enough(rpm))
    assert used >= least
    assert server.share_refused < most


@pytest.mark.parametrize("latency", [0.05, 5])
@pytest.mark.parametrize("burst", [1, 60])
@pytest.mark.parametrize(
    ("headers", "least", "most"), [("openai", 0.95, 0.01), ("anthropic", 0.95, 0.01), (None, 0.8, 0.05)]
)
def test_a_token_quota_is_filled_by_requests_of_mixed_sizes(headers, least, most, burst, latency):
    server, sizes = Server(tpm=60_000, burst=burst, latency=latency, headers=headers), random.Random(0)
    used, _ = simulate(server, 120, lambda: sizes.randint(20, 400))
    assert used >= least
    assert server.share_refused < most


@pytest.mark.parametrize(("burst", "latency"), [(1, 0.05), (1, 20), (60, 2)])
@pytest.mark.parametrize(
    ("headers", "least", "most"), [("openai", 0.94, 0.01), ("retry-after", 0.85, 0.05), (None, 0.85, 0.05)]
)
def test_a_distant_server_with_a_jittery_round_trip_is_followed(headers, least, most, burst, latency):
    server = Server(rpm=600, burst=burst, latency=latency, headers=headers, distance=0.07, lag=0.03)

    async def main():
        # Finding the limit costs a round trip's worth of requests, once.
        asyncio.get_running_loop().call_later(10, setattr, server, "refused", 0)
        return await keep_busy(virtual_models(), server, 60)

    assert run_virtually(main) >= least
    assert server.share_refused < most


def test_requests_still_to_be_refused_are_not_taken_for_admitted():
    server = Server(rpm=600, latency=20, headers=None, distance=0.07, lag=0.03)
    simulate(server, 20)
    assert server.refused < 50


@pytest.mark.parametrize(("tasks", "seconds"), [(20, 0.4), (100, 2.6), (500, 3)])
def test_the_cautious_start_costs_a_short_run_little(tasks, seconds):
    server = Server(latency=1, spread=0)
    finish_tasks(server, tasks)
    assert server.admitted[-1][0] - server.admitted[0][0] < seconds


def test_a_given_concurrency_is_in_flight_from_the_start():
    server = Server(latency=1)
    simulate(server, 0.1, concurrency=1024)
    assert server.peak == 1024


@pytest.mark.parametrize(
    ("limits", "tasks", "least", "most"),
    [
        ({"rpm": 60, "latency": 1}, 61, 0.95, 0.01),
        ({"rpm": 600, "latency": 1}, 610, 0.985, 0.01),
        ({"rpm": 600, "burst": 60, "latency": 1, "lag": 0.3, "headers": "anthropic"}, 1200, 0.95, 0.01),
        ({"rpm": 60, "burst": 60, "headers": None, "seed": 4}, 120, 0.85, 0.05),
        ({"slots": 4, "latency": 5}, 46, 0.85, 0.05),
        *(
            pytest.param(limits | {"rpm": 30_000, "latency": 20}, 30_500, 0.95, 0.01, marks=pytest.mark.heavy)
            for limits in ({}, {"headers": None, "spread": 0})
        ),
    ],
)
def test_a_whole_run_of_one_minute_meets_the_targets(limits, tasks, least, most):
    server = Server(**limits)
    assert finish_tasks(server, tasks) >= least
    assert server.share_refused < most


@pytest.mark.heavy
@pytest.mark.parametrize(("burst", "latency"), [(1, 0.05), (60, 0.05), (1, 20)])
@pytest.mark.parametrize(("headers", "least", "most"), [("openai", 0.95, 0.01), (None, 0.85, 0.05)])
def test_a_large_quota_is_filled(headers, least, most, burst, latency):
    server = Server(rpm=30_000, burst=burst, latency=latency, headers=headers)
    used, _ = simulate(server, 60 if latency < 1 else 200)
    assert used >= least
    assert server.share_refused < most


@pytest.mark.parametrize(
    ("slots", "latency", "seconds"), [(1, 0.05, 60), (8, 0.05, 20), (2, 1, 120), (8, 1, 60), (64, 20, 120)]
)
def test_slots_are_kept_busy(slots, latency, seconds):
    server = Server(slots=slots, latency=latency)
    used, bottleneck = simulate(server, seconds)
    assert used >= 0.85
    assert server.share_refused < 0.05
    assert "calls in flight" in bottleneck[0]


@pytest.mark.parametrize("seed", range(3))
def test_slots_are_not_taken_for_a_rate_on_a_busy_machine(seed):
    server = Server(slots=16, latency=1, lag=0.03, seed=seed)
    used, _ = simulate(server, 60)
    assert used >= 0.85
    assert server.share_refused < 0.05


def test_the_bottleneck_names_the_quota():
    _, bottleneck = simulate(Server(rpm=6000, tpm=30_000), 20)
    assert bottleneck[0] == "server quota of 30,000 tokens a minute"


def test_requests_larger_than_the_bucket_are_paced_by_their_debt():
    server = Server(tpm=60_000, latency=0.2)
    used, _ = simulate(server, 300, lambda: 4096)
    assert (used >= 0.95, server.refused) == (True, 0)


@pytest.mark.parametrize("headers", ["openai", None])
def test_two_runs_share_one_account(headers):
    server = Server(rpm=1200, latency=0.5, burst=10, headers=headers)

    async def main():
        return await asyncio.gather(*(keep_busy(virtual_models(), server, 120) for _ in range(2)))

    assert min(run_virtually(main)) > 0.85
    assert server.share_refused < 0.1


@pytest.mark.parametrize("headers", ["openai", None])
@pytest.mark.parametrize("factor", [0.2, 5])
def test_a_quota_that_changes_is_followed(headers, factor):
    server = Server(rpm=600, latency=0.3, headers=headers)

    async def main():
        models = virtual_models()
        await keep_busy(models, server, 30)
        server.rpm, server.buckets = 600 * factor, None
        await keep_busy(models, server, 40)
        server.refused, server.admitted = 0, []
        return await keep_busy(models, server, 60)

    assert run_virtually(main) > 0.85
    assert server.share_refused < 0.05


def test_a_limit_in_flight_is_found_and_then_outgrown_despite_long_waits():
    server = Server(slots=8, latency=5, refusal_headers={"retry-after": "89"})

    async def main():
        models = virtual_models(concurrency=64)
        await keep_busy(models, server, 600)
        found = models.channel("server").pacer.discovery.slots
        server.slots = 32
        await keep_busy(models, server, 1500)
        return found

    assert 7 <= run_virtually(main) <= 9
    assert server.peak == 32


@pytest.mark.parametrize("rpm", [0.5, 60, 1200])
def test_no_minute_holds_more_than_rpm_retries_included(rpm):
    sent, faults = [], random.Random(0)

    async def attempt(request):
        sent.append(now())
        await asyncio.sleep(0.2)
        if faults.random() < 0.1:
            raise sort_status(500, "")
        return request

    async def main():
        return await run_tasks(virtual_models(rpm=rpm).channel("server"), attempt, max(3, int(rpm * 1.5)))

    requests = run_virtually(main).values()
    most = max(1, int(rpm))
    assert all(later - earlier > 60 for earlier, later in zip(sent, sent[most:], strict=False))
    assert sent[-1] - sent[0] < 1.05 * 60 * len(sent) / rpm
    assert all(request.latency == pytest.approx(0.2, abs=0.001) for request in requests)


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        (lambda: {"retry-after": "2"}, 2),
        (lambda: {"retry-after": "10.5"}, 10.5),
        (lambda: {"retry-after-ms": "30000", "retry-after": "1"}, 30),
        (lambda: {"retry-after": formatdate(time() + 31, usegmt=True)}, 29),
        (lambda: {"retry-after": formatdate(1030, usegmt=True), "date": formatdate(1000, usegmt=True)}, 30),
    ],
)
@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_holds_every_caller(status, header, seconds):
    sent = []

    async def attempt(request):
        sent.append(now())
        if len(sent) == 10:
            raise sort_status(status, "", header())
        await asyncio.sleep(0.1)

    async def main():
        return await run_tasks(virtual_models(concurrency=4).channel("server"), attempt, 40)

    assert set(run_virtually(main).values()) == {None}
    after = [at - sent[9] for at in sent if at > sent[9] + 0.001]
    assert seconds <= after[0] < seconds + 3
    assert after[-1] < seconds + 20


def test_throttling_uses_up_no_retries():
    async def attempt(request):
        if request.attempts <= 5:
            raise sort_status(429, "", {"retry-after-ms": "50"})
        return request.attempts

    async def main():
        return await run_tasks(virtual_models(retries=0).channel("server"), attempt, 10)

    assert set(run_virtually(main).values()) == {6}


@pytest.mark.parametrize("refusals", [1, 6])
def test_refusals_before_any_answer_leave_no_slow_pace_behind(refusals):
    sent = []

    async def attempt(request):
        sent.append(now())
        await asyncio.sleep(0.002)
        if len(sent) <= refusals:
            raise sort_status(429, "")

    async def main():
        await run_tasks(virtual_models().channel("server"), attempt, 200)

    run_virtually(main)
    assert sent[-1] - sent[refusals] < 5


def test_refusals_at_random_do_not_bring_the_pace_to_a_crawl():
    chance = random.Random(0)

    async def attempt(request):
        await asyncio.sleep(0.002)
        if chance.random() < 0.2:
            raise sort_status(429, "")
        await asyncio.sleep(0.05)

    async def main():
        start = now()
        await run_tasks(virtual_models().channel("server"), attempt, 2000)
        return now() - start

    assert run_virtually(main) < 90


@pytest.mark.parametrize(("headers", "seconds"), [({}, 120), ({"retry-after": "3600"}, 0)])
def test_endless_throttling_halts_the_run(headers, seconds):
    async def attempt(request):
        await asyncio.sleep(0.01)
        raise sort_status(429, "Slow down.", headers)

    async def main():
        start = now()
        return await run_tasks(virtual_models().channel("server"), attempt, 50), now() - start

    outcomes, took = run_virtually(main)
    assert all(isinstance(outcome, Halted) and outcome.kind == "rate_limit" for outcome in outcomes.values())
    assert seconds <= took < seconds + 20


def test_a_large_request_is_not_starved_and_judges_go_first():
    server, done = Server(tpm=6000, burst=10), []

    async def main():
        channel = virtual_models().channel("server")

        async def call(name, request):
            await channel.run(server.attempt, request)
            done.append(name)

        await call("first", Sized(1000))
        calls = [("small", Sized(50)) for _ in range(5)] + [("large", Sized(900))]
        calls += [("small", Sized(50)) for _ in range(50)] + [("judge", Sized(50, "judge"))]
        await asyncio.gather(*(call(*each) for each in calls))

    run_virtually(main)
    assert done.index("judge") <= 2
    assert done.index("large") <= 9


@pytest.mark.parametrize(
    ("workers", "seconds", "spread"), [(1, 1, 0), (4, 0.5, 0.5), (32, 2, 0.5), (200, 1, 0)]
)
def test_a_server_that_queues_is_kept_busy_with_a_short_queue(workers, seconds, spread):
    server, latencies = Server(slots=workers + 1, latency=seconds, spread=spread), []

    async def main():
        queue, serve = asyncio.Semaphore(workers), server.attempt

        async def attempt(request):
            start = now()
            async with queue:
                await serve(request)
            latencies.append(now() - start)

        server.attempt = attempt
        return await keep_busy(virtual_models(), server, {1: 500, 200: 40}.get(workers, 200))

    assert run_virtually(main) * (workers + 1) / workers > 0.9
    late = latencies[len(latencies) * 2 // 3 :]
    assert sum(late) / len(late) < 5 * seconds


@pytest.mark.parametrize("spread", [0, 0.5])
def test_with_no_limit_at_all_calls_in_flight_rise_fast(spread):
    server = Server(latency=1, spread=spread)
    simulate(server, 4)
    assert server.peak > 500


def test_a_judge_whose_every_request_is_bad_halts_the_run_though_its_model_answers_the_agent():
    async def attempt(request):
        if request.role == "judge":
            raise sort_status(400, "That makes no sense.")

    async def main():
        channel = virtual_models().channel("server")
        await channel.run(attempt, Sized())
        calls = [channel.run(attempt, Sized(role="judge")) for _ in range(60)]
        return await asyncio.gather(*calls, return_exceptions=True)

    last = run_virtually(main)[-1]
    assert (type(last), last.kind) == (Halted, "bad_request")
