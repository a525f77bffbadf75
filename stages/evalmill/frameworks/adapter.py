"""From a factory of a framework's agents to an agent of evalmill's."""

import asyncio
import inspect
import math
import os
import sys
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

import anyio

from evalmill._util.code_fingerprint import source_fingerprint
from evalmill._util.hooks import Hook, definition_of, name_of
from evalmill._util.jsonio import well_formed
from evalmill._util.outages import outage_behind
from evalmill.context import Context
from evalmill.errors import AgentFault, Fault, UsageError
from evalmill.frameworks.accounts import priced, unseen
from evalmill.frameworks.runners.base import Runner, TaskTool, as_text
from evalmill.records import Message, Task, Trace, text_of

if TYPE_CHECKING:
    from evalmill.frameworks.relay import Relay

OFFERED = ("task", "ctx", "endpoint", "environment", "tools", "model")

_NO_TELEMETRY = {
    "crewai": {
        "CREWAI_DISABLE_TELEMETRY": "true",
        "CREWAI_DISABLE_VERSION_CHECK": "true",
        "CREWAI_TRACING_ENABLED": "false",
    }
}

_widened_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


@dataclass(frozen=True)
class Endpoint:
    """What to give an OpenAI client as its base URL and its API key."""

    url: str
    key: str = field(repr=False)


def endpoint(ctx: Context) -> AbstractAsyncContextManager[Endpoint]:
    """Serve OpenAI's chat completions to this task alone. They are paced, traced and remembered."""
    from evalmill.frameworks.relay import Relay

    return Relay(ctx)


class Adapter:
    def __init__(self, framework: str, runner: str) -> None:
        self._framework, self._runner = framework, runner

    def runner(self) -> type[Runner]:
        for name, value in _NO_TELEMETRY.get(self._framework, {}).items():
            os.environ.setdefault(name, value)
        try:
            module = import_module(f"evalmill.frameworks.runners.{self._framework}")
        except ModuleNotFoundError as error:
            extra = self._framework.replace("_", "-")
            raise UsageError(f"{error}. Install it: pip install 'evalmill[{extra}]'") from error
        runner: type[Runner] = getattr(module, self._runner)
        return runner

    def __call__(self, factory: Callable[..., Any]) -> Callable[..., Awaitable[Trace]]:
        """`factory` returns an agent, or an agent and a dict of keywords for the framework's run method."""
        kind = self.runner()
        if not callable(factory) or type(factory).__module__.startswith(_PACKAGES):
            raise UsageError(
                f"frameworks.{self._framework} takes a function that returns a new agent, not the agent itself."
            )
        make = Hook(factory, OFFERED, "agent factory")
        # A function's own settings are found when the run starts, once its module has finished loading.
        settings = factory if inspect.isfunction(factory) else source_fingerprint(factory)

        async def agent(task: Task, ctx: Context, messages: list[Message], model: str | None = None) -> Trace:
            _ = settings  # The agent's fingerprint takes in its closure.
            conversation = ctx.scratch.setdefault("evalmill.framework", _Conversation(kind, make, ctx))
            trace: Trace = await conversation.answer(task, messages, model)
            return trace

        # It goes by the factory's name and source, and asks for a --model only if the factory does.
        signature = inspect.signature(agent)
        *parameters, model = signature.parameters.values()
        if make.takes("model"):
            parameters.append(model.replace(default=_default_model(factory)))
        agent.__defaults__ = (_default_model(factory),)
        vars(agent).update(
            __wrapped__=definition_of(factory), __signature__=signature.replace(parameters=parameters)
        )
        return agent


_PACKAGES = ("smolagents.", "langgraph.", "crewai.", "llama_index.", "pydantic_ai.", "camel.")


def _default_model(factory: Callable[..., Any]) -> Any:
    parameter = inspect.signature(factory).parameters.get("model")
    return parameter.default if parameter else None


class _Conversation:
    """One task's agent, from its first turn to its last."""

    def __init__(self, kind: type[Runner], make: Hook, ctx: Context) -> None:
        self._kind, self._make, self._ctx = kind, make, ctx
        self._runner: Runner | None = None
        self._relay: Relay | None = None

    async def answer(self, task: Task, messages: list[Message], model: str | None) -> Trace:
        error = None
        try:
            runner = self._runner = self._runner or await self._begin(task, messages[:-1], model)
            return await self._traced_turn(runner, messages[-1])
        except BaseException as raised:
            error = raised
            raise
        finally:
            if self._relay:
                if not (task.turns or self._ctx.settings.user):
                    self._relay.close()
                self._relay.raise_trouble(error)

    async def _begin(self, task: Task, history: list[Message], model: str | None) -> Runner:
        ctx, offered = self._ctx, dict[str, Any]()
        if self._make.takes("endpoint"):
            from evalmill.frameworks.relay import Relay

            self._relay = Relay(ctx)
            offered["endpoint"] = await self._relay.open()
            self._relay.close_with_task()
        if self._make.takes("tools"):
            offered["tools"] = [self._kind.native_tool(TaskTool(ctx, tool)) for tool in ctx.tools.values()]
        made = await self._make(task=task, ctx=ctx, environment=ctx.environment, model=model, **offered)
        agent, options = made if isinstance(made, tuple) else (made, {})
        if agent is None:
            raise UsageError(
                f"The agent factory {name_of(self._make.function)} returned None. Return the agent."
            )
        return self._kind(agent, dict(options), history)

    async def _traced_turn(self, runner: Runner, message: Message) -> Trace:
        """The framework's account of the turn takes the place of what the relay and the tools noted."""
        events, start = self._ctx.events, len(self._ctx.events)
        try:
            output = await take_turn(runner, message["content"])
        finally:  # What it did before a crash is kept too.
            seen = [call for call in events.calls(start) if call.role == "agent"]
            calls = priced(unseen(runner.calls, seen, are_totals=runner.reports_totals), self._ctx)
            events.revise(runner.messages, runner.tool_calls, calls, start)
            runner.messages, runner.tool_calls, runner.calls = [], [], []
        if output is None:
            raise AgentFault("no_output", "The agent ended without an answer.")
        return Trace(well_formed(as_text(output)), finish_reason=seen[-1].finish_reason if seen else None)


async def take_turn(runner: Runner, content: Any) -> Any:
    """The agent's answer. A provider's failure is raised as such, whatever the framework made of it."""
    _widen_thread_pools()
    message = {"role": "user", "content": content}
    runner.messages.append(message)
    if not runner.takes_images:
        if any(_has_more_than_text(each) for each in runner.messages):
            raise Fault(
                "unsupported_input", "This framework's adapter passes on only text, and the case has more."
            )
        content = text_of(message)
    try:
        return await Hook(runner.reply, ["content"], "agent")(content=content)
    except Exception as error:
        if (outage := outage_behind(error)) and outage is not error:
            raise outage from None
        raise


def _has_more_than_text(message: Message) -> bool:
    parts = message.get("content")
    return isinstance(parts, list) and any(isinstance(part, dict) and "text" not in part for part in parts)


def _widen_thread_pools() -> None:
    """Async frameworks run sync nodes and tools in the loop's pools, whose few threads would cap the run."""
    loop = asyncio.get_running_loop()
    if loop not in _widened_loops:
        _widened_loops.add(loop)
        loop.set_default_executor(ThreadPoolExecutor(sys.maxsize))  # Threads start only as they are needed.
        anyio.to_thread.current_default_thread_limiter().total_tokens = math.inf
