"""One try of one task. Its sync hooks all run on one thread, as a SQLite connection needs."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from evalmill.benchmark import errors, scope, signatures
from evalmill.benchmark.errors import TaskExecutionStatus as Status
from evalmill.benchmark.reports import collect, error_of
from evalmill.benchmark.tasks import Task
from evalmill.context import Context
from evalmill.errors import AgentFault, Halted, UsageError
from evalmill.frameworks.outages import causes_of, outage_behind
from evalmill.hooks import describe, trouble_behind
from evalmill.records import Failure
from evalmill.redaction import redact
from evalmill.terminal import say

if TYPE_CHECKING:
    from evalmill.benchmark.base import Benchmark

_BY_PHASE = {"setup": Status.SETUP_FAILED, "judge": Status.EVALUATION_FAILED}
_BY_ERROR = {
    errors.AgentError: Status.AGENT_ERROR,
    errors.EnvironmentError: Status.ENVIRONMENT_ERROR,
    errors.UserError: Status.USER_ERROR,
    errors.UserExhaustedError: Status.USER_ERROR,
    errors.TaskTimeoutError: Status.TASK_TIMEOUT,
}


class Repetition(scope.Scope):
    def __init__(self, benchmark: "Benchmark", task: Task, agent_data: Any, ctx: Context) -> None:
        super().__init__(ctx)
        self.task, self._benchmark, self._agent_data = task, benchmark, agent_data
        self.phase = "setup"
        self.answer: Any = None
        self.error: BaseException | None = None
        self.work_s = 0.0
        """The agents' own time, once they are done."""
        self._environment: Any = None
        self._closing = threading.Lock()
        self._traces: dict[str, Any] | None = None
        self._evaluations: Any = None

    def run(self) -> None:
        try:
            self._run_hooks()
        except (Exception, SystemExit) as error:
            if not self.is_abandoned:
                self.error = error
        if not self.is_abandoned:
            self.stop_clock()

    def _run_hooks(self) -> None:
        benchmark, task, registered = self._benchmark, self.task, self.registered
        seeds = benchmark.seed_generator.for_task(str(task.id)).for_repetition(self.ctx.repeat)
        if seeds.global_seed is not None:
            registered["seeding", "seed_generator"] = seeds
        had = {"agent_data": self._agent_data, "task": task, "seed_generator": seeds, "ctx": self.ctx}
        had["endpoint"] = self.endpoint
        had["environment"] = self._environment = signatures.call(benchmark, "setup_environment", had)
        self._register("environment", "env", self._environment)
        had["user"] = signatures.call(benchmark, "setup_user", had)
        self._register("user", "user", had["user"])
        had["agents"], named = _agents(signatures.call(benchmark, "setup_agents", had))
        for name, agent in named.items():
            self._register("agents", name, agent)
        had["evaluators"] = signatures.call(benchmark, "setup_evaluators", had)
        self._begin("execute")
        self.answer = signatures.call(benchmark, "execution_loop", had)
        if (
            outage := self.ctx.activity.outage
        ):  # Caught or not: an answer made in an outage is no fair answer.
            raise outage
        self._begin("judge")
        self._traces = collect(self, "gather_traces")
        had |= {"agents": named, "final_answer": self.answer, "traces": self._traces}
        had["ctx"] = self.ctx.as_role("judge")
        with scope.acting_as("judge"):
            self._evaluations = signatures.call(benchmark, "evaluate", had)
        if outage := self.ctx.activity.outage:
            raise outage

    def _register(self, category: str, name: str, component: Any) -> None:
        if component is not None and not any(known is component for known in self.registered.values()):
            self.registered[category, name] = component

    def _begin(self, phase: str) -> None:
        self.check_in()
        self.stop_clock()
        self.phase = phase

    def stop_clock(self) -> None:
        """Each phase has the whole timeout to itself, and only the agents' counts as the task's latency."""
        clock = self.ctx.activity.clock
        elapsed_s = clock.elapsed_s
        if self.phase == "execute" and not self.work_s:
            self.work_s = elapsed_s
        clock.add(-elapsed_s)

    def close(self) -> None:
        """Once. A timed-out task's is tried from another thread first, and if that fails, from its own."""
        closer = getattr(self._environment, "aclose", None) or getattr(self._environment, "close", None)
        if closer and self._closing.acquire(blocking=False):
            try:
                scope.settled(closer())
            except Exception as error:
                self._closing.release()
                say(f"The environment of {str(self.task.id)!r} did not close: {redact(describe(error))}")

    def give_up(self, error: Exception) -> None:
        """Drop whatever could not be stored. That is not the agent's failure."""
        self.phase, self.error = "judge", error
        self.registered, self.answer, self._traces = {}, None, None

    def stored_report(self) -> dict[str, Any]:
        return {
            "status": self.status.value,
            "error": error_of(self.error) if self.error else None,
            "traces": self._traces or collect(self, "gather_traces"),
            "config": collect(self, "gather_config"),
            "usage": collect(self, "gather_usage"),
            "eval": None if self.error else self._evaluations,
            "final_answer": self.answer,
            "duration_seconds": self.work_s,
        }

    @property
    def status(self) -> Status:
        if self.error is None:
            return Status.SUCCESS
        if self.phase in _BY_PHASE:
            return _BY_PHASE[self.phase]
        causes = list(causes_of(self.error))
        for cause in causes:
            for kind, status in _BY_ERROR.items():
                if isinstance(cause, kind) and (cause is self.error or status is not Status.AGENT_ERROR):
                    return status
        outage = self.ctx.activity.outage or outage_behind(self.error)
        if isinstance(outage, AgentFault):
            return Status.TASK_TIMEOUT if outage.kind == "timeout" else Status.AGENT_ERROR
        is_outage = outage or any(cause in self.provider_errors for cause in causes)
        return Status.ENVIRONMENT_ERROR if is_outage else Status.AGENT_ERROR

    @property
    def stop(self) -> Halted | UsageError | None:
        """What ends the whole run, and leaves this task pending."""
        trouble = self.ctx.activity.outage or (trouble_behind(self.error) if self.error else None)
        return trouble if isinstance(trouble, Halted | UsageError) else None

    @property
    def failure(self) -> Failure | None:
        if self.error is None:
            return None
        status = self.status
        by_agent = status in (Status.AGENT_ERROR, Status.TASK_TIMEOUT)
        return Failure(self.phase, status.value, redact(describe(self.error)), by_agent)


def _agents(made: Any) -> tuple[Any, Mapping[str, Any]]:
    match made:
        case (to_run, Mapping() as named):
            return to_run, named
    raise UsageError("setup_agents must return the list of agents to run, and a dict of all agents by name.")
