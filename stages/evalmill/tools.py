"""A task's tools: calling one so that it is traced, and the loop in which a model calls them."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any

import anyio
import msgspec
from msgspec.structs import replace

from evalmill.errors import AgentFault, Halted, Trouble, UsageError, did_you_mean
from evalmill.hooks import OwnThread, definition_of, in_thread, is_async, trouble_behind
from evalmill.jsonio import fingerprint, plain, well_formed
from evalmill.records import Message, Reply, ToolCall
from evalmill.redaction import redact
from evalmill.signatures import described, schema_checker

if TYPE_CHECKING:
    from evalmill.context import Context

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_TEXT = re.compile(r"(<class '|typing\.)?(str\b|Literal\[|<enum)")
_MOST_AT_ONCE = 32


class ToolError(Exception):
    """Its message goes back to the model as it is."""


class Tool:
    """A function that a model may call. Parameters named `ctx` and `environment` are filled in, and hidden.

    Calls of a `stateful` tool run one at a time, and run again on a resume to rebuild the state. By default
    that is a tool of an environment, or one that can reach it. Other tools' results are remembered.
    """

    model: str | None = None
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
        every = inspect.signature(function).parameters
        bound = function.keywords if isinstance(function, functools.partial) else {}
        declared = (parameters or {}).get("properties", {})
        self.injected = [name for name, each in every.items() if _is_supplied(each, declared)]
        self._by_place = [name for name, each in every.items() if each.kind is each.POSITIONAL_ONLY]
        if parameters is None:
            shown = [each for name, each in every.items() if name not in self.injected and name not in bound]
            summary, self.parameters, self._check = described(function, shown)
        else:
            summary, self.parameters = inspect.getdoc(definition_of(function)) or "", parameters
            self._check = schema_checker(parameters, self.name)
        self.description = summary if description is None else description

    @property
    def schema(self) -> dict[str, Any]:
        """In OpenAI's form."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def identity(self) -> Any:
        """What decides its results, its schema aside."""
        from evalmill.source import source_fingerprint

        return source_fingerprint(self.function)

    async def get_ready(self) -> None:
        """What a call needs first, and is not timed for."""

    async def run(self, arguments: dict[str, Any], ctx: "Context") -> Any:
        try:
            named = self._check(copy.deepcopy(arguments))
        except ValueError as error:
            raise ToolError(f"Invalid arguments. {error}") from None
        supplied = {"ctx": ctx, "environment": ctx.environment}
        named |= {name: supplied[name] for name in self.injected}
        call = functools.partial(self.function, *[named.pop(name) for name in self._by_place], **named)
        if is_async(self.function):
            return await call()
        # One that takes `ctx` may call other tools, and would wait for ever on its own thread.
        return await in_thread(call, None if "ctx" in self.injected else self.thread)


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


class Tools(Mapping[str, Tool]):
    """The tools that one agent has, by name."""

    def __init__(self, ctx: "Context", tools: Mapping[str, Tool]) -> None:
        self._ctx = ctx
        self._tools = tools

    def __getitem__(self, name: str) -> Tool:
        return self._tools[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tools)

    def __len__(self) -> int:
        return len(self._tools)

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """In OpenAI's form, for a request's `tools`."""
        return [tool.schema for tool in self._tools.values()]

    def select(self, chosen: Iterable[Any]) -> "Tools":
        """Those that are named, and any other functions that are given."""
        tools = []
        for each in chosen:
            if isinstance(each, str) and each not in self._tools:
                raise UsageError(f"The agent asks for a tool {each!r}. {did_you_mean(each, self._tools)}")
            tools += [self._tools[each]] if isinstance(each, str) else as_tools(each)
        return Tools(self._ctx, by_name(tools))

    async def call(self, name: str, arguments: Any = None, id: str | None = None) -> ToolCall:
        """Call a tool, with a mapping or its JSON text. What goes wrong with the call is in `error`."""
        [call] = await self._call_all([ToolCall(name, arguments, id=id)])
        return call

    def call_sync(self, name: str, arguments: Any = None, id: str | None = None) -> ToolCall:
        """`call`, for a sync agent."""
        return self._ctx.wait_for(functools.partial(self.call, name, arguments, id))

    async def loop(
        self,
        model: str,
        messages: str | list[Message],
        system: str | None,
        max_turns: int | None,
        params: dict[str, Any],
    ) -> Reply:
        ctx, limit = self._ctx, max_turns or self._ctx.session.settings.max_turns
        conversation = [{"role": "user", "content": messages}] if isinstance(messages, str) else [*messages]
        if system is not None and conversation[:1] != [opening := {"role": "system", "content": system}]:
            conversation.insert(0, opening)
        if not self._tools:
            return await ctx.chat(model, conversation, **params)
        params = params | {"tools": [*params.get("tools", ()), *self.schemas]}
        for turn in range(1, limit + 1):
            reply = await ctx.chat(model, conversation, **params)
            if not reply.message.get("tool_calls") or reply.finish_reason in ("length", "content_filter"):
                return reply
            if turn < limit:
                conversation += await self._answer_calls(reply.message, len(conversation))
                if ctx.role == "agent":  # Now, in case the next call never comes back.
                    ctx.activity.note_conversation(ctx.agent, [*conversation])
                params.pop("tool_choice", None)  # A forced call would be forced for ever.
        raise AgentFault(
            "turn_limit", f"The model was still calling tools after {limit} turns (--max-turns)."
        )

    async def _answer_calls(self, message: Message, place: int) -> list[Message]:
        asked = [
            each | {"id": each.get("id") or f"call_{place}_{number}"}
            for number, each in enumerate(message["tool_calls"])
        ]
        functions = [each.get("function") or {} for each in asked]
        calls = await self._call_all(
            [
                ToolCall(str(function.get("name")), function.get("arguments"), id=each["id"])
                for each, function in zip(asked, functions, strict=True)
            ]
        )
        results = [{"role": "tool", "tool_call_id": call.id, "content": call.text} for call in calls]
        return [message | {"tool_calls": asked}, *results]

    async def _call_all(self, asked: list[ToolCall]) -> list[ToolCall]:
        """In parallel, except that stateful tools keep their order, so that a resume rebuilds the same state."""
        calls = {place: self._parsed(call) for place, call in enumerate(asked)}
        in_order = [place for place, call in calls.items() if self._is_stateful(self._tools.get(call.name))]
        lanes = [[place] for place in calls.keys() - in_order] + [in_order] * bool(in_order)
        troubles: list[Trouble] = []
        traced: dict[int, ToolCall] = {}

        async def take(lanes: list[list[int]]) -> None:
            try:
                for place in (place for lane in lanes for place in lane):
                    traced[place] = replace(calls[place], error="It did not finish.")
                    traced[place] = await self._carry_out(calls[place])
            except Trouble as trouble:  # The other calls are left to land.
                troubles.append(trouble)

        try:
            if len(lanes) == 1:
                await take(lanes)
            else:
                async with anyio.create_task_group() as group:
                    for first in range(min(len(lanes), _MOST_AT_ONCE)):
                        group.start_soon(take, lanes[first::_MOST_AT_ONCE])
        finally:
            self._ctx.activity.tool_calls += [traced[place] for place in sorted(traced)]
        if troubles:
            raise troubles[0]
        return [traced[place] for place in calls]

    def _parsed(self, call: ToolCall) -> ToolCall:
        arguments, error = call.arguments or {}, None
        if isinstance(arguments, str):
            try:
                arguments = msgspec.json.decode(well_formed(arguments).strip() or "{}")
            except (msgspec.DecodeError, RecursionError) as fault:
                error = f"Invalid arguments. {fault}"
        if call.name not in self._tools:
            error = f"There is no tool {call.name!r}. The tools are: {', '.join(self._tools)}."
        elif not (error or isinstance(arguments, dict)):
            error = "Invalid arguments. They must be a JSON object."
        ctx = self._ctx
        return ToolCall(call.name, plain(arguments), None, error, call.id, None, ctx.agent, ctx.turn)

    def _is_stateful(self, tool: Tool | None) -> bool:
        if tool is None or tool.stateful is not None:
            return bool(tool and tool.stateful)
        return self._ctx.environment is not None and (bool(tool.injected) or tool.key is None)

    async def _carry_out(self, call: ToolCall) -> ToolCall:
        if call.error:
            return call
        ctx, tool = self._ctx, self._tools[call.name]
        run = functools.partial(self._run, tool, call.arguments)
        if tool.key is not None and not (self._is_stateful(tool) or "ctx" in tool.injected):
            result, error, latency_s = await ctx.remember([tool.key, call.arguments], run)
        elif ctx.planning or ctx.activity.is_over:
            raise Halted("abandoned", "This task has ended.")
        else:
            (result, error, latency_s), _ = await run()
        return replace(call, result=result, error=error, latency_s=latency_s)

    async def _run(
        self, tool: Tool, arguments: dict[str, Any]
    ) -> tuple[tuple[Any, str | None, float], float]:
        await tool.get_ready()
        ctx, started = self._ctx, monotonic()
        settings = ctx.session.settings
        # One that takes `ctx` may wait for quota, so it is the task's clock that limits it.
        limit_s = None if "ctx" in tool.injected else min(settings.tool_timeout, settings.timeout)
        result, error = None, None
        with anyio.move_on_after(limit_s) as scope:
            try:
                result = plain(await tool.run(arguments, ctx))
            except (Exception, SystemExit) as raised:
                error = self._told_to_model(raised, tool)
        if scope.cancelled_caught:
            error = f"Timeout: the tool had not answered after {limit_s:g} s."
        latency_s = monotonic() - started
        return (result, error, latency_s), latency_s

    def _told_to_model(self, error: BaseException, tool: Tool) -> str:
        cause = trouble_behind(error)
        if isinstance(cause, AgentFault):
            raise cause
        if cause:
            raise self._ctx.blame(error, "tool", f"The tool {tool.name!r}")
        text = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
        return well_formed(redact(text))
