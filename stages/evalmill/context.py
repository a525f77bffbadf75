"""What an agent or a check is handed: its task, and model calls that are paced, traced and remembered."""

import functools
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Self, TypeVar

import anyio
from msgspec.structs import replace

from evalmill._util.clock import LOOK_EVERY_S, Clock
from evalmill._util.hooks import describe, trouble_behind
from evalmill._util.jsonio import fingerprint, plain
from evalmill._util.threads import on_loop
from evalmill.activity import Activity
from evalmill.errors import AgentFault, Fault, Halted, Rejected, TaskError
from evalmill.models import Model
from evalmill.records import Call, Job, Message, Reply, Role, Task, ToolCall, Usage
from evalmill.session import Session
from evalmill.store.checkpoint import PaidReply, Step

if TYPE_CHECKING:
    from evalmill.tools.toolbox import Tools

T = TypeVar("T")

_SIMULATORS = ("user", "tool")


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

    @property
    def turn(self) -> int:
        """How many of the user's messages have been answered."""
        return len(self.activity.turn_outputs)

    @property
    def scratch(self) -> dict[str, Any]:
        """The agent's own, from one turn of this task to the next."""
        return self.activity.scratch

    @property
    def conversation(self) -> list[Message]:
        """What this agent last sent to a model and got back, tool calls included."""
        return list(self.activity.threads.get(self.agent, ()))

    @property
    def tools(self) -> "Tools":
        from evalmill.tools.toolbox import Tools

        return Tools(self, self.activity.tools)

    def seed(self, name: str, per_repeat: bool = True) -> int:
        """A 31-bit seed for one component of this task, the same as MASEval derives."""
        parts = [self.session.settings.seed, self.task.id, *([self.repeat] if per_repeat else []), name]
        return seed_from(parts)

    def as_agent(self, name: str) -> "Context":
        """For one of several agents: what is done through it is traced under that name.

        Callbacks hear of that agent's start and end if it is used in a `with` or `async with` block.
        """
        return self._view("agent", name)

    def as_role(self, role: Role) -> "Context":
        """For a simulated `user` or `tool`: its calls are neither timed nor costed as the agent's."""
        return self._view(role, None)

    def _view(self, role: Role, agent: str | None) -> "Context":
        view = Context(self.job, self.session, role, self.activity, agent)
        view.environment = self.environment
        return view

    async def __aenter__(self) -> Self:
        await self._announce("agent_start")
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.session.announce:
            with anyio.CancelScope(shield=True):  # An agent that timed out has ended too.
                await self._announce("agent_end")

    def __enter__(self) -> Self:
        return self.wait_for(self.__aenter__)

    def __exit__(self, *_: object) -> None:
        self.wait_for(self.__aexit__)

    async def _announce(self, event: str) -> None:
        if self.session.announce:
            clock = self.activity.clock
            clock.call_started()
            try:
                await self.session.announce(event, self.job, agent=self.agent or self.variant)
            finally:
                clock.call_ended(0)

    def record(self, *items: Message | ToolCall | Usage, model: str | None = None) -> None:
        """Trace messages, tool calls and the usage of model calls that did not go through this context."""
        activity, agent = self.activity, self.agent
        for item in items:
            if isinstance(item, ToolCall):
                arguments, result = plain([item.arguments, item.result])
                activity.tool_calls.append(
                    replace(
                        item, arguments=arguments, result=result, agent=item.agent or agent, turn=self.turn
                    )
                )
            elif isinstance(item, Usage):
                activity.calls.append(Call(self.role, model, item, agent=agent))
            elif isinstance(item, dict):
                activity.messages.append(plain(item if agent is None else {**item, "agent": agent}))
            else:
                raise TypeError(f"ctx.record takes messages, ToolCall and Usage, not {type(item).__name__}.")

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
            self.activity.is_untimed |= not reply.latency_s
            self.activity.note_conversation(self.agent, [*conversation, reply.message])
        self.activity.calls.append(
            Call(
                self.role,
                callee.name,
                reply.usage,
                reply.latency_s or None,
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
        return self.wait_for(functools.partial(self.chat, model, messages, system=system, **params))

    async def use_tools(
        self,
        model: str,
        messages: str | list[Message],
        *,
        system: str | None = None,
        tools: Iterable[Any] | None = None,
        max_turns: int | None = None,
        **params: Any,
    ) -> Reply:
        """`chat`, carrying out the model's tool calls until it answers.

        `tools` holds names of the task's tools, and other functions. By default it is all the task's tools.
        """
        chosen = self.tools if tools is None else self.tools.select(tools)
        return await chosen.loop(model, messages, system, max_turns, params)

    def use_tools_sync(self, model: str, messages: str | list[Message], **options: Any) -> Reply:
        """`use_tools`, for a sync agent."""
        return self.wait_for(functools.partial(self.use_tools, model, messages, **options))

    def wait_for(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """From sync code: run an async function on the run's event loop."""
        return on_loop(self.session.loop, work)

    def blame(self, error: BaseException, kind: str, who: str) -> TaskError:
        """What an exception from a simulator or an environment means: never the agent's failure."""
        cause = trouble_behind(error)
        if not isinstance(cause, TaskError | None):  # It named a model that cannot be used.
            self.session.models.halt("usage", str(cause))
            cause = Halted("usage", str(cause))
        trouble = (
            cause if isinstance(cause, Fault | Halted) else Fault(kind, f"{who} raised {describe(error)}")
        )
        self.activity.outage = self.activity.outage or trouble
        return trouble

    @contextmanager
    def off_the_clock(self) -> Iterator[anyio.CancelScope]:
        """For work that is not the agent's, such as a simulated user's or a check's: it has its own timeout."""
        activity, agents_clock = self.activity, self.activity.clock
        agents_clock.call_started()
        with anyio.CancelScope() as scope:
            activity.clock = self.session.timed[scope] = Clock()
            try:
                yield scope
            finally:
                del self.session.timed[scope]
                activity.clock = agents_clock
                agents_clock.call_ended(0)

    async def remember(self, what: Any, produce: Callable[[], Awaitable[tuple[Any, float]]]) -> Any:
        """Take a costly step once. `what` identifies it; `produce` gives its JSON data and its seconds of work.

        As in a model call, the task's clock stands still meanwhile, so `produce` needs its own timeout.
        """
        key, checkpoint = self._key("step", what), self.session.checkpoint
        if step := checkpoint.step(self.job, key):
            self.activity.clock.add(step.work_s)
            return step.value
        if self._is_overdue():
            await self._time_out()
        self._pause_for_call()
        try:
            value, latency_s = await produce()
        except BaseException as error:
            self._call_failed(error)
            raise
        work_s = self.activity.clock.call_ended(charge_for(self.role, latency_s))
        checkpoint.keep_step(self.job, key, Step(value, work_s))
        if self.session.relay:
            await self.session.relay.caught_up()
        return value

    async def _reply(self, model: Model, request: dict[str, Any]) -> Reply:
        key, checkpoint = self._key(self.role, model.name, model.endpoint, request), self.session.checkpoint
        if paid := checkpoint.reply(self.job, key):
            self.activity.clock.add(paid.work_s)
            self.last_remembered = True
            return paid.reply
        if self.session.planned is not None:
            self.session.planned(self.role, model.estimate(request))
        if self._is_overdue():
            await self._time_out()
        self._pause_for_call()
        batches = self.session.batches
        try:
            if kept := batches and await batches.call(model, request, self.role, self.job.row_key, key):
                reply = kept
            elif relay := self.session.relay:
                reply = await relay.call(self.job, key, model.name, request, self.role)
            else:
                reply = await model.call(request, self.role)
        except BaseException as error:
            # Anything else that a transport raises is no doing of the agent's, so it must not read as its crash.
            if isinstance(error, Exception) and trouble_behind(error) is None:
                self._call_failed(
                    fault := Fault("transport", f"Calling {model.name} raised {describe(error)}")
                )
                raise fault from error
            self._call_failed(error)
            raise
        work_s = self.activity.clock.call_ended(charge_for(self.role, reply.latency_s))
        if not kept:
            checkpoint.keep_reply(self.job, key, PaidReply(self.role, model.name, reply, work_s))
        self.last_remembered = False
        return reply

    def _key(self, *content: Any) -> int:
        """The same request made twice for one job is two calls, each with its own reply."""
        asked, request = self.activity.asked, fingerprint(*content)
        asked[request] = asked.get(request, 0) + 1
        return fingerprint(self.job.row_key, request, asked[request])

    def _is_overdue(self) -> bool:
        """The sweep spares a task that is in a call, and so would miss one that goes from call to call."""
        return self.role == "agent" and self.session.models.is_overdue(self.activity.clock.elapsed_s)

    async def _time_out(self) -> None:
        await anyio.sleep(2 * LOOK_EVERY_S)  # Lets the sweep end an agent that catches every exception.
        raise timed_out(self.session.settings.timeout)

    def _pause_for_call(self) -> None:
        if self.session.planned is not None:
            raise Halted("planning", "A plan makes no call.")
        if self.activity.is_over:
            raise Halted("abandoned", "This task has ended.")
        self.activity.clock.call_started()

    def _call_failed(self, error: BaseException) -> None:
        self.activity.clock.call_ended(0)
        may_adapt = isinstance(error, Rejected) and self.role not in _SIMULATORS
        if isinstance(error, Fault | Halted) and not may_adapt:
            self.activity.outage = self.activity.outage or error


def charge_for(role: Role, latency_s: float) -> float:
    """What a call adds to its task's clock."""
    return 0 if role in _SIMULATORS else latency_s


def seed_from(parts: Iterable[object]) -> int:
    return int.from_bytes(sha256(":".join(map(str, parts)).encode()).digest()[:4]) & 0x7FFFFFFF


def timed_out(timeout_s: float) -> AgentFault:
    return AgentFault("timeout", f"The agent had not answered after {timeout_s:g} s of work.")
