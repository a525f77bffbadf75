"""The priority queue that the pacer, the budget and the batch gate share."""

import asyncio

from evalmill_pipeline.ratelimit.waiting import WaitQueue


class Room:
    """Lets in as many tasks as `free` says."""

    def __init__(self):
        self.free, self.entered = 0, []
        self.queue = WaitQueue(self.serve, lambda _: self.add(1))

    def add(self, places):
        self.free += places
        self.serve()

    def serve(self):
        while self.free and self.queue.first():
            self.free -= 1
            self.entered.append(self.queue.release())

    async def join(self, *waits):
        tasks = [asyncio.create_task(self.queue.wait(*wait)) for wait in waits]
        await asyncio.sleep(0)
        return tasks


def test_tasks_go_by_rank_and_then_by_age():
    async def main():
        room = Room()
        kept = room.queue.next_place()
        tasks = await room.join(("old", 1), ("young", 1), ("urgent", 0), ("returning", 1, kept))
        room.add(4)
        await asyncio.gather(*tasks)
        return room.entered

    assert asyncio.run(main()) == ["urgent", "returning", "old", "young"]


def test_a_cancelled_task_passes_its_place_on_whether_or_not_it_was_released():
    async def main():
        room = Room()
        waiting, released, last = await room.join(("waiting", 0), ("released", 0), ("last", 0))
        waiting.cancel()
        room.add(1)
        released.cancel()
        await last
        return room.entered, room.free

    assert asyncio.run(main()) == (["released", "last"], 0)


def test_closing_gives_each_waiter_and_each_latecomer_its_own_error():
    async def main():
        room = Room()
        tasks = await room.join(("first", 0), ("second", 0))
        room.queue.close(LookupError)
        return await asyncio.gather(*tasks, room.queue.wait("late", 0), return_exceptions=True)

    errors = asyncio.run(main())
    assert [type(error) for error in set(errors)] == [LookupError] * 3
