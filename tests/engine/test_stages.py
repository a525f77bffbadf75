import itertools

import anyio
import pytest

from evalmill_pipeline.stages import Pipeline, Stage

pytestmark = pytest.mark.anyio


async def passing(item):
    return item


def collecting(found):
    async def collect(item):
        found.append(item)

    return Stage("collect", collect)


async def test_each_item_passes_each_stage_once():
    async def double(item):
        await anyio.sleep(0.001 * (item % 3))
        return 2 * item

    found = []
    await Pipeline(range(500), [Stage("double", double, 20), Stage("pass", passing), collecting(found)]).run()
    assert sorted(found) == list(range(0, 1000, 2))


async def test_an_empty_source_ends_every_stage():
    pipeline = Pipeline([], [Stage("a", passing, 5), Stage("b", passing, lambda: 5)])
    await pipeline.run()
    assert [stage.done for stage in pipeline.stats()] == [0, 0]


async def test_a_slow_stage_holds_the_source_back():
    taken, ahead = itertools.count(1), []

    def source():
        for _ in range(300):
            ahead.append(next(taken) - pipeline.stats()[1].done)
            yield 1

    async def slow(item):
        await anyio.sleep(0.001)

    pipeline = Pipeline(
        source(), [Stage("fast", passing, 2, queue_size=4), Stage("slow", slow, 3, queue_size=4)]
    )
    await pipeline.run()
    fast, slow_stats = pipeline.stats()
    assert max(ahead) <= 1 + 4 + 2 + 4 + 3
    assert slow_stats.peak == 3
    assert fast.blocked_s > fast.busy_s
    assert slow_stats.busy_s >= 0.3


async def test_concurrency_follows_its_function_both_ways():
    limit, release, seen = 2, anyio.Event(), []

    async def held(item):
        await release.wait()
        await anyio.sleep(0.002)
        seen.append(pipeline.stats()[0].active)

    pipeline = Pipeline(range(400), [Stage("held", held, lambda: limit)])
    async with anyio.create_task_group() as group:
        group.start_soon(pipeline.run)
        for limit in (2, 30):
            while pipeline.stats()[0].active != limit:
                await anyio.sleep(0.005)
        limit = 4
        await anyio.sleep(0.1)
        release.set()
    assert max(seen) == 30
    assert max(seen[-100:]) <= 4


async def test_draining_finishes_what_was_taken():
    found, taken = [], []

    def endless():
        for item in itertools.count():
            taken.append(item)
            yield item

    async def stop_at_ten(item):
        if item == 10:
            pipeline.drain()
        return item

    pipeline = Pipeline(endless(), [Stage("stop", stop_at_ten), collecting(found)])
    await pipeline.run()
    assert found == taken


async def test_cancelling_reaches_work_under_way():
    cleaned_up = []

    async def stuck(item):
        try:
            await anyio.sleep_forever()
        finally:
            cleaned_up.append(item)

    with anyio.move_on_after(0.2):
        await Pipeline(itertools.count(), [Stage("stuck", stuck, 3)]).run()
    assert sorted(cleaned_up) == [0, 1, 2]


async def test_a_stage_that_raises_ends_the_run():
    async def broken(item):
        raise KeyError(item)

    with pytest.RaisesGroup(KeyError, flatten_subgroups=True):
        await Pipeline(itertools.count(), [Stage("pass", passing), Stage("broken", broken)]).run()


async def test_instant_stages_keep_their_order_and_counts_on_their_neighbours_workers():
    async def odd_only(item):
        return item if item % 2 else None

    async def slow(item):
        await anyio.sleep(0.001)
        return -item

    found = []
    last = collecting(found)
    last.is_inline = True
    pipeline = Pipeline(range(100), [Stage("odd", odd_only, is_inline=True), Stage("slow", slow, 5), last])
    await pipeline.run()
    assert sorted(found) == list(range(-99, 0, 2))
    assert [(stage.done, stage.peak) for stage in pipeline.stats()] == [(100, 1), (50, 5), (50, 1)]
