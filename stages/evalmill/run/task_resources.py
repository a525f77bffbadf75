"""What a run gives its agents to work with: tools, environments and a simulated user."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any

from evalmill._util.code_fingerprint import source_fingerprint
from evalmill._util.hooks import name_of, resolve
from evalmill._util.jsonio import fingerprint
from evalmill.config import Settings
from evalmill.errors import UsageError
from evalmill.execute.agent import DEFAULT_CONCURRENCY, Agent
from evalmill.execute.simulators import ChosenUser
from evalmill.setup.environments import Environments, Factory
from evalmill.tools.tool import Tool, as_tools, by_name, remember_results

if TYPE_CHECKING:
    from evalmill.setup.mcp import Servers


class TaskResources:
    def __init__(self, settings: Settings, agents: Sequence[Agent]) -> None:
        self._settings = settings
        self._agents = agents
        if any(agent.is_free for agent in agents):
            raise UsageError("Recorded answers use no tools, environment or user. Remove those options.")
        if settings.user is not None and not all(agent.turn_by_turn for agent in agents):
            raise UsageError(
                "This kind of agent cannot talk to a simulated user. Give the cases `turns` instead."
            )
        self.user = None if settings.user is None else ChosenUser(settings.user)
        self.tools = by_name(tool for given in settings.tools for tool in as_tools(_found(given, "tool")))
        self._maker = _found(settings.environment, "environment")
        self._factory = None if self._maker is None else Factory(self._maker)
        for tool in self.tools.values():
            if "environment" in tool.injected and not self._factory:
                raise UsageError(
                    f"The tool {tool.name!r} takes `environment`, and there is none. Give --environment."
                )
        self._servers: Servers | None = None
        if settings.mcp_servers:
            from evalmill.setup import mcp

            self._servers = mcp.Servers(settings.mcp_servers)
        players = [*(tool.model for tool in self.tools.values()), self.user.model if self.user else None]
        self.models = list(dict.fromkeys(filter(None, players)))
        self.environments: Environments | None = None
        self.components: dict[str, Any] = {}

    async def fit(self, endpoints: dict[str, str]) -> None:
        """Gather the tools, and make all that shapes an answer part of each agent's identity."""
        settings, servers = self._settings, self._servers
        listed = await servers.list_tools(taken=self.tools) if servers else []
        every = [*self.tools.values(), *listed]
        for tool in every:
            remember_results(tool, settings.version)
        self.tools |= {tool.name: tool for tool in listed if not tool.stateful}
        sources = servers.per_task if servers else []
        at_once = settings.concurrency or DEFAULT_CONCURRENCY
        if self._factory or sources:
            most = settings.max_environments or at_once * (len(self._agents) if settings.concurrency else 1)
            self.environments = Environments(self._factory, sources, most)
        identity = self._identity(every) | ({"simulator_endpoints": endpoints} if endpoints else {})
        reads_case = self._factory or self.user or any(tool.injected for tool in every)
        for agent in self._agents:
            agent.identity = agent.identity | identity
            if not agent.opaque:  # A model's quota alone would leave no room for tasks that wait on tools.
                agent.concurrency = at_once
            if reads_case:
                agent.sees = tuple(dict.fromkeys([*agent.sees, "category", "metadata", "context"]))
                agent.identity |= {"seed": settings.seed} if settings.seed else {}
        self.components = _given(
            tools=[_config_of(tool) for tool in every],
            mcp_servers=servers.config if servers else None,
            environment=self._factory and {"code": name_of(self._maker), "most_open": most},
            user=self.user and self.user.config,
        )

    def _identity(self, tools: list[Tool]) -> dict[str, Any]:
        return _given(
            tools=tools and fingerprint([(tool.key, tool.stateful) for tool in tools]),
            environment=self._factory and source_fingerprint(self._maker),
            user=self.user and fingerprint(self.user.config),
            **self._settings.tool_limits,
        )

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Nothing is started until a task needs it."""
        async with AsyncExitStack() as stack:
            for part in (self._servers, self.environments):
                if part:
                    await stack.enter_async_context(part.opened())
            yield


def _found(given: Any, what: str) -> Any:
    return resolve(given, what) if isinstance(given, str) else given


def _config_of(tool: Tool) -> dict[str, Any]:
    return {**tool.schema["function"], **_given(model=tool.model, stateful=tool.stateful)}


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
