"""A task's tools: calling one so that it is traced, and the loop in which a model calls them."""

import functools
import math
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from time import monotonic, time
from typing import Any, NamedTuple, Protocol, TypeVar

import anyio
from msgspec.structs import replace

from evalmill._util.jsonio import loads_exact, plain, well_formed
from evalmill._util.outages import Liveness, is_bad_request, outage_behind
from evalmill._util.redaction import redact
from evalmill.config import Settings
from evalmill.config.models import ModelLike
from evalmill.errors import AgentFault, Fault, TaskError, UsageError, did_you_mean, own_error_behind
from evalmill.events import EventLog
from evalmill.records import Event, Message, Reply, Role, ToolCall
from evalmill.tools.tool import Tool, ToolError, as_tools, by_name, names_an_address

T = TypeVar("T")
_TracedCalls = list[tuple[ToolCall, Event]]

_MAX_AT_ONCE = 32


class ToolContext(Protocol):
    """The part of a task's context that calling its tools needs."""

    agent: str | None
    role: Role
    environment: Any

    @property
    def turn(self) -> int: ...
    @property
    def events(self) -> EventLog: ...
    @property
    def settings(self) -> Settings: ...
    async def chat(self, model: Any, messages: Any, **params: Any) -> Reply: ...
    async def remember(self, what: Any, produce: Any) -> Any: ...
    async def announce(self) -> None: ...
    @property
    def row_key(self) -> int: ...
    def admit_work(self) -> None: ...
    def liveness_of(self, service: str) -> Liveness: ...
    def blame(self, error: BaseException, kind: str, who: str) -> TaskError: ...
    def wait_for(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T: ...


class _ToolOutcome(NamedTuple):
    """A tool call's outcome, as the checkpoint stores it."""

    result: Any
    error: str | None
    latency_s: float
    timeout_s: float | None = None


class Tools(Mapping[str, Tool]):
    """The tools that one agent has, by name."""

    def __init__(self, ctx: ToolContext, tools: Mapping[str, Tool]) -> None:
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
        """The tools' definitions in OpenAI's form, for a request's `tools`."""
        return [tool.schema for tool in self._tools.values()]

    def select(self, chosen: Iterable[Any]) -> "Tools":
        """Return the tools that are named, with any other functions that are given."""
        tools = []
        for each in [chosen] if isinstance(chosen, str) else chosen:
            if isinstance(each, str) and each not in self._tools:
                raise UsageError(f"The agent asks for a tool {each!r}. {did_you_mean(each, self._tools)}")
            tools += [self._tools[each]] if isinstance(each, str) else as_tools(each)
        return Tools(self._ctx, by_name(tools))

    async def call(self, name: str, arguments: Any = None, id: str | None = None) -> ToolCall:
        """Call a tool, with a mapping or its JSON text. What goes wrong with the call is in `error`."""
        [call] = await self.call_all([ToolCall(name, arguments, id=id)])
        return call

    def call_sync(self, name: str, arguments: Any = None, id: str | None = None) -> ToolCall:
        """Call a tool from a sync agent."""
        return self._ctx.wait_for(functools.partial(self.call, name, arguments, id))

    async def loop(
        self,
        model: ModelLike,
        messages: str | list[Message],
        system: str | None,
        max_turns: int | None,
        params: dict[str, Any],
    ) -> Reply:
        """Ask the model, and answer its tool calls until it makes none."""
        ctx, limit = self._ctx, max_turns or self._ctx.settings.max_turns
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
                    ctx.events.add_conversation(ctx.agent, [*conversation])
                params.pop("tool_choice", None)  # A forced call would be forced for ever.
        raise AgentFault(
            "turn_limit", f"The model was still calling tools after {limit} turns (--max-turns)."
        )

    async def _answer_calls(self, message: Message, place: int) -> list[Message]:
        asked, wanted = [], []
        for number, each in enumerate(message["tool_calls"]):
            id, function = each.get("id") or f"call_{place}_{number}", each.get("function") or {}
            asked.append(each | {"id": id})
            wanted.append(ToolCall(str(function.get("name")), function.get("arguments"), id=id))
        calls = await self.call_all(wanted)
        results = [{"role": "tool", "tool_call_id": call.id, "content": call.text} for call in calls]
        return [message | {"tool_calls": asked}, *results]

    async def call_all(self, asked: list[ToolCall]) -> list[ToolCall]:
        """Call several tools at once. Stateful ones keep their order, so that a resume rebuilds the same state."""
        calls, log = list(map(self._parsed, asked)), self._ctx.events
        events = [log.new(replace(call, error="It did not finish.")) for call in calls]
        log += events
        try:
            await (self._in_turn if len(calls) == 1 else self._in_parallel)(
                [*zip(calls, events, strict=True)]
            )
        finally:
            for unstarted in [event for event in events if event.started_at is None]:
                log.remove(unstarted)
        await self._ctx.announce()
        return [event.tool_call for event in events if event.tool_call]

    async def _in_parallel(self, calls: _TracedCalls) -> None:
        in_order = [each for each in calls if self._is_stateful(self._tools.get(each[0].name))]
        free = [each for each in calls if not self._is_stateful(self._tools.get(each[0].name))]
        errors: list[TaskError] = []

        async def take(share: _TracedCalls) -> None:
            try:
                await self._in_turn(share)
            except TaskError as error:  # The other calls are left to land.
                errors.append(error)

        async with anyio.create_task_group() as group:
            for share in filter(None, [*(free[n::_MAX_AT_ONCE] for n in range(_MAX_AT_ONCE)), in_order]):
                group.start_soon(take, share)
        if errors:
            raise errors[0]

    async def _in_turn(self, calls: _TracedCalls) -> None:
        log = self._ctx.events
        for call, event in calls:
            event.started_at = time()
            with log.inside(event):
                event.tool_call = await self._carry_out(call)
            log.unannounced.append(event)

    def _parsed(self, call: ToolCall) -> ToolCall:
        arguments, error = call.arguments or {}, None
        if isinstance(arguments, str):
            try:
                arguments = loads_exact(well_formed(arguments).strip() or "{}")
            except (ValueError, RecursionError) as fault:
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
        if tool.key is not None and not (self._is_stateful(tool) or "ctx" in tool.injected):
            outcome = await self._remembered(tool, call.arguments)
        else:
            ctx.admit_work()
            outcome = await self._run(tool, call.arguments)
        return replace(call, result=outcome.result, error=outcome.error, latency_s=outcome.latency_s)

    async def _remembered(self, tool: Tool, arguments: dict[str, Any]) -> _ToolOutcome:
        """Run a tool, or recall its outcome. A timeout stands only until the limit is raised."""

        async def produce() -> tuple[_ToolOutcome, float]:
            outcome = await self._run(tool, arguments)
            return outcome, outcome.latency_s

        tried_s = None
        while True:
            outcome = _ToolOutcome(*await self._ctx.remember([tool.key, arguments, tried_s], produce))
            if (tried_s := outcome.timeout_s) is None or tried_s >= self._limit_s:
                return outcome

    @property
    def _limit_s(self) -> float:
        settings = self._ctx.settings
        return min(settings.tool_timeout, settings.timeout)

    async def _run(self, tool: Tool, arguments: dict[str, Any]) -> _ToolOutcome:
        # One that takes `ctx` may wait for quota, so it is the task's clock that limits it.
        ctx, started, limit_s = self._ctx, monotonic(), None if "ctx" in tool.injected else self._limit_s
        liveness, result, told = ctx.liveness_of(f"tool {tool.name}"), None, None
        with anyio.CancelScope() as timeout:
            try:
                await tool.get_ready(ctx)
                started, timeout.deadline = monotonic(), anyio.current_time() + (limit_s or math.inf)
                liveness.sent(ctx.row_key)
                result = plain(await tool.run(arguments, ctx))
            except (Exception, SystemExit) as error:
                told = self._error_for_model(error, tool, arguments)
            liveness.answered(ctx.row_key)
            return _ToolOutcome(result, told, monotonic() - started)
        if liveness.is_down(self._limit_s):
            down = (
                f"The tool {tool.name!r} has stopped answering. "
                "If it is only slow, run again with --reuse and a higher --tool-timeout."
            )
            raise ctx.blame(Fault("tool", down), "tool", tool.name)
        told = f"Timeout: the tool had not answered after {limit_s:g} s."
        return _ToolOutcome(None, told, monotonic() - started, limit_s)

    def _error_for_model(self, error: BaseException, tool: Tool, arguments: dict[str, Any]) -> str:
        """What the model is told of an exception. Raises one that is no doing of the model's."""
        if isinstance(error, ToolError):
            return well_formed(redact(str(error)))
        cause = own_error_behind(error)
        if isinstance(cause, AgentFault):
            raise cause
        if cause or (outage_behind(error) and not (is_bad_request(error) or names_an_address(arguments))):
            raise self._ctx.blame(error, "tool", f"The tool {tool.name!r}")
        return well_formed(redact(f"{type(error).__name__}: {error}"))
