"""Job -> Trace: from the checkpoint if it is there, otherwise by running the agent."""

import time
from collections.abc import Sequence

import anyio
import msgspec

from evalmill.clock import Clock
from evalmill.context import Activity, Context, Session
from evalmill.errors import AgentFault, Halted, Trouble, UsageError
from evalmill.execute.agent import Agent
from evalmill.hooks import describe
from evalmill.records import Failure, Job, Trace, Usage, text_of
from evalmill.redaction import redact
from evalmill.store.checkpoint import deserves_more_time

_LOOK_EVERY_S = 0.05

_ANSWER_TO_COME = Trace("An answer of some 100 words, from which a plan estimates the cost of judging. " * 7)

_UNFINISHED = {
    "length": Failure("execute", "truncated", "The answer was cut off at the token limit.", by_agent=True),
    "content_filter": Failure("execute", "refusal", "The model refused to answer.", by_agent=True),
}


class Executor:
    def __init__(
        self, agents: Sequence[Agent], session: Session, timeout_s: float, concurrency: int | None
    ) -> None:
        self._agents = {agent.name: agent for agent in agents}
        self._session = session
        self._timeout_s = timeout_s
        self._concurrency = concurrency
        self._running: dict[anyio.CancelScope, Clock] = {}

    def concurrency(self) -> int:
        """Enough to keep the models' quotas full. An agent that we cannot see into never gets more than asked."""
        agents, wanted = self._agents.values(), self._session.models.width("agent")
        if self._concurrency and any(agent.opaque for agent in agents):
            return self._concurrency * len(agents)
        return max(wanted, sum(agent.concurrency for agent in agents))

    async def enforce_timeouts(self) -> None:
        """One sweep serves all tasks: a timer each would have to be reset around every call."""
        while True:
            await anyio.sleep(_LOOK_EVERY_S)
            for scope, clock in self._running.items():
                # A call in flight is paid for, and has a timeout of its own.
                if clock.elapsed_s > self._timeout_s and not clock.is_waiting:
                    scope.cancel()

    async def execute(self, job: Job) -> tuple[Job, Trace] | None:
        """None leaves the job pending."""
        agent, session = self._agents[job.variant], self._session
        ctx = Context(job, session, "agent")
        if agent.is_free:
            return job, _trace(job, await agent.answer(job.task, ctx), ctx.activity, time.time(), None)
        if (trace := session.checkpoint.answer(job)) and not self._deserves_more_time(trace):
            return job, trace
        if session.models.halted:
            return None
        if session.planned and agent.opaque:
            session.planned("agent", Usage())
            return job, _ANSWER_TO_COME
        started_at = time.time()
        outcome = await self._attempt(agent, ctx)
        if isinstance(outcome, Halted):
            return (job, _ANSWER_TO_COME) if session.planned else None
        trace = _trace(job, outcome, ctx.activity, started_at, ctx.activity.clock.elapsed_s)
        if not session.planned and (trace.failure is None or trace.failure.by_agent):
            session.checkpoint.keep_answer(job, trace)
        return job, trace

    def _deserves_more_time(self, trace: Trace) -> bool:
        return bool(
            trace.failure and deserves_more_time(trace.failure.kind, trace.latency_s, self._timeout_s)
        )

    async def _attempt(self, agent: Agent, ctx: Context) -> str | Trace | Trouble:
        outcome: str | Trace | Trouble | None = None
        with anyio.CancelScope() as scope:
            self._running[scope] = ctx.activity.clock
            try:
                outcome = await agent.answer(ctx.task, ctx)
            except (Exception, SystemExit) as error:
                outcome = self._sort(error)
            finally:
                del self._running[scope]
                ctx.activity.is_over = True
        if outcome is None:
            outcome = AgentFault(
                "timeout", f"The agent had not answered after {self._timeout_s:g} s of work."
            )
        return ctx.activity.outage or outcome

    def _sort(self, error: BaseException) -> Trouble:
        """Whose fault an exception is. Frameworks wrap ours in theirs, so its causes count too."""
        cause: BaseException | None = error
        while cause:
            if isinstance(cause, Trouble):
                return cause
            if isinstance(cause, UsageError):  # A model that the agent named cannot be used.
                self._session.models.halt("usage", str(cause))
                return Halted("usage", str(cause))
            cause = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause.__cause__
        return AgentFault("crash", describe(error))


def _trace(
    job: Job, outcome: str | Trace | Trouble, activity: Activity, started_at: float, latency_s: float | None
) -> Trace:
    messages = activity.messages or job.task.messages
    if isinstance(outcome, Trouble):
        by_agent = isinstance(outcome, AgentFault)
        failure = Failure("execute", outcome.kind, redact(outcome.message), by_agent, outcome.attempts)
        outcome = Trace(failure=failure)
    told = Trace(outcome) if isinstance(outcome, str) else outcome
    finish_reason = told.finish_reason
    if told.output is not None and not told.messages:
        if not activity.messages or text_of(messages[-1]) != told.output:
            messages.append({"role": "assistant", "content": told.output})
        elif activity.calls:  # The answer is a model's reply, so it ended as that did.
            finish_reason = finish_reason or activity.calls[-1].finish_reason
    return msgspec.structs.replace(
        told,
        messages=told.messages or messages,
        tool_calls=told.tool_calls or activity.tool_calls,
        calls=activity.calls + told.calls,
        finish_reason=finish_reason,
        failure=told.failure or _UNFINISHED.get(finish_reason or ""),
        latency_s=latency_s,
        started_at=started_at,
    )
