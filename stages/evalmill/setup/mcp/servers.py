"""MCP servers and their tools. A server is shared by all tasks, or started anew for each."""

import copy
import functools
import logging
import os
import re
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import anyio
from anyio.abc import TaskGroup

from evalmill._util.clock import LOOK_EVERY_S
from evalmill._util.jsonio import fingerprint, plain
from evalmill.context import Context
from evalmill.errors import Fault, UsageError
from evalmill.setup.environments import ToolSource
from evalmill.setup.mcp.config import McpServer, read_servers
from evalmill.store.entries import StepOutcome
from evalmill.tools.tool import Tool

if TYPE_CHECKING:
    from evalmill.setup.mcp.connection import McpConnection


class McpTool(Tool):
    """A tool of an MCP server, which checks the arguments itself."""

    def __init__(self, servers: "Servers", server: McpServer, name: str, listed: Any) -> None:
        self.name, self.description = name, listed.description or ""
        self.parameters = {"type": "object", "properties": {}} | plain(listed.input_schema)
        self.stateful, self.injected = server.per_task, []
        self._servers, self._server, self._listed_name = servers, server, listed.name
        self._own: McpConnection | None = None

    def through(self, own: "McpConnection") -> "McpTool":
        """Return a copy that calls one task's own server."""
        tool = copy.copy(self)
        tool._own = own
        return tool

    def identity(self) -> Any:
        return self._server.settings

    async def get_ready(self, ctx: Context) -> None:
        if not self._own:
            await self._connection(ctx).close_if_hung()
        await self._connection(ctx).ready()

    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        connection = self._connection(ctx)
        try:
            return await connection.call(self._listed_name, arguments)
        except Fault as fault:
            if connection.is_down and not self._own:
                ctx.keep(_crash_key(self._server, ctx), StepOutcome(True))
                fault.message += (
                    " The call was not sent again. `resume` sends it apart from other tasks' calls."
                )
            raise

    def _connection(self, ctx: Context) -> "McpConnection":
        """Return the connection to call. A task's own server is not restarted: its state would be gone."""
        return self._own or self._servers.serving(self._server, ctx)


class Servers:
    """A run's MCP servers, which start as tasks need them."""

    def __init__(self, files: Iterable[str]) -> None:
        self._servers = read_servers(files)
        if not find_spec("mcp"):
            raise UsageError("--mcp-servers needs the MCP client: pip install 'evalmill[mcp]'.")
        # With no handler, it prints a traceback for each stray line of a server's. Faults reach us as exceptions.
        if not (log := logging.getLogger("mcp")).handlers:
            log.addHandler(logging.NullHandler())
        self.config = {server.name: server.shown for server in self._servers}
        self._tools: dict[str, list[McpTool]] = {}
        self._shared: dict[str, McpConnection] = {}
        self._apart: dict[tuple[str, int], McpConnection] = {}
        self._starting = anyio.Semaphore(2 * (os.cpu_count() or 1))
        self._owners: TaskGroup

    @property
    def per_task(self) -> list[ToolSource]:
        return [functools.partial(self._own_tools, server) for server in self._servers if server.per_task]

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Let servers start during the block. However it ends, it ends with every server stopped."""
        async with anyio.create_task_group() as self._owners:
            yield
            self._owners.cancel_scope.cancel()
        self._shared.clear()

    async def list_tools(self, taken: Collection[str]) -> list[Tool]:
        """Start each server, read its tools, and stop it. A name that clashes gets its server's in front."""
        listed: list[tuple[McpServer, Any]] = []
        fault = None
        async with self.opened():
            try:
                for connection in [self._connect(server) for server in self._servers]:
                    tools = {tool.name: tool for tool in await connection.list_tools()}
                    listed += [(connection.server, tools[name]) for name in sorted(tools)]
            except Fault as error:
                fault = error
        if fault:
            raise UsageError(f"{fault} Mend it, or its entry in the --mcp-servers file.")
        uses, given = Counter([*taken, *(_valid_name(tool.name) for _, tool in listed)]), set(taken)
        for server, tool in listed:
            wanted = _valid_name(
                tool.name if uses[_valid_name(tool.name)] == 1 else f"{server.name}__{tool.name}"
            )
            names = (wanted if n == 1 else f"{wanted[:58]}_{n}" for n in range(1, len(given) + 2))
            given.add(name := next(name for name in names if name not in given))
            self._tools.setdefault(server.name, []).append(McpTool(self, server, name, tool))
        return [tool for tools in self._tools.values() for tool in tools]

    def serving(self, server: McpServer, ctx: Context) -> "McpConnection":
        """Return the shared connection. A task that saw it die may be the cause, so it resumes on its own."""
        if not ctx.recall(_crash_key(server, ctx)):
            if server.name not in self._shared or self._shared[server.name].is_down:
                self._shared[server.name] = self._connect(server)
            return self._shared[server.name]
        key = server.name, ctx.row_key
        if key not in self._apart or self._apart[key].is_down:
            self._apart[key] = self._connect(server)
            self._owners.start_soon(self._close_after_task, ctx, key, self._apart[key])
        return self._apart[key]

    async def _close_after_task(
        self, ctx: Context, key: tuple[str, int], connection: "McpConnection"
    ) -> None:
        while not (ctx.is_over or connection.is_down):
            await anyio.sleep(LOOK_EVERY_S)
        connection.close()
        if self._apart.get(key) is connection:
            del self._apart[key]

    def _connect(self, server: McpServer) -> "McpConnection":
        from evalmill.setup.mcp.connection import McpConnection

        connection = McpConnection(server)
        self._owners.start_soon(connection.own, self._starting)
        return connection

    @asynccontextmanager
    async def _own_tools(self, server: McpServer) -> AsyncIterator[list[Tool]]:
        connection = self._connect(server)
        try:
            await connection.ready()
            yield [tool.through(connection) for tool in self._tools.get(server.name, ())]
        finally:
            connection.close()
            await connection.has_ended.wait()


def _crash_key(server: McpServer, ctx: Context) -> int:
    return fingerprint(ctx.row_key, "saw it die", server.name)


def _valid_name(name: str) -> str:
    """Return a tool's name in the form that providers accept."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "tool"
