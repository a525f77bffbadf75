"""One try of one task. Its sync hooks all run on one thread, as a SQLite connection needs."""

import threading
import traceback
from collections.abc import Mapping
from typing import Any

from evalmill._util.hooks import describe
from evalmill._util.outages import outage_behind
from evalmill._util.redaction import redact
from evalmill._util.terminal import say
from evalmill.benchmark import errors, scope
from evalmill.benchmark.errors import TaskExecutionStatus as Status
from evalmill.benchmark.seeds import SeedGenerator
from evalmill.benchmark.tasks import Task
from evalmill.context import Context
from evalmill.errors import AgentFault, Halted, UsageError, causes_of, own_error_behind
from evalmill.records import Failure

_BY_PHASE = {"setup": Status.SETUP_FAILED, "judge": Status.EVALUATION_FAILED}
_BY_ERROR = {
    errors.AgentError: Status.AGENT_ERROR,
    errors.EnvironmentError: Status.ENVIRONMENT_ERROR,
    errors.UserError: Status.USER_ERROR,
    errors.UserExhaustedError: Status.USER_ERROR,
    errors.TaskTimeoutError: Status.TASK_TIMEOUT,
}


class Repetition(scope.Scope):
    answer: Any = None
    error: BaseException | None = None
    started_at = 0.0
    work_s = 0.0
    """The agents' own time, once they are done."""
    _environment: Any = None
    _traces: dict[str, Any] | None = None
    _evaluations: Any = None

    def __init__(self, task: Task, ctx: Context, hooks: scope.Hooks, endpoint: Any) -> None:
        super().__init__(ctx, hooks, endpoint)
        self.task = task
        self._closing = threading.Lock()

    def run(self, agent_data: Any, seeds: SeedGenerator) -> None:
        scope.live[self.ctx] = self
        try:
            self._run_hooks(agent_data, seeds.for_task(str(self.task.id)).for_repetition(self.ctx.repeat))
        except (Exception, SystemExit) as error:
            if not self.is_abandoned:
                self.error = error
        if not self.is_abandoned:
            self.stop_clock()

    def _run_hooks(self, agent_data: Any, seeds: SeedGenerator) -> None:
        hooks, ctx = self.hooks, self.ctx
        if seeds.global_seed is not None:
            self.registered["seeding", "seed_generator"] = seeds
        had = {"agent_data": agent_data, "task": self.task, "seed_generator": seeds, "ctx": ctx}
        had["endpoint"] = self.endpoint
        had["environment"] = self._environment = hooks["setup_environment"](had)
        self._register("environment", "env", self._environment)
        had["user"] = hooks["setup_user"](had)
        self._register("user", "user", had["user"])
        had["agents"], named = _agents(hooks["setup_agents"](had))
        for name, agent in named.items():
            self._register("agents", name, agent)
        had["evaluators"] = hooks["setup_evaluators"](had)
        self._begin("execute")
        self.answer = hooks["execution_loop"](had)
        if outage := ctx.outage:  # Caught or not: an answer made in an outage is no fair answer.
            raise outage
        self._begin("judge")
        self._traces = self.collect("gather_traces")
        had.update(agents=named, final_answer=self.answer, traces=self._traces, ctx=ctx.as_role("judge"))
        with scope.ActingAs("judge"):
            self._evaluations = hooks["evaluate"](had)
        if outage := ctx.outage:
            raise outage

    def _register(self, category: str, name: str, component: Any) -> None:
        if component is not None and id(component) not in map(id, self.registered.values()):
            self.registered[category, name] = component

    def _begin(self, phase: str) -> None:
        self.check_in()
        self.stop_clock()
        self.phase = phase

    def stop_clock(self) -> None:
        """Each phase has the whole timeout to itself, and only the agents' counts as the task's latency."""
        clock = self.ctx.clock
        elapsed_s = clock.elapsed_s
        if self.phase == "execute" and not self.work_s:
            self.work_s = elapsed_s
        clock.add(-elapsed_s)

    def close(self) -> None:
        """Once. A timed-out task's is tried from another thread first, and if that fails, from its own."""
        scope.current.set(self)
        closer = getattr(self._environment, "aclose", None) or getattr(self._environment, "close", None)
        if closer and self._closing.acquire(blocking=False):
            try:
                scope.settled(closer())
            except Exception as error:
                self._closing.release()
                say(f"The environment of {str(self.task.id)!r} did not close: {redact(describe(error))}")

    def let_go(self) -> None:
        """Of its components, which are cheapest to collect while they are young."""
        self.registered, self.ledgers, self.made = {}, {}, {}
        self.answer = self._environment = self._traces = self._evaluations = None

    def give_up(self, error: Exception) -> None:
        """Drop whatever could not be stored. That is not the agent's failure."""
        self.phase, self.error = "judge", error
        self.registered, self.answer, self._traces = {}, None, None

    def stored_report(self) -> dict[str, Any]:
        return {
            "status": self.status.value,
            "error": _error_of(self.error) if self.error else None,
            "traces": self._traces or self.collect("gather_traces"),
            "config": self.collect("gather_config"),
            "usage": self.collect("gather_usage"),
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
        outage = self.ctx.outage or outage_behind(self.error)
        if isinstance(outage, AgentFault):
            return Status.TASK_TIMEOUT if outage.kind == "timeout" else Status.AGENT_ERROR
        is_outage = outage or any(cause in self.provider_errors for cause in causes)
        return Status.ENVIRONMENT_ERROR if is_outage else Status.AGENT_ERROR

    @property
    def stop(self) -> Halted | UsageError | None:
        """What ends the whole run, and leaves this task pending."""
        trouble = self.ctx.outage or (own_error_behind(self.error) if self.error else None)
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


def _error_of(error: BaseException) -> dict[str, Any]:
    about: dict[str, Any] = {"error_type": type(error).__name__, "error_message": str(error)}
    about["traceback"] = "".join(traceback.format_exception(error))
    if isinstance(error, errors.MASEvalError):
        about |= {"component": error.component, "details": error.details}
    if isinstance(error, errors.TaskTimeoutError):
        about |= {"elapsed": error.elapsed, "timeout": error.timeout}
    return about
