"""Choosing the agent, and the two that only hand over answers."""

import re
from typing import Any

from evalmill._util.hooks import resolve
from evalmill.config import Settings
from evalmill.config.adapters import AT_OPENAI, has_execute
from evalmill.config.addresses import is_url
from evalmill.context import Context
from evalmill.errors import Halted, UsageError
from evalmill.execute.agent import Agent
from evalmill.execute.model_agent import ModelAgent, sampling_params
from evalmill.execute.python_agent import PythonAgent
from evalmill.records import Failure, Task, Trace
from evalmill.store.manifest import VariantRecord

RECORDED = "recorded"

_BARE_ADDRESS = re.compile(r"[\w.-]+:\d+(/|$)")


class RecordedAgent(Agent):
    name = RECORDED
    concurrency = 1
    is_free = True

    def __init__(self) -> None:
        self.identity = {"agent": RECORDED}

    async def answer(self, task: Task, ctx: Context) -> str | Trace:
        if task.output is None:  # Whatever made the file lost this one, so it is no wrong answer.
            return Trace(
                failure=Failure("execute", "no_output", "The file has no recorded output for this case.")
            )
        return task.output


class StoredAgent(Agent):
    """Stands for an agent whose answers are all in the checkpoint, so that neither its code nor its key is needed."""

    concurrency = 1
    can_answer = False

    def __init__(self, variant: VariantRecord) -> None:
        self.name, self.identity = variant.name, variant.identity
        self.sees, self.opaque = variant.sees, variant.opaque

    async def answer(self, task: Task, ctx: Context) -> str:
        raise Halted("unanswered", "The run has no answer to this task yet.")


def is_remote(settings: Settings) -> bool:
    """With neither a model nor an agent, each case may still name its own."""
    return bool(
        is_url(settings.agent) or settings.adapter or not (settings.models or settings.agent is not None)
    )


def build_agents(settings: Settings, endpoints: dict[str, str]) -> list[Agent]:
    """One agent for each variant. `endpoints` has each model under test, by its full name."""
    agents = _agents(settings, endpoints)
    if settings.verbose:
        from evalmill.run.verbose import show_turns

        for agent in agents:
            show_turns(agent)
    return agents


def _agents(settings: Settings, endpoints: dict[str, str]) -> list[Agent]:
    is_model = settings.adapter in AT_OPENAI or (settings.agent is None and not settings.adapter)
    if not is_model and (settings.system is not None or sampling_params(settings)):
        raise UsageError(
            "--system and the sampling options apply to a --model, not to an --agent. Remove them."
        )
    if is_remote(settings):
        return _remote_agents(settings, settings.adapter, [*endpoints])
    if isinstance(settings.agent, str) and _BARE_ADDRESS.match(settings.agent):
        raise UsageError("An agent's URL starts with http:// or https://. Add that to --agent.")
    code = (
        resolve(settings.agent, "agent")
        if isinstance(settings.agent, str) and settings.agent != RECORDED
        else settings.agent
    )
    if has_execute(code):
        return _remote_agents(settings, code, [*endpoints])
    if settings.headers or settings.adapter_options:
        raise UsageError(
            "--header and --adapter-option apply to an agent behind a URL or an adapter. Remove them."
        )
    if code is None:
        return [ModelAgent(model, endpoint, settings) for model, endpoint in endpoints.items()]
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


def _remote_agents(settings: Settings, adapter: Any, models: list[str]) -> list[Agent]:
    from evalmill.http_agents.agent import NamedAdapter, RemoteAgent

    if settings.adapter and settings.agent is not None and not is_url(settings.agent):
        raise UsageError(
            "--adapter says how to talk to an agent's URL. Give --agent URL, or remove --adapter."
        )
    if adapter in AT_OPENAI:
        if others := [model for model in models if not model.startswith("openai/")]:
            raise UsageError(
                f"The Responses API is OpenAI's, and {others[0]} is not. Give --model openai/NAME."
            )
    elif models:
        raise UsageError(
            "An agent behind an adapter chooses its own model. Name the judge with --judge-model."
        )
    elif settings.tools or settings.mcp_servers:
        raise UsageError("An agent behind an adapter has its own tools. Remove --tool and --mcp-servers.")
    if not is_remote(settings):
        return [NamedAdapter(settings, adapter)]
    variants: list[str | None] = [*models] or [None]
    return [RemoteAgent(settings, adapter, settings.agent or "", model) for model in variants]
