"""A task's own failures against a provider that is down, in virtual time."""

import asyncio
import random
from collections import Counter

import pytest

from evalmill.errors import Fault, Halted
from evalmill.models.faults import TransientError, Unreachable, excerpt, sort_status
from evalmill.models.http import timed_out
from support.simulation import Sized, now, run_tasks, run_virtually, virtual_models


def simulate(failure, count, latency=0.2, **settings):
    """`failure` is given the task's number and the seconds since the start."""
    sent = Counter()

    async def main():
        start, models = now(), virtual_models(**settings)

        async def attempt(request):
            sent[request.task] += 1
            await asyncio.sleep(0.002)
            if trouble := failure(request.task, now() - start):
                await asyncio.sleep(settings.get("timeout", 0) if trouble.kind == "timeout" else 0)
                raise trouble
            await asyncio.sleep(latency)
            return "ok"

        return await run_tasks(models.channel("server"), attempt, count), sent, now() - start

    return run_virtually(main)


def kinds(outcomes):
    return Counter(outcome if outcome == "ok" else type(outcome).__name__ for outcome in outcomes.values())


def broken():
    return sort_status(500, "Try again.")


def refused():
    return Unreachable("unreachable", "Connection refused")


@pytest.mark.parametrize("settings", [{}, {"retries": 2}, {"retries": 0}, {"concurrency": 1}])
@pytest.mark.parametrize("bad", [{0, 1, 2}, {5, 50, 99}, set(range(0, 100, 4))])
def test_tasks_that_always_fail_are_errors_after_exactly_their_retries(bad, settings):
    outcomes, sent, seconds = simulate(lambda task, _: task in bad and broken(), 100, **settings)
    attempts = settings.get("retries", 10) + 1
    assert {task for task, outcome in outcomes.items() if isinstance(outcome, Fault)} == bad
    assert {(sent[task], outcomes[task].attempts) for task in bad} == {(attempts, attempts)}
    assert seconds < 45


@pytest.mark.parametrize("seed", range(8))
def test_a_long_block_of_such_tasks_does_not_halt_the_run(seed):
    random.seed(seed)  # The retries' jitter decides which calls are probes.
    outcomes, _, _ = simulate(lambda task, _: 50 <= task < 80 and broken(), 300, concurrency=4)
    assert kinds(outcomes) == {"ok": 270, "TransientError": 30}


@pytest.mark.parametrize("latency", [0.01, 20])
def test_a_fifth_of_requests_broken_loses_nothing(latency):
    chance = random.Random(0)
    outcomes, _, seconds = simulate(lambda *_: chance.random() < 0.2 and broken(), 2000, latency)
    assert kinds(outcomes) == {"ok": 2000}
    assert seconds < 8 + 7 * latency


@pytest.mark.parametrize("retries", [0, 10])
@pytest.mark.parametrize("trouble", [broken, refused, lambda: timed_out(2)])
@pytest.mark.parametrize("concurrency", [1, 32])
def test_an_outage_is_waited_out_with_few_requests(trouble, retries, concurrency):
    during = []

    def failure(task, at):
        if 2 < at < 90:
            during.append(task)
            return trouble()
        return None

    outcomes, _, _ = simulate(failure, 1000, retries=retries, concurrency=concurrency, timeout=2)
    # One at a time, a silent server shows no pattern before the first tasks have used up their tries.
    may_lose = 16 if concurrency == 1 and trouble().kind == "timeout" else 0
    assert kinds(outcomes)["ok"] >= 1000 - may_lose
    assert len(during) < 150


def test_a_long_outage_halts_after_the_stated_time_with_no_task_in_error():
    outcomes, sent, seconds = simulate(lambda _, at: at > 1 and broken(), 5000, concurrency=16, max_outage=45)
    assert set(kinds(outcomes)) == {"ok", "Halted"}
    assert outcomes[4999].kind == "outage"
    assert 45 < seconds < 52
    assert sent.total() < 250


@pytest.mark.parametrize("count", [1, 1000])
def test_an_endpoint_that_never_answered_halts_sooner(count):
    outcomes, sent, seconds = simulate(lambda *_: refused(), count)
    assert {outcome.kind for outcome in outcomes.values()} == {"unreachable"}
    assert kinds(outcomes) == {"Halted": count}
    assert seconds < 15
    assert sent.total() < 20


def test_an_absurd_figure_in_a_refusal_is_still_a_refusal():
    assert sort_status(429, f"Limit {'9' * 5000} Requested 1").kind == "rate_limit"


def test_a_key_split_by_unprintable_characters_is_masked():
    assert "12345678" not in excerpt(
        "no key sk-abc-12345678".encode("utf-16-le").decode(), ["sk-abc-12345678"]
    )


def test_a_request_that_times_out_is_sent_only_three_times():
    outcomes, sent, _ = simulate(lambda task, _: task == 3 and timed_out(2), 10, timeout=2)
    assert (outcomes[3].kind, sent[3]) == ("timeout", 3)


def test_a_provider_that_rejects_everything_is_not_sent_the_whole_dataset():
    outcomes, sent, _ = simulate(lambda *_: sort_status(400, "Unknown parameter: 'temprature'."), 1000)
    assert "temprature" in outcomes[999].message
    assert isinstance(outcomes[999], Halted)
    assert sent.total() < 70


@pytest.mark.parametrize(
    ("trouble", "attempts"),
    [
        (broken, 1),
        (lambda: timed_out(1), 1),
        (lambda: TransientError("connection", "Reset"), 1),
        (refused, 2),
        (lambda: sort_status(429, ""), 2),
        (lambda: sort_status(503, ""), 2),
    ],
)
def test_a_request_with_side_effects_is_resent_only_if_it_cannot_have_been_carried_out(trouble, attempts):
    request = Sized()
    request.resend = False

    async def attempt(request):
        if request.attempts == 1:
            raise trouble()

    async def main():
        return await asyncio.gather(
            virtual_models().channel("agent").run(attempt, request), return_exceptions=True
        )

    (outcome,) = run_virtually(main)
    assert (request.attempts, isinstance(outcome, Fault)) == (attempts, attempts == 1)


def test_a_halt_frees_waiting_calls_at_once_and_lets_calls_in_flight_land():
    async def attempt(request):
        if request.tokens == 0:
            raise broken()
        await asyncio.sleep(60)
        return "landed"

    async def main():
        models, ended = virtual_models(concurrency=2, retries=99), {}

        async def call(name, tokens):
            try:
                outcome = await models.channel("server").run(attempt, Sized(tokens))
            except Halted as halted:
                outcome = halted.message
            ended[name] = (outcome, round(now() - start))

        start = now()
        calls = [asyncio.create_task(call("retrying", 0)), asyncio.create_task(call("flying", 1))]
        await asyncio.sleep(9)
        calls += [asyncio.create_task(call(name, 1)) for name in ("second", "queued")]
        await asyncio.sleep(0.01)
        models.halt("interrupted", "First.")
        models.halt("budget", "Second.")
        await asyncio.gather(*calls, call("new", 1))
        return ended

    assert run_virtually(main) == {
        "flying": ("landed", 60),
        "second": ("landed", 69),
        **dict.fromkeys(("retrying", "queued", "new"), ("First.", 9)),
    }


@pytest.mark.parametrize("settings", [{"concurrency": 2}, {"rpm": 600}, {"tpm": 60_000}, {}])
def test_cancelled_calls_leave_no_place_taken(settings):
    chance = random.Random(0)

    async def attempt(request):
        await asyncio.sleep(0.1)
        if chance.random() < 0.3:
            raise broken()

    async def main():
        channel = virtual_models(**settings).channel("server")
        calls = [asyncio.create_task(channel.run(attempt, Sized())) for _ in range(200)]
        for call in chance.sample(calls, 150):
            await asyncio.sleep(chance.choice([0, 0.1]))
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        return channel.pacer.in_flight

    assert run_virtually(main) == 0
