"""Serving the stand-in from a thread."""

import socket
import sys
import threading
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self

from evalmill.standin.exchange import KEY, Json, Script
from evalmill.standin.options import StandInOptions

if TYPE_CHECKING:
    import asyncio


class StandIn:
    """A stand-in provider on loopback, served while the `with` block lasts.

    `script` runs in the server's thread. If it raises, the block's end raises the same exception.
    """

    def __init__(self, *, script: Script | None = None, **options: Any) -> None:
        from evalmill.standin.provider import SimulatedProvider

        self._options = StandInOptions(**options)
        self.provider = SimulatedProvider(self._options, script)
        self.batches = self.provider.batches

    def __enter__(self) -> Self:
        if sys.platform == "win32":
            from asyncio import new_event_loop
        else:
            from uvloop import new_event_loop

        listener = socket.create_server(("127.0.0.1", self._options.port), backlog=8192)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._loop = new_event_loop()
        self._stop = self._loop.create_future()
        self._thread = threading.Thread(target=self._run, args=(listener,), name="stand-in", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set_result, None)
        self._thread.join()
        if self.provider.script_error:
            raise self.provider.script_error

    @property
    def env(self) -> dict[str, str]:
        strict = self.provider.strict
        return strict.environment(self.url) if strict else environment(self.url)

    @property
    def requests(self) -> list[Json]:
        """The most recent request bodies, oldest first."""
        return list(self.provider.requests)

    def stats(self) -> dict[str, float]:
        return self.provider.stats()

    def age_cache(self, seconds: float) -> None:
        """Make every cached prompt this much older."""
        self.provider.cache.skipped += seconds

    def _run(self, listener: socket.socket) -> None:
        with closing(self._loop):
            self._loop.run_until_complete(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        from evalmill.standin.connection import HttpConnection

        transports: set[asyncio.Transport] = set()
        server = await self._loop.create_server(
            lambda: HttpConnection(self.provider.handle, transports), sock=listener, backlog=8192
        )
        await self._stop
        server.close()
        for transport in list(transports):
            transport.abort()


def environment(url: str) -> dict[str, str]:
    """Variables that point OpenAI's and Anthropic's clients at a stand-in."""
    return {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": KEY,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
    }
