"""Anthropic's quotas count the tokens that a reply really has, and no input that was read from the cache."""

import asyncio
import random

import pytest

from evalmill.models.faults import sort_status
from evalmill.models.tokens import Chat, TokenEstimator
from evalmill.records import Usage
from support.simulation import Bucket, now, run_tasks, run_virtually, virtual_models

PER_MINUTE = 60_000
PIECES = 4


def run(quota, usages, *, burst, latency, is_streamed=False):
    """The share of the quota used until the last call went, the share of calls refused, and the bottleneck."""
    admitted, refused, estimator = [], [], TokenEstimator()
    payload = {
        "messages": [{"role": "user", "content": "abc " * usages[0].input_tokens}],
        "max_tokens": 32_000,
    }

    async def main():
        bucket, models = Bucket(PER_MINUTE, burst), virtual_models()
        models.expected_calls, channel = len(usages), models.channel("claude")

        def headers():
            bucket.wait_for(0)
            fields = {"limit": PER_MINUTE, "remaining": max(0, int(bucket.level))}
            return {f"anthropic-ratelimit-{quota}-tokens-{name}": str(it) for name, it in fields.items()}

        async def attempt(chat):
            usage = chat.expected
            read = usage.input_tokens - (usage.cached_tokens or 0) if quota == "input" else 0
            written = usage.output_tokens if quota == "output" else 0
            await asyncio.sleep(0.01)
            if wait := bucket.wait_for(max(1, read)):
                refused.append(now())
                raise sort_status(429, "Rate limit reached.", headers() | {"retry-after": str(int(wait) + 1)})
            admitted.append((now(), read + written))
            bucket.level -= read
            at_start = headers()
            for _ in range(PIECES):
                await asyncio.sleep(latency / PIECES)
                bucket.wait_for(0)
                bucket.level = max(-PER_MINUTE, bucket.level - written / PIECES)
            chat.headers, chat.usage = at_start if is_streamed or read else headers(), usage
            estimator.learn(chat.guess, usage)

        class Caller:
            width = channel.width

            @staticmethod
            async def run(attempt, request):
                chat = Chat(payload, b"", "agent", estimator)
                chat.expected = usages[request.task]
                await channel.run(attempt, chat)

        async with models:
            assert set((await run_tasks(Caller, attempt, len(usages))).values()) == {None}
        return models.bottleneck()

    bottleneck = run_virtually(main)
    allowed = PER_MINUTE / 60 * (admitted[-1][0] - admitted[0][0] + burst)
    return sum(tokens for _, tokens in admitted) / allowed, len(refused) / len(usages), bottleneck


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("longest", "burst", "latency"),
    [
        (100, 60, 5),
        (100, 1, 0.2),
        (400, 60, 0.2),
        (400, 60, 20),
        (400, 10, 2),
        (1500, 60, 0.2),
        (1500, 10, 2),
    ],
)
def test_the_output_quota_is_filled_whatever_max_tokens_is(longest, burst, latency, is_streamed):
    chance, count = random.Random(0), max(500, 300_000 // longest)
    usages = [Usage(20, chance.randint(longest // 4, longest)) for _ in range(count)]
    used, refused, _ = run("output", usages, burst=burst, latency=latency, is_streamed=is_streamed)
    assert used > 0.93
    assert refused < 0.02


def test_the_advice_for_an_output_quota_does_not_name_max_tokens():
    _, _, (limit, advice) = run("output", [Usage(20, 500)] * 300, burst=10, latency=1)
    assert limit == "claude quota of 60,000 output tokens a minute"
    assert "max-tokens" not in advice


@pytest.mark.parametrize("burst", [1, 60])
def test_input_read_from_the_cache_takes_none_of_the_quota(burst):
    usages = [Usage(4000, 5, cache_write_tokens=3800)] + [Usage(4000, 5, cached_tokens=3800)] * 900
    used, refused, _ = run("input", usages, burst=burst, latency=1)
    assert used > 0.93
    assert refused < 0.02
