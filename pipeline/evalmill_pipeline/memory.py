"""A bound on the bytes of the items that are anywhere in a pipeline."""

import asyncio
from collections.abc import Callable
from time import perf_counter
from typing import Any


class MemoryLimit:
    """Holds a source back while the items taken from it add up to `most` bytes. One item always fits."""

    def __init__(self, most: int, size_of: Callable[[Any], int]) -> None:
        self.most = most
        self.growth = 0.0
        """The bytes that each item is expected to gain on its way."""
        self.waited_s = 0.0
        self._size_of = size_of
        self._sizes: dict[int, int] = {}
        self._held = 0
        self._has_room = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return self._held + self.growth * len(self._sizes) >= self.most

    def size(self, item: Any) -> int:
        return self._sizes[id(item)]

    def take(self, item: Any) -> None:
        size = self._sizes[id(item)] = self._size_of(item)
        self._held += size

    def release(self, item: Any) -> None:
        self._held -= self._sizes.pop(id(item))
        self._has_room.set()

    async def wait_for_room(self) -> None:
        started = perf_counter()
        while self.is_full:
            self._has_room.clear()
            await self._has_room.wait()
        self.waited_s += perf_counter() - started
