"""What an agent or a check is handed: its task, and model calls that are paced, traced and remembered."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.lowlevel import EventLoopToken, current_token

from evalmill.clock import Clock
from evalmill.errors import Fault, Halted, Rejected, Trouble
from evalmill.jsonio import fingerprint
from evalmill.models import Model, Models
from evalmill.records import Call, Job, Message, Reply, Role, Task, ToolCall, Usage
from evalmill.store.checkpoint import Checkpoint, PaidReply, Step


@dataclass
class Session:
    """What all the tasks of one invocation share."""

    models: Models
    checkpoint: Checkpoint
    seed: int = 0
    planned: Callable[[Role, Usage], None] | None = None
    """When planning, no call is made: this hears of each that would be, with its likely usage."""
    loop: EventLoopToken = field(default_factory=current_token)


class Activity:
    """What one stage has done for one job so far."""

    __slots__ = ("asked", "calls", "clock", "is_over", "messages", "outage", "threads", "tool_calls")

    def __init__(self) -> None:
        self.clock = Clock()
        self.calls: list[Call] = []
        self.messages: list[Message] = []
        self.tool_calls: list[ToolCall] = []
        self.asked: dict[int, int] = {}
        """How often each request has been made."""
        self.threads: dict[str | None, list[Message]] = {}
        """Each agent's latest conversation."""
        self.is_over = False
        """A sync agent that timed out runs on in its thread, and must not go on spending."""
        self.outage: Trouble | None = None
        """It stands even if the agent catches it, since an answer made in an outage is no fair answer."""

    def note_conversation(self, agent: str | None, conversation: list[Message]) -> None:
        """Trace what is new in it: a chat resends its whole history with each call."""
        known = 0
        for old, new in zip(self.threads.get(agent, ()), conversation, strict=False):
            if old is not new and (old.get("role"), old.get("content")) != (
                new.get("role"),
                new.get("content"),
            ):
                break
            known += 1
        self.threads[agent] = conversation
        news = conversation[known:]
        self.messages += news if agent is None else [{**message, "agent": agent} for message in news]


class Context:
    __slots__ = ("activity", "agent", "environment", "job", "last_remembered", "role", "session")

    def __init__(
        self,
        job: Job,
        session: Session,
        role: Role,
        activity: Activity | None = None,
        agent: str | None = None,
    ) -> None:
        self.job = job
        self.session = session
        self.role = role
        self.agent = agent
        self.activity = activity or Activity()
        self.environment: Any = None
        self.last_remembered = False
        """Whether the last reply came from the checkpoint."""

    @property
    def task(self) -> Task:
        return self.job.task

    @property
    def variant(self) -> str:
        return self.job.variant

    @property
    def repeat(self) -> int:
        return self.job.repeat

    @property
    def planning(self) -> bool:
        return self.session.planned is not None

    def model(self, name: str) -> Model:
        return self.session.models.get(name)

    async def chat(
        self, model: str, messages: str | list[Message], *, system: str | None = None, **params: Any
    ) -> Reply:
        """Call a model. Other keywords, such as `max_tokens` or `tools`, go into the request."""
        conversation = [{"role": "user", "content": messages}] if isinstance(messages, str) else [*messages]
        if system is not None:
            conversation.insert(0, {"role": "system", "content": system})
        callee = self.session.models.get(model)
        reply = await self._reply(callee, {"messages": conversation, **params})
        is_agent = self.role == "agent"
        if is_agent:
            self.activity.note_conversation(self.agent, [*conversation, reply.message])
        self.activity.calls.append(
            Call(
                self.role,
                callee.name,
                reply.usage,
                reply.latency_s,
                reply.attempts,
                reply.finish_reason,
                self.agent,
                None if is_agent else reply.text,
                reported=False,
            )
        )
        return reply

    def chat_sync(
        self, model: str, messages: str | list[Message], *, system: str | None = None, **params: Any
    ) -> Reply:
        """`chat`, for a sync agent or check."""
        chat = functools.partial(self.chat, model, messages, system=system, **params)
        return anyio.from_thread.run(chat, token=self.session.loop)

    async def remember(self, what: Any, produce: Callable[[], Awaitable[tuple[Any, float]]]) -> Any:
        """Take a costly step once. `what` identifies it; `produce` gives its JSON data and its seconds of work.

        As in a model call, the task's clock stands still meanwhile, so `produce` needs its own timeout.
        """
        key, checkpoint = self._key("step", what), self.session.checkpoint
        if step := checkpoint.step(self.job, key):
            self.activity.clock.add(step.work_s)
            return step.value
        self._pause_for_call()
        try:
            value, latency_s = await produce()
        except BaseException as error:
            self._call_failed(error)
            raise
        checkpoint.keep_step(self.job, key, Step(value, self.activity.clock.call_ended(latency_s)))
        return value

    async def _reply(self, model: Model, request: dict[str, Any]) -> Reply:
        key, checkpoint = self._key(self.role, model.name, model.endpoint, request), self.session.checkpoint
        if paid := checkpoint.reply(self.job, key):
            self.activity.clock.add(paid.work_s)
            self.last_remembered = True
            return paid.reply
        if self.session.planned is not None:
            self.session.planned(self.role, model.estimate(request))
        self._pause_for_call()
        try:
            reply = await model.call(request, self.role)
        except BaseException as error:
            self._call_failed(error)
            raise
        work_s = self.activity.clock.call_ended(reply.latency_s)
        checkpoint.keep_reply(self.job, key, PaidReply(self.role, model.name, reply, work_s))
        self.last_remembered = False
        return reply

    def _key(self, *content: Any) -> int:
        """The same request made twice for one job is two calls, each with its own reply."""
        asked, request = self.activity.asked, fingerprint(*content)
        asked[request] = asked.get(request, 0) + 1
        return fingerprint(self.job.row_key, request, asked[request])

    def _pause_for_call(self) -> None:
        if self.session.planned is not None:
            raise Halted("planning", "A plan makes no call.")
        if self.activity.is_over:
            raise Halted("abandoned", "This task has ended.")
        self.activity.clock.call_started()

    def _call_failed(self, error: BaseException) -> None:
        self.activity.clock.call_ended(0)
        if isinstance(error, Fault | Halted) and not isinstance(error, Rejected):
            self.activity.outage = self.activity.outage or error
