"""Telling a server that queues from work that gets slower, in virtual time."""

import asyncio
import random
from dataclasses import dataclass

import pytest

from support.simulation import Server, now, run_tasks, run_virtually, virtual_models


@dataclass
class Outcome:
    seconds: float
    latencies: list
    bottleneck: str


def run(work, slots=None, server=None):
    """Make one call for each number of seconds in `work`. Beyond `slots` at once, the server queues them."""
    server, latencies = server or Server(latency=0), []

    async def main():
        models, queue, start = virtual_models(), asyncio.Semaphore(slots or len(work)), now()
        models.expected_calls = len(work)

        async def attempt(request):
            sent = now()
            await server.attempt(request)
            async with queue:
                await asyncio.sleep(work[request.task])
            latencies.append(now() - sent)

        async with models:
            await run_tasks(models.channel("server"), attempt, len(work))
        return Outcome(now() - start, latencies, (models.bottleneck() or [""])[0])

    return run_virtually(main)


def linear(count, first, last):
    return [first + (last - first) * at / count for at in range(count)]


def geometric(count, first, last):
    return [first * (last / first) ** (at / count) for at in range(count)]


def shuffled(work):
    return random.Random(0).sample(work, len(work))


def noisy(work, sigma):
    chance = random.Random(0)
    return [seconds * chance.lognormvariate(0, sigma) for seconds in work]


@pytest.mark.parametrize("rpm", [0, 10_000])
@pytest.mark.parametrize(
    "work",
    [
        linear(3000, 0.3, 10),
        linear(1000, 0.1, 10),
        linear(300, 0.1, 10),
        linear(100, 0.5, 10),
        geometric(2000, 0.1, 10),
        geometric(500, 0.02, 2),
        noisy(linear(2000, 0.3, 10), 0.1),
        sorted([0.5, 1, 2, 4, 8] * 600),
        sorted([0.01, 3] * 1000),
    ],
)
def test_cases_sorted_from_quick_to_slow_take_about_as_long_as_shuffled(work, rpm):
    ordered, mixed = (run(each, server=Server(rpm=rpm, latency=0)) for each in (work, shuffled(work)))
    assert ordered.seconds < 1.5 * mixed.seconds
    assert "capacity" not in ordered.bottleneck


@pytest.mark.parametrize("work", [linear(600, 0.2, 20), geometric(600, 0.2, 20), linear(600, 20, 0.2)])
def test_a_stated_quota_stays_full_while_reply_times_drift(work):
    run(work, server=(server := Server(rpm=600, latency=0)))
    assert server.used(server.admitted[0][0], server.admitted[-1][0]) > 0.95
    assert server.share_refused < 0.01


@pytest.mark.parametrize("slots", [1, 4, 16])
@pytest.mark.parametrize(
    "work", [[1] * 1500, noisy([1] * 1500, 0.5), linear(1500, 0.3, 10), shuffled(geometric(1500, 0.05, 5))]
)
def test_a_server_with_few_slots_is_found_whatever_the_work(work, slots):
    outcome = run(work, slots)
    assert sum(work) / slots / outcome.seconds > 0.93
    assert sum(outcome.latencies[750:]) < (8 if slots == 1 else 5) * sum(work[750:])


def test_a_server_that_queues_is_named_as_the_bottleneck():
    assert run([1] * 600, 4).bottleneck == "server capacity"


def test_calls_that_hang_do_not_stall_the_search_for_a_queue():
    work = [300 if at % 5 == 4 and at < 60 else seconds for at, seconds in enumerate(linear(1000, 0.1, 10))]
    assert run(work).seconds < 310
