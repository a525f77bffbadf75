"""Choosing the agent, and the two that only hand over answers."""

from evalmill.context import Context
from evalmill.errors import Halted, UsageError
from evalmill.execute.agent import Agent
from evalmill.execute.model_agent import ModelAgent, sampling_params
from evalmill.execute.python_agent import PythonAgent
from evalmill.records import Task
from evalmill.settings import Settings
from evalmill.store.manifest import Variant

RECORDED = "recorded"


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


def build_agents(settings: Settings, endpoints: dict[str, str]) -> list[Agent]:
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
        return [PythonAgent(settings.agent, model, settings) for model in models]
    if endpoints:
        raise UsageError(
            "--agent recorded calls no model. Name the judge with --judge-model instead of --model."
        )
    if settings.repeats > 1:
        raise UsageError("Recorded tries come from the file's `repeat` field. Remove --repeats.")
    return [RecordedAgent()]
