"""A Python callable as the agent."""

import inspect
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import msgspec

from evalmill._util.hooks import Hook, definition_of, describe, module_name_of, resolve, trouble_behind
from evalmill._util.jsonio import encode, well_formed
from evalmill._util.outages import as_outage, causes_of
from evalmill._util.threads import in_thread
from evalmill.config import Settings
from evalmill.context import Context
from evalmill.cost.reported import ReportedCosts
from evalmill.errors import AgentFault, Fault, TaskError, UsageError
from evalmill.execute.agent import Agent
from evalmill.models import Models
from evalmill.models.replies import FINISH
from evalmill.records import Reply, Task, Trace, text_of

BACKLOG = "_evalmill_backlog"
"""The attribute by which a function that queues its own work says how much it wants."""


class PythonAgent(Agent):
    opaque = True
    sees = ("category", "metadata", "context", "turns")
    turn_by_turn = True

    def __init__(self, code: Any, model: str | None, settings: Settings) -> None:
        from evalmill._util.code_fingerprint import source_fingerprint

        function = resolve(code, "agent") if isinstance(code, str) else code
        if isinstance(function, list | tuple):
            raise UsageError(
                "A run has one agent. Run each in a folder of its own, and then `compare` the two."
            )
        if inspect.isclass(function):
            raise UsageError(
                f"The agent {code} is a class. Name a function, or an instance that can be called."
            )
        offered = ["task", "input"] if _takes_task_first(function) else ["input", "task"]
        offered += ["ctx", "messages", *(["model"] if model else [])]
        offered += ["environment"] if settings.environment is not None else []
        self._hook = Hook(function, offered, "agent")
        if model and not self._hook.takes("model"):
            raise UsageError(
                "--model is given, but the agent has no `model` parameter to receive it. "
                "Add one, or name the judge with --judge-model."
            )
        self._model = model
        self._costs: ReportedCosts | None = None
        self.models = (model,) if model else ()
        self.name = _short_name(function) + (f"@{model}" if model else "")
        shaping = {
            "source": source_fingerprint(function),
            "model": model,
            "version": settings.version,
            "seed": settings.seed,
            **settings.tool_limits,
        }
        self.identity = {name: value for name, value in shaping.items() if value}

    @property
    def backlog(self) -> int:
        return int(getattr(self._hook.function, BACKLOG, int)())

    def verify(self, models: Models) -> None:
        for name in self.models:
            models.get(name).verify({})

    async def answer(self, task: Task, ctx: Context) -> str | Trace:
        budget = ctx.session.models.budget
        if not budget or ctx.session.batches:  # There, a turn that went alone would have a batch to itself.
            return await self._answer(task, ctx)
        self._costs = self._costs or ReportedCosts(budget)
        async with self._costs.turn(ctx) as returned:
            answer = await self._answer(task, ctx)
            returned += answer.calls if isinstance(answer, Trace) else ()
        return answer

    async def _answer(self, task: Task, ctx: Context) -> str | Trace:
        try:
            value = await self._hook(
                task=task,
                input=task.input,
                ctx=ctx,
                messages=task.messages,
                model=self._model,
                environment=ctx.environment,
            )
            return well_formed(value) if isinstance(value, str) else await _answer_in(value)
        except Exception as error:
            if trouble := None if trouble_behind(error) else _trouble_in(error):
                raise trouble from None
            raise


def _trouble_in(error: Exception) -> TaskError | None:
    """A service that the agent calls with a client of its own may be down, which is no wrong answer."""
    if isinstance(error, AttributeError) and inspect.iscoroutine(error.obj):
        error.obj.close()
        return AgentFault("crash", f"{describe(error)}. Await it, or in a sync agent use ctx.chat_sync.")
    return next(filter(None, map(as_outage, causes_of(error))), None)


async def _answer_in(value: Any) -> str | Trace:
    if inspect.isawaitable(value):
        return await _answer_in(await value)
    if isinstance(value, AsyncIterator):
        return _joined([piece async for piece in value])
    if isinstance(value, Iterator):
        return _joined(await in_thread(lambda: list(value)))
    if isinstance(value, Trace):
        return value
    if value is None:
        raise AgentFault("no_output", "The agent returned None.")
    if isinstance(value, Reply | str):
        return value.text if isinstance(value, Reply) else well_formed(value)
    if all(getattr(type(value), name) is getattr(object, name) for name in ("__str__", "__repr__")):
        raise _unreadable(value)
    if isinstance(text := getattr(value, "output_text", None), str) and text:  # OpenAI's Responses
        return well_formed(text)
    written = encode(value)
    return _said_in(msgspec.json.decode(written)) or written.decode()


def _said_in(data: Any) -> Trace | None:
    """The text of a provider's or a framework's reply, or else its ids and token counts would be graded."""
    match data:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            why = "content_filter" if message.get("refusal") else choice.get("finish_reason")
        case {"role": "assistant", "content": _} | {"type": "ai", "content": _}:
            message, about = data, data.get("response_metadata") or data
            why = about.get("finish_reason") or about.get("stop_reason")
        case _:
            return None
    match message.get("content"):
        case list(parts) if not all(isinstance(part, str | dict) for part in parts):
            return None
        case str() | list() | None if not (message.get("tool_calls") or why == "tool_use"):
            return Trace(text_of(message), finish_reason=FINISH.get(str(why).lower()))
    return None


def _joined(pieces: list[Any]) -> str:
    """A streamed answer."""
    for piece in pieces:
        if not isinstance(piece, str):
            raise _unreadable(piece)
    return well_formed("".join(pieces))


def _unreadable(value: Any) -> Fault:
    return Fault(
        "bad_output", f"The agent gave a {type(value).__name__}. Return or yield text, or return JSON data."
    )


def _takes_task_first(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    return any(parameter.annotation in (Task, "Task", "evalmill.Task") for parameter in [*parameters][:1])


def _short_name(function: Any) -> str:
    """The same whether the function is named on the command line or passed from the script that defines it."""
    definition = definition_of(function)
    module = module_name_of(definition)
    if module == "__main__":
        module = Path(getattr(inspect.getmodule(definition), "__file__", None) or module).stem
    return f"{module}:{definition.__name__.strip('<>')}"
