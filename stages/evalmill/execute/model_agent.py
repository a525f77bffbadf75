"""A model as the agent."""

from typing import Any

from evalmill.config import Settings
from evalmill.config.models import refuse_secret_params
from evalmill.context import Context
from evalmill.execute.agent import Agent
from evalmill.models import Model, Models
from evalmill.records import Task, ToolCall
from evalmill.tools.tool import Tool

_NO_ARGUMENTS = {"type": "object", "properties": {}}


def sampling_params(settings: Settings) -> dict[str, Any]:
    named = {name: getattr(settings, name) for name in ("max_tokens", "temperature", "top_p", "top_k")}
    refuse_secret_params(settings.params)
    return {name: value for name, value in named.items() if value is not None} | settings.params


class ModelAgent(Agent):
    """A model that is sent each case, in a tool loop if the task has tools."""

    kind = "model"
    sees = ("turns", "tools")

    def __init__(self, model: Model, endpoint: str, settings: Settings) -> None:
        self.name = model.name
        self.models = (model.name,)
        self._system = settings.system
        self._has_tools = bool(settings.tools or settings.mcp_servers)
        self._params = sampling_params(settings)
        self._declares_tools = "tools" in model.spec.params | self._params
        shaping = {"model": model.spec.model, "endpoint": endpoint, "system": self._system}
        self.identity = (
            {name: value for name, value in shaping.items() if value is not None}
            | model.spec.params
            | self._params
        )

    def verify(self, models: Models) -> None:
        model = models.get(self.name)
        model.verify(self._params)
        if self._has_tools and (
            params := model.spec.params | self._params
        ):  # Tools may change the API that is called.
            model.transport.check_params(
                {"tools": [_mock({"name": "any", "parameters": _NO_ARGUMENTS}).schema]} | params
            )

    def shows_tool_calls(self, ctx: Context) -> bool:
        return True

    async def answer(self, task: Task, ctx: Context) -> str:
        if not (task.history or ctx.has_tools or task.tools or self._declares_tools):
            return (await ctx.chat(self.name, task.input, system=self._system, **self._params)).text
        messages = [*ctx.conversation, task.messages[-1]] if task.history else task.input
        own = [each for each in task.tools if each["name"] not in ctx.tools]
        tools, params = ctx.tools, self._params
        if ctx.has_tools or any("mock_response" in each for each in own):
            tools = tools.select([*tools, *map(_mock, own)]) if own else tools
        elif own:  # Nothing could answer a call, so the call is the answer.
            params = params | {
                "tools": [*params.get("tools", ()), *({"type": "function", "function": it} for it in own)]
            }
        reply = await tools.loop(self.name, messages, self._system, None, params)
        for call in () if tools else reply.message.get("tool_calls") or ():
            function = call.get("function") or {}
            ctx.record(
                ToolCall(
                    str(function.get("name")), function.get("arguments"), id=call.get("id"), turn=ctx.turn
                )
            )
        return reply.text


def _mock(definition: dict[str, Any]) -> Tool:
    async def respond(**arguments: Any) -> Any:
        return definition.get("mock_response", "Done.")

    described = {"description": definition.get("description", ""), "parameters": definition["parameters"]}
    return Tool(respond, name=definition["name"], **described)
