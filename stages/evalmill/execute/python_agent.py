"""A Python callable as the agent."""

import inspect
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from evalmill.context import Context
from evalmill.errors import AgentFault, Fault, UsageError
from evalmill.execute.agent import Agent
from evalmill.hooks import Hook, definition_of, in_thread, module_name_of, resolve
from evalmill.jsonio import encode, well_formed
from evalmill.models import Models
from evalmill.records import Reply, Task, Trace
from evalmill.settings import Settings


class PythonAgent(Agent):
    opaque = True
    sees = ("category", "metadata", "context", "turns")
    turn_by_turn = True

    def __init__(self, code: Any, model: str | None, settings: Settings) -> None:
        from evalmill.source import source_fingerprint

        function = resolve(code, "agent") if isinstance(code, str) else code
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

    def verify(self, models: Models) -> None:
        for name in self.models:
            models.get(name).verify({})

    async def answer(self, task: Task, ctx: Context) -> str | Trace:
        value = await self._hook(
            task=task,
            input=task.input,
            ctx=ctx,
            messages=task.messages,
            model=self._model,
            environment=ctx.environment,
        )
        return well_formed(value) if isinstance(value, str) else await _answer_in(value)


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
    return encode(value).decode()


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
