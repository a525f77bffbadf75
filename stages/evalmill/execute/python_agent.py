"""A Python callable as the agent."""

import inspect
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from evalmill._util.hooks import Hook, definition_of, describe, module_name_of, resolve
from evalmill._util.jsonio import encode, loads_exact, well_formed
from evalmill._util.outages import as_outage
from evalmill._util.threads import in_thread
from evalmill.config import Settings
from evalmill.context import Context
from evalmill.cost.reported import ReportedCosts, known_cost
from evalmill.errors import AgentFault, Fault, TaskError, UsageError, causes_of, own_error_behind
from evalmill.execute.agent import Agent
from evalmill.models import Model
from evalmill.models.replies import FINISH
from evalmill.records import Call, Reply, Task, Trace, Usage, text_of


class PythonAgent(Agent):
    """A function, or an object that can be called, which gets the arguments that it names."""

    def __init__(self, code: Any, model: Model | None, settings: Settings) -> None:
        from evalmill._util.code_fingerprint import source_fingerprint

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
        self._model = model.name if model else None
        self._costs: ReportedCosts | None = None
        self.models = (model.name,) if model else ()
        self.name = short_name(function) + (f"@{model.name}" if model else "")
        shaping = {
            "source": source_fingerprint(function),
            "model": model and model.name,
            "model_definition": model
            and not isinstance(model.reference, str)
            and [model.spec.model, model.endpoint, model.spec.params],
            "seed": settings.seed,
            **settings.tool_limits,
        }
        self.identity = {name: value for name, value in shaping.items() if value}

    async def answer(self, task: Task, ctx: Context) -> str | Trace:
        budget = ctx.models.budget
        if not budget or ctx.settings.batch:  # There, a turn that went alone would have a batch to itself.
            return await self._answer(task, ctx)
        costs = self._costs = self._costs or ReportedCosts(budget, calls_models=True)
        with ctx.clock_paused():
            charged = await costs.admit()
        start, returned = len(ctx.events), list[Call]()
        try:
            answer = await self._answer(task, ctx)
            returned = answer.calls if isinstance(answer, Trace) else []
            return answer
        finally:
            reported = [call for call in (*ctx.events.calls(start), *returned) if call.reported]
            costs.settle(charged, [Call(usage=Usage(cost_usd=known_cost(reported)[0]))])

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
            if fault := None if own_error_behind(error) else _fault_in(error):
                raise fault from None
            raise


def _fault_in(error: Exception) -> TaskError | None:
    """The outage behind an exception, which is no wrong answer, or a better message for a common slip."""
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
    return _said_in(loads_exact(written)) or written.decode()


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


def short_name(function: Any) -> str:
    """A function's name as an agent, the same on the command line as in the script that defines it."""
    definition = definition_of(function)
    module = module_name_of(definition)
    if module == "__main__":
        module = Path(getattr(inspect.getmodule(definition), "__file__", None) or module).stem
    return f"{module}:{definition.__name__.strip('<>')}"
