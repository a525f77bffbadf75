"""The client's side of a session with an MCP server."""

import os
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import IO, Any

import anyio
import httpx2
import mcp
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from evalmill._util.hooks import describe
from evalmill._util.jsonio import encode, loads_exact
from evalmill._util.outages import tells_of_outage
from evalmill._util.redaction import redact
from evalmill.errors import Fault
from evalmill.setup.mcp.config import McpServer
from evalmill.tools.tool import ToolError, names_an_address

_START_S = 120.0
"""Enough for `npx` or `uvx` to fetch a server first."""
_PROBE_S = 10.0
_MAX_EVENT_BYTES = 1 << 26
_MAX_PAGES = 1000
_HTTP_FAILURES = ("Server returned an error response", "Not Found", "Session terminated")
"""How the client words an HTTP error whose body is not the server's own answer."""


class McpConnection:
    """A session with one server. One task owns it from open to close, and any task may call through it."""

    def __init__(self, server: McpServer) -> None:
        self.server = server
        self.has_ended = anyio.Event()
        self._is_up = anyio.Event()
        self._must_end = anyio.Event()
        self._client: mcp.Client | None = None
        self._why_down = "its connection closed"
        self._may_hang = False
        self._http_status: int | None = None

    @property
    def is_down(self) -> bool:
        return self._must_end.is_set()

    def close(self) -> None:
        self._must_end.set()

    async def own(self, starting: anyio.Semaphore) -> None:
        """Hold the session open until `close`. `starting` caps the starts, since each takes a core."""
        with tempfile.TemporaryFile() as errors:
            try:
                async with AsyncExitStack() as stack:
                    # The scope must enclose the session, which holds scopes of its own.
                    scope = stack.enter_context(anyio.CancelScope())
                    async with starting:
                        scope.deadline = anyio.current_time() + _START_S
                        client = mcp.Client(self._transport(errors), cache=None, validate_tool_results=False)
                        self._client = await stack.enter_async_context(client)
                        scope.deadline = float("inf")
                    self._is_up.set()
                    await self._must_end.wait()
                if scope.cancelled_caught:
                    self._why_down = f"it had not answered after {_START_S:g} s"
            except Exception as error:
                status = f"HTTP {self._http_status}" if self._http_status else None
                self._why_down = status or describe(error).rpartition(" (")[0] or describe(error)
            finally:
                self._why_down += _last_errors(errors)
                for event in (self._is_up, self._must_end, self.has_ended):
                    event.set()

    async def ready(self) -> mcp.Client:
        await self._is_up.wait()
        if self._client is None or self.is_down:
            raise await self._fault()
        return self._client

    async def close_if_hung(self) -> None:
        """Close a server that no longer answers after a timeout: one stuck tool may block all its calls."""
        if self._may_hang and self._client:
            with anyio.move_on_after(_PROBE_S), suppress(Exception):
                await self._client.list_tools()
                self._may_hang = False
            if self._may_hang:
                self._why_down = "it stopped answering"
                self.close()

    async def list_tools(self) -> list[Any]:
        client, tools, cursor = await self.ready(), list[Any](), None
        try:
            with anyio.fail_after(_START_S):
                for _ in range(_MAX_PAGES):
                    page = await client.list_tools(cursor=cursor)
                    tools += page.tools
                    if not (cursor := page.next_cursor):
                        return tools
            self._why_down = f"its list of tools goes on for over {_MAX_PAGES} pages"
        except Exception as error:
            self._why_down = f"asked for its tools, it gave {type(error).__name__}: {error}"
        raise await self._fault()

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        """Call a tool, once only: a dying server may have carried the call out."""
        client = await self.ready()
        try:
            result = await client.call_tool(name, arguments)
        except anyio.get_cancelled_exc_class():
            self._may_hang = True
            raise
        except (ConnectionClosedError, SessionNotFoundError) as error:
            raise await self._fault() from error
        except MCPError as error:
            if error.message not in _HTTP_FAILURES:
                raise ToolError(error.message) from None
            raise self._blamed(f"HTTP {self._http_status}") from None
        except Exception as error:
            raise self._blamed(describe(error)) from None
        texts, data = [*map(_text_of, result.content)], result.structured_content
        if data is not None and (texts or result.is_error) and not _repeats(data, texts):
            texts.append(encode(data).decode())
        told = "\n".join(texts)
        if result.is_error:
            is_outage = tells_of_outage(told) and not names_an_address(arguments)
            raise self._blamed(told) if is_outage else ToolError(told)
        return told if result.content or data is None else data

    async def _fault(self) -> Fault:
        self.close()
        await self.has_ended.wait()
        return self._blamed(self._why_down)

    def _blamed(self, cause: str) -> Fault:
        return Fault("mcp_server", redact(f"The MCP server {self.server.name!r} failed: {cause}"))

    @asynccontextmanager
    async def _transport(self, errors: Any) -> AsyncIterator[Any]:
        server = self.server
        async with AsyncExitStack() as stack:
            opening: AbstractAsyncContextManager[Any]
            if server.transport == "stdio":
                opening = stdio_client(_guarded(server), errors)
            elif server.transport == "sse":
                opening = sse_client(server.url, server.headers, max_sse_event_size=_MAX_EVENT_BYTES)
            else:
                opening = streamable_http_client(
                    server.url,
                    http_client=await stack.enter_async_context(self._http_client()),
                    max_sse_event_size=_MAX_EVENT_BYTES,
                    keep_open_on_network_error=True,
                )
            incoming, outgoing = await stack.enter_async_context(opening)
            yield await stack.enter_async_context(self._watched(incoming)), outgoing

    def _http_client(self) -> httpx2.AsyncClient:
        async def note_status(response: httpx2.Response) -> None:
            if response.is_error:
                self._http_status = response.status_code

        return httpx2.AsyncClient(
            headers=self.server.headers,
            timeout=httpx2.Timeout(None, connect=30),  # Each call has the tool timeout.
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [note_status]},
        )

    @asynccontextmanager
    async def _watched(self, incoming: Any) -> AsyncIterator[Any]:
        """Relay messages, and close once they end, so that the next call gets a new server."""
        send, receive = anyio.create_memory_object_stream[Any]()

        async def relay() -> None:
            with send, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    await send.send(message)
            self.close()

        with receive:
            async with anyio.create_task_group() as group:
                group.start_soon(relay)
                yield receive
                group.cancel_scope.cancel()


def _guarded(server: McpServer) -> mcp.StdioServerParameters:
    command = server.command
    if sys.platform != "win32":  # There, the client's job object does the same.
        guard = Path(__file__).with_name("guard.py")
        command = [sys.executable, "-I", "-S", str(guard), str(os.getpid()), *command]
    return mcp.StdioServerParameters(command=command[0], args=command[1:], env=server.env, cwd=server.cwd)


def _last_errors(errors: IO[bytes]) -> str:
    errors.seek(max(0, errors.seek(0, os.SEEK_END) - 4000))
    lines = redact(errors.read().decode(errors="replace")).strip().splitlines()[-3:]
    return f". It printed: {' / '.join(lines)[-500:]}" if lines else "."


def _text_of(block: Any) -> str:
    """Return a block of a result as text, which is all that a model is sent. An image or a sound is named."""
    inner = getattr(block, "resource", block)
    if isinstance(text := getattr(inner, "text", None), str):
        return text
    return encode(inner.model_dump(mode="json", exclude={"data", "blob"}, exclude_none=True)).decode()


def _repeats(data: Any, texts: list[str]) -> bool:
    """Whether a result's structured content says only what its text blocks do, as text or as JSON.

    Servers put a value that is no object under a key, such as `result`, and send a list as one block for each item.
    """
    if not texts:
        return False
    values = [data, *data.values()] if isinstance(data, dict) and len(data) == 1 else [data]
    return any(
        any(_says(text, value) for text in texts)
        or (isinstance(value, list) and len(value) == len(texts) and all(map(_says, texts, value)))
        for value in values
    )


def _says(text: str, value: Any) -> bool:
    try:
        return bool(text == value or loads_exact(text) == value)
    except (ValueError, RecursionError):
        return False
