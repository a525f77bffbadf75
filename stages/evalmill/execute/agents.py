"""The built-in agents, and choosing among them."""

import inspect
from pathlib import Path
from typing import Any

from evalmill.context import Context
from evalmill.errors import AgentFault, Halted, UsageError
from evalmill.execute.agent import Agent
from evalmill.hooks import Hook, definition_of, module_name_of, resolve
from evalmill.jsonio import encode, well_formed
from evalmill.models import Models
from evalmill.records import Reply, Task, Trace
from evalmill.settings.agent import AgentSettings
from evalmill.store.manifest import Variant

RECORDED = "recorded"


def sampling_params(settings: AgentSettings) -> dict[str, Any]:
    named = {name: getattr(settings, name) for name in ("max_tokens", "temperature", "top_p", "top_k")}
    return {name: value for name, value in named.items() if value is not None} | settings.params


class ModelAgent(Agent):
    concurrency = 1

    def __init__(self, model: str, endpoint: str, settings: AgentSettings) -> None:
        self.name = model
        self.models = (model,)
        self._system = settings.system
        self._params = sampling_params(settings)
        if reserved := {"model", "messages", "system", "stream", "n"} & settings.params.keys():
            raise UsageError(f"--param cannot set {min(reserved)!r}, which evalmill sets itself. Remove it.")
        shaping = {"model": model, "endpoint": endpoint, "system": self._system, "version": settings.version}
        self.identity = {name: value for name, value in shaping.items() if value is not None} | self._params

    def verify(self, models: Models) -> None:
        models.get(self.name).verify(self._params)

    async def answer(self, task: Task, ctx: Context) -> str:
        return (await ctx.chat(self.name, task.input, system=self._system, **self._params)).text


class PythonAgent(Agent):
    opaque = True
    sees = ("category", "metadata", "context", "turns")

    def __init__(self, code: Any, model: str | None, settings: AgentSettings, seed: int) -> None:
        from evalmill.source import source_fingerprint

        function = resolve(code, "agent") if isinstance(code, str) else code
        if inspect.isclass(function):
            raise UsageError(
                f"The agent {code} is a class. Name a function, or an instance that can be called."
            )
        offered = ["task", "input"] if _takes_task_first(function) else ["input", "task"]
        self._hook = Hook(function, [*offered, "ctx", "messages", *(["model"] if model else [])], "agent")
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
            "seed": seed,
        }
        self.identity = {name: value for name, value in shaping.items() if value}

    def verify(self, models: Models) -> None:
        for name in self.models:
            models.get(name).verify({})

    async def answer(self, task: Task, ctx: Context) -> str | Trace:
        value = await self._hook(
            task=task, input=task.input, ctx=ctx, messages=task.messages, model=self._model
        )
        if value is None:
            raise AgentFault("no_output", "The agent returned None.")
        if isinstance(value, Trace):
            return value
        if isinstance(value, Reply):
            return value.text
        return well_formed(value) if isinstance(value, str) else encode(value).decode()


class RecordedAgent(Agent):
    name = RECORDED
    concurrency = 1
    is_free = True

    def __init__(self) -> None:
        self.identity = {"agent": RECORDED}

    async def answer(self, task: Task, ctx: Context) -> str:
        return task.output or ""


class StoredAgent(Agent):
    """Stands for an agent whose answers are all in the checkpoint, so that neither its code nor its key is needed."""

    concurrency = 1

    def __init__(self, variant: Variant) -> None:
        self.name, self.identity = variant.name, variant.identity
        self.sees, self.opaque = variant.sees, variant.opaque

    async def answer(self, task: Task, ctx: Context) -> str:
        raise Halted("unanswered", "The run has no answer to this task yet.")


def build_agents(settings: AgentSettings, endpoints: dict[str, str], seed: int) -> list[Agent]:
    """One agent for each variant. `endpoints` has each model under test, by its full name."""
    if settings.agent is None:
        if not endpoints:
            raise UsageError("There is nothing to test. Give --model PROVIDER/NAME, or --agent.")
        return [ModelAgent(model, endpoint, settings) for model, endpoint in endpoints.items()]
    if settings.system is not None or sampling_params(settings):
        raise UsageError(
            "--system and the sampling options apply to a --model, not to an --agent. Remove them."
        )
    if settings.agent != RECORDED:
        models: list[str | None] = [*endpoints] or [None]
        return [PythonAgent(settings.agent, model, settings, seed) for model in models]
    if endpoints:
        raise UsageError(
            "--agent recorded calls no model. Name the judge with --judge-model instead of --model."
        )
    if settings.repeats > 1:
        raise UsageError("Recorded tries come from the file's `repeat` field. Remove --repeats.")
    return [RecordedAgent()]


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
