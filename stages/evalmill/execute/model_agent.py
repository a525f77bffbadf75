"""A model as the agent."""

from typing import Any

from evalmill._util.redaction import is_secret_name
from evalmill.config import Settings
from evalmill.context import Context
from evalmill.errors import UsageError
from evalmill.execute.agent import Agent
from evalmill.models import Models
from evalmill.records import Task


def sampling_params(settings: Settings) -> dict[str, Any]:
    named = {name: getattr(settings, name) for name in ("max_tokens", "temperature", "top_p", "top_k")}
    _refuse_secrets(settings.params)
    return {name: value for name, value in named.items() if value is not None} | settings.params


def _refuse_secrets(params: dict[str, Any]) -> None:
    for name, value in params.items():
        if isinstance(value, dict):
            _refuse_secrets(value)
        elif isinstance(value, str) and is_secret_name(str(name)) and name != "prompt_cache_key":
            raise UsageError(
                f"--param is stored in the run folder, so it cannot hold the secret {name!r}. "
                "Set the provider's key in the environment."
            )


class ModelAgent(Agent):
    concurrency = 1
    can_hang = False
    sees = ("turns",)
    turn_by_turn = True

    def __init__(self, model: str, endpoint: str, settings: Settings) -> None:
        self.name = model
        self.models = (model,)
        self._system = settings.system
        self._params = sampling_params(settings)
        shaping = {"model": model, "endpoint": endpoint, "system": self._system, "version": settings.version}
        self.identity = {name: value for name, value in shaping.items() if value is not None} | self._params

    def verify(self, models: Models) -> None:
        models.get(self.name).verify(self._params)

    async def answer(self, task: Task, ctx: Context) -> str:
        if not (ctx.activity.tools or task.history):
            return (await ctx.chat(self.name, task.input, system=self._system, **self._params)).text
        messages = [*ctx.conversation, task.messages[-1]] if task.history else task.input
        return (await ctx.tools.loop(self.name, messages, self._system, None, self._params)).text
