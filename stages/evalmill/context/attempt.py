"""The record that travels through the stages."""

from operator import attrgetter
from typing import Any, Protocol

from evalmill.context.context import Context
from evalmill.context.session import Activity, Session
from evalmill.errors import TaskError
from evalmill.records import Event, Job, Result, Task, Trace, Verdict

_id_of = attrgetter("id")


class Lease(Protocol):
    """An attempt's hold on its environment."""

    fault: TaskError | None
    """Why the environment could not be opened."""

    async def read_state(self) -> Any:
        """The environment's state as JSON data. Raises Fault."""

    def release(self) -> None:
        """Let the environment close."""

    async def wait_closed(self) -> None: ...


class Attempt:
    """One try of one task by one variant. Each stage fills in its part."""

    __slots__ = ("activity", "ctx", "job", "judge_events", "lease", "trace", "turn_outputs", "verdict")

    def __init__(self, job: Job, session: Session) -> None:
        self.job = job
        self.activity = Activity()
        self.ctx = Context(job, session, self.activity)
        """The agent's context."""
        self.lease: Lease | None = None
        self.turn_outputs: list[str] = []
        self.trace: Trace | None = None
        """Set by the execute stage, or by setup if the answer is stored."""
        self.verdict: Verdict | None = None
        """Set by the judge stage."""
        self.judge_events: list[Event] = []

    @property
    def task(self) -> Task:
        return self.job.task

    @property
    def result(self) -> Result:
        assert self.trace and self.verdict
        return Result(self.job, self.trace, self.verdict, self.judge_events)

    def judging_activity(self) -> Activity:
        """A record for work that follows the agent's, whose events are numbered after those so far."""
        events = self.judge_events or (self.trace.events if self.trace else None)
        activity = Activity(max(map(_id_of, events)) + 1 if events else 0)
        if self.trace and self.trace.turn_outputs:
            activity.events.turn = len(self.trace.turn_outputs) - 1
        return activity

    def release(self) -> None:
        if self.lease:
            self.lease.release()
