"""Job -> Trace: from the checkpoint if it is there, otherwise by running the agent."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio
import msgspec

from evalmill._util.clock import LOOK_EVERY_S
from evalmill._util.hooks import describe, is_stray, trouble_behind
from evalmill._util.redaction import redact
from evalmill.activity import Activity
from evalmill.context import Context, timed_out
from evalmill.errors import AgentFault, Halted, TaskError, UsageError
from evalmill.execute.agent import Agent
from evalmill.execute.conversation import User, converse
from evalmill.records import Failure, Job, Trace, Usage, text_of
from evalmill.session import Session
from evalmill.store.checkpoint import deserves_more_time

_ANSWER_TO_COME = Trace("An answer of some 100 words, from which a plan estimates the cost of judging. " * 7)

_SWEPT_PER_LOOK = 2000
"""With more, as when tasks wait for batches, sweeps are spaced out so that they cost no more."""

_UNFINISHED = {
    "length": Failure("execute", "truncated", "The answer was cut off at the token limit.", by_agent=True),
    "content_filter": Failure("execute", "refusal", "The model refused to answer.", by_agent=True),
}


class Executor:
    def __init__(self, agents: Sequence[Agent], session: Session, user: User | None = None) -> None:
        self._agents = {agent.name: agent for agent in agents}
        self._session = session
        self._timeout_s = session.settings.timeout
        self._concurrency = session.settings.concurrency
        self._user = user

    def concurrency(self) -> int:
        """Enough to keep the models' quotas full. An agent that we cannot see into never gets more than asked."""
        agents, wanted = self._agents.values(), self._session.models.width("agent")
        if self._concurrency and any(agent.opaque for agent in agents):
            return self._concurrency * len(agents) + sum(agent.backlog for agent in agents)
        return max(wanted, sum(agent.concurrency for agent in agents))

    async def enforce_timeouts(self) -> None:
        """One sweep serves all tasks: a timer each would have to be reset around every call."""
        while True:
            await anyio.sleep(LOOK_EVERY_S * max(1, len(self._session.timed) / _SWEPT_PER_LOOK))
            for scope, clock in self._session.timed.items():
                # A call in flight is paid for, and has a timeout of its own.
                if not clock.is_waiting and self._session.models.is_overdue(clock.elapsed_s):
                    scope.cancel()

    async def execute(self, job: Job) -> tuple[Job, Trace] | None:
        """None leaves the job pending."""
        trace = self.stored(job) or await self.run(Context(job, self._session, "agent"))
        return (job, trace) if trace else None

    def stored(self, job: Job) -> Trace | None:
        agent = self._agents[job.variant]
        trace = None if agent.is_free else self._session.checkpoint.answer(job)
        if trace and trace.failure and agent.can_answer:
            return None if deserves_more_time(trace.failure.kind, trace.latency_s, self._timeout_s) else trace
        return trace

    async def run(self, ctx: Context, read_state: Callable[[], Awaitable[Any]] | None = None) -> Trace | None:
        """`read_state` gives the final state of the task's environment, or raises a Fault."""
        job, session = ctx.job, self._session
        agent = self._agents[job.variant]
        if agent.is_free:
            return _trace(job, await agent.answer(job.task, ctx), ctx.activity, time.time(), None)
        if session.models.halted:
            return None
        if session.planned and (agent.opaque or read_state):
            session.planned("agent", Usage())
            return _ANSWER_TO_COME
        started_at = time.time()
        can_hang = agent.can_hang or ctx.activity.tools or self._user or session.announce
        outcome = await (self._attempt_in_time(agent, ctx) if can_hang else self._attempt(agent, ctx))
        if isinstance(outcome, Halted):
            return _ANSWER_TO_COME if session.planned else None
        trace = _trace(job, outcome, ctx.activity, started_at, ctx.activity.clock.elapsed_s)
        if read_state and _is_verdict(trace):
            trace = await _with_state(trace, read_state)
        if not session.planned and _is_verdict(trace):
            session.checkpoint.keep_answer(job, trace)
        return trace

    async def _attempt_in_time(self, agent: Agent, ctx: Context) -> str | Trace | TaskError:
        timed = self._session.timed
        with anyio.CancelScope() as scope:
            timed[scope] = ctx.activity.clock
            try:
                return await self._attempt(agent, ctx)
            finally:
                del timed[scope]
        return ctx.activity.outage or timed_out(self._timeout_s)

    async def _attempt(self, agent: Agent, ctx: Context) -> str | Trace | TaskError:
        outcome: str | Trace | TaskError
        task = ctx.job.task
        try:
            if agent.turn_by_turn and (task.turns or self._user):
                outcome = await converse(agent, ctx, self._user)
            elif self._session.announce:
                async with ctx:
                    outcome = await agent.answer(task, ctx)
            else:
                outcome = await agent.answer(task, ctx)
        except BaseException as error:
            if not (isinstance(error, Exception | SystemExit) or is_stray(error)):
                raise
            outcome = self._sort(error).with_traceback(None)  # Or it and its frames are garbage in a cycle.
        finally:
            ctx.activity.is_over = True
        return ctx.activity.outage or outcome

    def _sort(self, error: BaseException) -> TaskError:
        """Whose fault an exception is."""
        cause = trouble_behind(error)
        if isinstance(cause, UsageError):  # A model that the agent named cannot be used.
            self._session.models.halt("usage", str(cause))
            return Halted("usage", str(cause))
        return cause or AgentFault("crash", describe(error))


def not_set_up(ctx: Context, fault: TaskError) -> Trace:
    """The trace of a task whose environment could not be opened."""
    return _trace(ctx.job, Trace(failure=_failure("setup", fault)), ctx.activity, time.time(), None)


async def _with_state(trace: Trace, read_state: Callable[[], Awaitable[Any]]) -> Trace:
    try:
        state = await read_state()
    except TaskError as fault:
        return msgspec.structs.replace(trace, failure=_failure("setup", fault))
    return trace if state is None else msgspec.structs.replace(trace, state=state)


def _is_verdict(trace: Trace) -> bool:
    return trace.failure is None or trace.failure.by_agent


def _failure(stage: str, trouble: TaskError) -> Failure:
    by_agent = isinstance(trouble, AgentFault)
    return Failure(stage, trouble.kind, redact(trouble.message), by_agent, trouble.attempts)


def _trace(
    job: Job, outcome: str | Trace | TaskError, activity: Activity, started_at: float, latency_s: float | None
) -> Trace:
    messages = activity.messages or job.task.messages
    if isinstance(outcome, TaskError):
        outcome = Trace(failure=_failure("execute", outcome), turn_outputs=activity.turn_outputs)
    told = Trace(outcome) if isinstance(outcome, str) else outcome
    finish_reason = told.finish_reason
    is_timeout = told.failure is not None and told.failure.kind == "timeout"
    if told.output is not None and not told.messages:
        if not activity.messages or text_of(messages[-1]) != told.output:
            messages.append({"role": "assistant", "content": told.output})
        else:
            finish_reason = finish_reason or activity.finish_reason
    return msgspec.structs.replace(
        told,
        messages=told.messages or messages,
        tool_calls=told.tool_calls or activity.tool_calls,
        calls=activity.calls + told.calls,
        finish_reason=finish_reason,
        failure=told.failure or _UNFINISHED.get(finish_reason or ""),
        latency_s=None if activity.is_untimed and not is_timeout else latency_s,
        started_at=told.started_at or started_at,
    )
