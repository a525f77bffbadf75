"""What an invocation is asked to do, validated in full before anything is written or spent."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any

from evalmill._util.terminal import say
from evalmill.config import Settings
from evalmill.errors import UsageError
from evalmill.execute.agent import Agent
from evalmill.execute.agents import RECORDED, StoredAgent, build_agents
from evalmill.judge.grader import Grader
from evalmill.models import Models, qualify
from evalmill.records import Task, text_of
from evalmill.run.callbacks import Callbacks
from evalmill.setup.jobs import Ticket, tickets
from evalmill.store.keys import JobMaker
from evalmill.store.manifest import Manifest, VariantRecord
from evalmill.store.spool import Spool

if TYPE_CHECKING:
    from evalmill.run.task_resources import TaskResources


@dataclass(frozen=True)
class RunRequest:
    command: str
    settings: Settings
    tasks: Callable[[], Iterable[Task]]
    case_names: list[str]
    waits_for_tasks: bool = False
    """They come from an async iterable, so `tasks` must run in a worker thread."""
    continues: Manifest | None = None
    """The run that `resume` or `rejudge` was given."""
    stored_answers_only: bool = False
    endpoints: dict[str, str] = field(default_factory=dict)
    """Those that the run was started with, where it must keep to them."""


class PreparedRun:
    def __init__(self, order: RunRequest, spool: Spool) -> None:
        self.order = order
        self.spool = spool
        self.settings = settings = _with_full_model_names(order.settings)
        self.models = Models(settings)
        self.agents = self._agents()
        self.grader = Grader(settings, next(iter(settings.models), None))
        self.callbacks = Callbacks(settings, is_continued=order.continues is not None)
        self.equipment = self._equipment()

    @property
    def components(self) -> dict[str, Any]:
        """For the manifest."""
        own = {name: config for agent in self.agents for name, config in agent.components().items()}
        return own | (self.equipment.components if self.equipment else {})

    def _equipment(self) -> "TaskResources | None":
        settings = self.settings
        if self.grader.needs_environment and settings.environment is None:
            raise UsageError("A check asks for `environment`, and there is none. Give --environment.")
        if self.grader.needs_environment and self.order.command == "rejudge":
            raise UsageError(
                "A check asks for the live `environment`, and only its final state is stored. Have the check "
                "take `state`, or use `evalmill run`, which takes the agent through each task again."
            )
        is_wanted = (
            settings.tools or settings.mcp_servers or (settings.environment, settings.user) != (None, None)
        )
        if not is_wanted or not self.agents[0].can_answer:
            return None
        from evalmill.run.task_resources import TaskResources

        return TaskResources(settings, self.agents)

    async def equip(self) -> None:
        """Complete the agents' identities, for which MCP servers must be asked for their tools."""
        if self.equipment:
            await self.equipment.fit(self._endpoints(self.equipment.models))

    def _agents(self) -> list[Agent]:
        order, settings = self.order, self.settings
        if order.continues and order.stored_answers_only and settings.agent != RECORDED:
            return [StoredAgent(variant) for variant in order.continues.variants]
        return build_agents(settings, self._endpoints(settings.models))

    def _endpoints(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self.order.endpoints.get(name) or self.models.get(name).endpoint for name in names}

    def take_tasks(self) -> None:
        admissions = [self.grader.admit, *(agent.admit for agent in self.agents)]
        for task in self.order.tasks():
            try:
                for admit in admissions:
                    admit(task)
            except UsageError as error:
                raise UsageError(
                    f"Case {task.id!r} ({text_of(task.messages[-1])[:40]!r}): {error}"
                ) from error
            self.spool.add(task)
        if self.settings.rubric and not self.grader.models:
            say("No check calls a judge, so --rubric has no effect. Add --check judge to use it.")
        if self.settings.until_decided:
            self.spool.shuffle(self.settings.seed)

    @property
    def endpoints(self) -> dict[str, str]:
        return self._endpoints(
            [*(name for agent in self.agents for name in agent.models), *self._other_models]
        )

    @property
    def _other_models(self) -> list[str]:
        return [*self.grader.models, *(self.equipment.models if self.equipment else ())]

    @property
    def variants(self) -> list[VariantRecord]:
        total = self.spool.count * self.settings.repeats
        return [
            VariantRecord(agent.name, total, agent.identity, agent.sees, agent.opaque)
            for agent in self.agents
        ]

    @property
    def judging(self) -> dict[str, Any]:
        """All that shapes a verdict, the task and its answer aside."""
        judges = self._endpoints(self.grader.models)
        return self.grader.identity | ({"judge_endpoints": judges} if judges else {})

    def tickets(self, is_kept: bytes = b"") -> Iterator[Ticket]:
        makers = [JobMaker(variant, self.judging) for variant in self.variants]
        every = tickets(self.spool, makers, self.settings.repeats)
        return compress(every, (not kept for kept in is_kept)) if is_kept else every

    def verify(self, agents_have_work: bool) -> None:
        """What only matters if calls are to be made: keys, prices and endpoints."""
        for name, endpoint in self.endpoints.items():
            if (current := self.models.get(name).endpoint) != endpoint:
                raise UsageError(
                    f"This run calls {name} at {endpoint}, but the environment now points to {current}. "
                    "Set the base URL back to resume it, or use `evalmill run` to redo its calls at the new one."
                )
        for agent in self.agents if agents_have_work or self.grader.needs_environment else ():
            agent.verify(self.models)
        for name in self._other_models if agents_have_work else self.grader.models:
            self.models.get(name).verify({})
        if self.settings.batch:
            from evalmill.batch.stages import verify_batching

            verify_batching(self, self.endpoints if agents_have_work else self.grader.models)


def _with_full_model_names(settings: Settings) -> Settings:
    models = tuple(qualify(name, settings.provider) for name in settings.models)
    if len(set(models)) < len(models):
        raise UsageError("The same --model is given twice. For more tries of one model, use --repeats.")
    judges = tuple(_judge_name(name, settings.provider) for name in settings.judge_models)
    return dataclasses.replace(settings, models=models, judge_models=judges)


def _judge_name(name: str, provider: str | None) -> str:
    """A judge is often another provider's model, so `--provider` only names one that is otherwise unknown."""
    try:
        return qualify(name, None)
    except UsageError:
        return qualify(name, provider)
