"""Functions that a model may call."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from evalmill._util.hooks import definition_of, is_async
from evalmill._util.jsonio import fingerprint, plain
from evalmill._util.threads import OwnThread, in_thread
from evalmill.config.models import ModelLike
from evalmill.errors import UsageError
from evalmill.tools.signatures import Checker, Described, described, schema_checker

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_TEXT = re.compile(r"(<class '|typing\.)?(str\b|Literal\[|<enum)")


class ToolError(Exception):
    """Its message goes back to the model as it is."""


class Tool:
    """A function that a model may call. Parameters named `ctx` and `environment` are filled in, and hidden.

    Calls of a `stateful` tool run one at a time, and run again on a resume to rebuild the state. By default
    that is a tool of an environment, or one that can reach it. Other tools' results are remembered.
    """

    model: ModelLike | None = None
    """The model that plays it."""
    thread: OwnThread | None = None
    key: int | None = None
    """What its results are remembered under. Only the run's own tools have one: others may be closures."""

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
        self._shape = shape = _shape_of(function, parameters, self.name)
        self.injected, self.parameters = shape.injected, shape.parameters
        self.description = shape.description if description is None else description

    @property
    def schema(self) -> dict[str, Any]:
        """In OpenAI's form."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def identity(self) -> Any:
        """What decides its results, its schema aside."""
        from evalmill._util.code_fingerprint import source_fingerprint

        return source_fingerprint(self.function)

    async def get_ready(self, ctx: Any) -> None:
        """Do what a call needs first, which is not timed."""

    async def run(self, arguments: dict[str, Any], ctx: Any) -> Any:
        shape = self._shape
        try:
            named = shape.check(plain(arguments))  # A copy, so that the trace keeps what the model gave.
        except ValueError as error:
            raise ToolError(f"Invalid arguments. {error}") from None
        for name in self.injected:
            named[name] = ctx if name == "ctx" else ctx.environment
        placed = [named.pop(name) for name in shape.by_place]
        call = functools.partial(self.function, *placed, **named)
        if shape.is_async:
            return await call()
        # One that takes `ctx` may call other tools, and would wait for ever on its own thread.
        return await in_thread(call, None if "ctx" in self.injected else self.thread)


class _Shape(NamedTuple):
    description: str
    parameters: dict[str, Any]
    check: Checker
    injected: Collection[str]
    by_place: list[str]
    is_async: bool


_of_methods: WeakKeyDictionary[Any, _Shape] = WeakKeyDictionary()
"""An environment binds its tools anew for each task."""


def _shape_of(function: Callable[..., Any], schema: dict[str, Any] | None, name: str) -> _Shape:
    is_method = schema is None and inspect.ismethod(function) and inspect.isfunction(function.__func__)
    method = getattr(function, "__func__", None)
    if is_method and method in _of_methods:
        return _of_methods[method]
    every = inspect.signature(function).parameters.values()
    injected = [each.name for each in every if _is_supplied(each, (schema or {}).get("properties", {}))]
    if schema is None:
        hidden = {*injected, *(function.keywords if isinstance(function, functools.partial) else ())}
        told = described(function, [each for each in every if each.name not in hidden])
    else:
        told = Described(inspect.getdoc(definition_of(function)) or "", schema, schema_checker(schema, name))
    by_place = [each.name for each in every if each.kind is each.POSITIONAL_ONLY]
    shape = _Shape(*told, injected, by_place, is_async(function))
    if is_method:
        _of_methods[method] = shape
    return shape


def _is_supplied(parameter: inspect.Parameter, declared: Collection[str]) -> bool:
    """In `deploy(environment: str)` it is the model that gives the environment."""
    return (
        parameter.name in ("ctx", "environment")
        and parameter.name not in declared
        and not _TEXT.match(str(parameter.annotation))
    )


def as_tools(given: Any) -> list[Tool]:
    """From a function, a Tool, or a list of them or a mapping by name. Each is a copy, free to be altered."""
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
