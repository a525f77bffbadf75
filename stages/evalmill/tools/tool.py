"""The Tool class, and turning what users give into tools."""

import copy
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from evalmill._util.hooks import definition_of
from evalmill._util.jsonio import fingerprint, plain
from evalmill._util.threads import OwnThread, in_thread
from evalmill.config.models import ModelLike
from evalmill.errors import UsageError
from evalmill.tools.signatures import signature_of

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class ToolError(Exception):
    """A failure of a tool, whose message goes back to the model as it is."""


class Tool:
    """A function that a model may call. Parameters named `ctx` and `environment` are filled in, and hidden.

    Calls of a `stateful` tool run one at a time, and run again on a resume to rebuild the state. By default
    that is a tool of an environment, or one that can reach it. Other tools' results are remembered.
    """

    model: ModelLike | None = None
    """The model that simulates the tool, if one does."""
    thread: OwnThread | None = None
    key: int | None = None
    """The key that its results are remembered under. Only the run's tools have one: others may be closures."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: dict[str, Any] | None = None,
        stateful: bool | None = None,
    ) -> None:
        if not callable(function):
            raise UsageError(f"The tool {function!r:.80} is not callable. Name a function.")
        self.function, self.stateful = function, stateful
        self.name = name or getattr(function, "__name__", None) or str(definition_of(function).__name__)
        if not NAME.fullmatch(self.name):
            raise UsageError(
                f"A tool cannot be called {self.name!r}: a name is 1 to 64 letters, digits, _ and -. "
                "Use Tool(function, name=...)."
            )
        self._signature = signature = signature_of(function, parameters, self.name)
        self.injected, self.parameters = signature.injected, signature.parameters
        self.description = signature.description if description is None else description

    @property
    def schema(self) -> dict[str, Any]:
        """The tool's definition, in OpenAI's form."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def identity(self) -> Any:
        """Return what decides the tool's results, besides its schema."""
        from evalmill._util.code_fingerprint import source_fingerprint

        return source_fingerprint(self.function)

    async def get_ready(self, ctx: Any) -> None:
        """Do what a call needs first, which is not timed."""

    async def run(self, arguments: dict[str, Any], ctx: Any) -> Any:
        """Check the model's arguments, and call the function."""
        signature = self._signature
        try:
            named = signature.check(plain(arguments))  # A copy, so that the trace keeps what the model gave.
        except ValueError as error:
            raise ToolError(f"Invalid arguments. {error}") from None
        for name in self.injected:
            named[name] = ctx if name == "ctx" else ctx.environment
        placed = [named.pop(name) for name in signature.positional]
        call = functools.partial(self.function, *placed, **named)
        if signature.is_async:
            return await call()
        # One that takes `ctx` may call other tools, and would wait for ever on its own thread.
        return await in_thread(call, None if "ctx" in self.injected else self.thread)


def as_tools(given: Any) -> list[Tool]:
    """Make tools of a function, a Tool, or a list or mapping of them. Each is a copy, free to be altered."""
    if isinstance(given, Mapping):
        return [_as_tool(tool, name) for name, tool in given.items()]
    if isinstance(given, Iterable) and not (callable(given) or isinstance(given, str)):
        return [_as_tool(tool, None) for tool in given]
    return [_as_tool(given, None)]


def _as_tool(given: Any, name: str | None) -> Tool:
    if not isinstance(given, Tool):
        return Tool(given, name=name)
    tool = copy.copy(given)
    tool.name = name or tool.name
    return tool


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if named.setdefault(tool.name, tool) is not tool:
            raise UsageError(
                f"Two tools are called {tool.name!r}. Rename one, as in Tool(function, name=...)."
            )
    return named


def remember_results(tool: Tool, version: str | None) -> None:
    tool.key = fingerprint(tool.schema, tool.identity(), version)


def names_an_address(arguments: dict[str, Any]) -> bool:
    """Whether the model chose where a tool goes, so that finding nobody there is no outage."""
    return any(isinstance(value, str) and re.match(r"https?://", value) for value in arguments.values())
