"""A model as the agent."""

from typing import Any

from evalmill.config import Settings
from evalmill.config.models import refuse_secret_params
from evalmill.context import Context
from evalmill.execute.agent import Agent
from evalmill.models import Model, Models
from evalmill.records import Task


def sampling_params(settings: Settings) -> dict[str, Any]:
    named = {name: getattr(settings, name) for name in ("max_tokens", "temperature", "top_p", "top_k")}
    refuse_secret_params(settings.params)
    return {name: value for name, value in named.items() if value is not None} | settings.params


class ModelAgent(Agent):
    """A model that is sent each case, in a tool loop if the task has tools."""

    kind = "model"
    sees = ("turns",)

    def __init__(self, model: Model, endpoint: str, settings: Settings) -> None:
        self.name = model.name
        self.models = (model.name,)
        self._system = settings.system
        self._params = sampling_params(settings)
        shaping = {"model": model.spec.model, "endpoint": endpoint, "system": self._system}
        self.identity = (
            {name: value for name, value in shaping.items() if value is not None}
            | model.spec.params
            | self._params
        )

    def verify(self, models: Models) -> None:
        models.get(self.name).verify(self._params)

    async def answer(self, task: Task, ctx: Context) -> str:
        if not (task.history or ctx.has_tools):
            return (await ctx.chat(self.name, task.input, system=self._system, **self._params)).text
        messages = [*ctx.conversation, task.messages[-1]] if task.history else task.input
        return (await ctx.tools.loop(self.name, messages, self._system, None, self._params)).text
