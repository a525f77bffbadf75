"""A Python callable as the agent."""

import inspect
from pathlib import Path
from typing import Any

from evalmill._util.hooks import Hook, definition_of, describe, module_name_of, resolve
from evalmill._util.jsonio import well_formed
from evalmill._util.outages import as_outage
from evalmill.config import Settings
from evalmill.context import Context
from evalmill.errors import AgentFault, TaskError, UsageError, causes_of, own_error_behind
from evalmill.execute.agent import Agent
from evalmill.execute.replies import answer_in
from evalmill.execute.traced import reconciled, records_tool_calls
from evalmill.models import Model
from evalmill.records import Task, Trace, text_of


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
        self._definition, self._path = definition_of(function), settings.fields.get("output")
        self.models = (model.name,) if model else ()
        self.name = short_name(function) + (f"@{model.name}" if model else "")
        shaping = {
            "source": source_fingerprint(function),
            "model": model and model.name,
            "model_definition": model
            and not isinstance(model.reference, str)
            and [model.spec.model, model.endpoint, model.spec.params],
            "seed": settings.seed,
            "output_field": self._path,
            **settings.tool_limits,
        }
        self.identity = {name: value for name, value in shaping.items() if value}

    def shows_tool_calls(self, ctx: Context) -> bool:
        return self._hook.takes("ctx") and (ctx.has_tools or records_tool_calls(self._definition))

    async def answer(self, task: Task, ctx: Context) -> str | Trace:
        try:
            value = await self._hook(
                task=task,
                input=task.input,
                ctx=ctx,
                messages=task.messages,
                model=self._model,
                environment=ctx.environment,
            )
            if isinstance(value, str) and self._path is None and value[:1] != "{":
                return reconciled(well_formed(value), ctx.events)
            answer = await answer_in(value, text_of(task.messages[-1]), self._path)
            return answer if isinstance(value, Trace) else reconciled(answer, ctx.events)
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
