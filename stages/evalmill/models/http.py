"""The run's one HTTP pool, with a deadline and a size limit on every reply."""

import asyncio
import sys
import threading
import types
from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta

from pyreqwest.client import Client, ClientBuilder
from pyreqwest.exceptions import BuilderError, PyreqwestError
from pyreqwest.http import Url
from pyreqwest.response import Response

from evalmill._version import __version__
from evalmill.errors import Fault, Halted, TaskError
from evalmill.models.faults import TransientError, Unreachable, excerpt, sort_model_status

MAX_REPLY_BYTES = 32 << 20
_CONNECT_SECONDS = 10
_LEAVING_MS = 500
_WANTED_FILES = 65_536
_OTHER_FILES = 32
_LONGEST_TIMEOUT = 86400 * 365


class Http:
    """A connection pool. It follows no redirect, so a key goes only to the address that it was given for."""

    def __init__(self, timeout: float) -> None:
        self.timeout = min(timeout, _LONGEST_TIMEOUT)
        self._client: Client | None = None
        self._others = _native_threads()

    @property
    def client(self) -> Client:
        """The pool itself, for streamed replies. Pass its errors through `classify`."""
        if self._client is None:
            self._client = (
                ClientBuilder()
                .user_agent(f"evalmill/{__version__}")
                .follow_redirects(False)
                .timeout(timedelta(seconds=self.timeout))
                .connect_timeout(timedelta(seconds=min(_CONNECT_SECONDS, self.timeout * 0.9)))
                .build()
            )
        return self._client

    async def send(
        self, method: str, url: Url | str, headers: Mapping[str, str], body: bytes | None = None
    ) -> tuple[Response, bytes]:
        """The response, whatever its status, and its whole body."""
        # Each call into the client lets go of the GIL, which wakes its thread at a cost above the call's own.
        # With a turn of the loop before and after, such calls come in bursts, and a burst wakes it once.
        await _next_turn()
        try:
            request = self.client.request(method, url).headers(headers)
            if body is not None:
                request = request.body_bytes(body)
            async with request.build_streamed() as response:
                content = await response.body_reader.read(MAX_REPLY_BYTES + 1)
        except PyreqwestError as error:
            raise self.classify(error) from None
        data = content.to_bytes() if content else b""
        await _next_turn()
        if len(data) > MAX_REPLY_BYTES:
            raise oversized()
        return response, data

    def classify(self, error: PyreqwestError) -> TaskError:
        """The task error that a pyreqwest error stands for."""
        causes = getattr(error, "details", {}).get("causes")
        cause = excerpt(causes[-1]["message"] if causes else error.message)
        if isinstance(error, BuilderError):
            return Halted("bad_endpoint", f"No request can be made: {cause}")
        # pyreqwest's Connect errors also cover a server that took the request and then fell silent.
        if any("(Connect)" in each["message"] for each in causes or ()):
            return Unreachable("unreachable", f"No connection: {cause}")
        if isinstance(error, TimeoutError):
            return timed_out(self.timeout)
        return TransientError("connection", f"The connection broke: {cause}")

    async def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            await client.close()
            await _let_native_threads_leave(self._others)


@types.coroutine
def _next_turn() -> Generator[None, None, None]:
    yield


def _native_threads() -> set[int]:
    """The threads now in the interpreter that `threading` did not start."""
    return sys._current_exceptions().keys() - {thread.ident for thread in threading.enumerate()}


async def _let_native_threads_leave(others: set[int]) -> None:
    """Wait for pyreqwest's thread to leave the interpreter: inside, it would abort a process that exits."""
    for _ in range(_LEAVING_MS):
        if _native_threads() <= others:
            return
        await asyncio.sleep(0.001)


def check_status(response: Response, content: bytes, secrets: Iterable[str] = ()) -> None:
    """Raise the fault that the response stands for, unless it is a success."""
    if 200 <= response.status < 300:
        return
    text = content.decode(errors="replace")
    if 300 <= response.status < 400:
        text = f"Redirected to {response.get_header('location')}, and redirects are not followed."
    raise sort_model_status(response.status, text, response.headers, secrets)


def usable_sockets() -> int:
    """How many calls may be in flight, after raising the open-file limit as far as allowed."""
    if sys.platform == "win32":
        return _WANTED_FILES
    import resource

    soft, hard = (
        _WANTED_FILES if limit == resource.RLIM_INFINITY else min(limit, _WANTED_FILES)
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    for wanted in (hard, min(hard, 10_240)):  # macOS allows less than its hard limit says
        if wanted > soft:
            with suppress(OSError, ValueError):
                resource.setrlimit(
                    resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
                )
                soft = wanted
    return max(1, (soft - _OTHER_FILES) * 2 // 3)


def timed_out(seconds: float) -> TransientError:
    return TransientError("timeout", f"No complete reply within {seconds:g} s (--timeout).")


def oversized() -> Fault:
    return Fault("reply_too_large", f"The reply is over {MAX_REPLY_BYTES >> 20} MiB.")
