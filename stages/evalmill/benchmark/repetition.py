"""Running a benchmark's hooks for one task, and making its report."""

import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from evalmill._util.hooks import describe
from evalmill._util.outages import outage_behind
from evalmill._util.redaction import redact
from evalmill._util.terminal import say
from evalmill._util.threads import Pool
from evalmill.benchmark import errors, scope
from evalmill.benchmark.errors import TaskExecutionStatus as Status
from evalmill.benchmark.seeds import SeedGenerator
from evalmill.benchmark.tasks import Task, TimeoutAction
from evalmill.context import Context
from evalmill.errors import AgentFault, Halted, UsageError, causes_of, own_error_behind
from evalmill.records import Failure, Trace

_BY_PHASE = {"setup": Status.SETUP_FAILED, "judge": Status.EVALUATION_FAILED}
_BY_ERROR = {
    errors.AgentError: Status.AGENT_ERROR,
    errors.EnvironmentError: Status.ENVIRONMENT_ERROR,
    errors.UserError: Status.USER_ERROR,
    errors.UserExhaustedError: Status.USER_ERROR,
    errors.TaskTimeoutError: Status.TASK_TIMEOUT,
}


def longest_limit(task: Task) -> float:
    """The seconds that the task's protocol gives its agents, or 0. `extend` doubles them for each retry."""
    protocol = task.protocol
    doublings = max(protocol.max_retries, 1) if protocol.timeout_action is TimeoutAction.EXTEND else 0
    return (protocol.timeout_seconds or 0) * float(2**doublings)


class TaskRepetition(scope.RepetitionState):
    """One try of one task. Its sync hooks all run on one thread, as a SQLite connection needs."""

    answer: Any = None
    error: BaseException | None = None
    work_s = 0.0
    """The agents' own time, once they are done."""
    _environment: Any = None
    _traces: dict[str, Any] | None = None
    _evaluations: Any = None

    def __init__(self, task: Task, ctx: Context, hooks: scope.Hooks, endpoint: Any, timeout_s: float) -> None:
        super().__init__(ctx, hooks, endpoint)
        self.task, self.started_at = task, 0.0
        self._timeout_s = self._limit_s = timeout_s
        self._closing, self._waiting = threading.Lock(), ExitStack()

    async def run_timed(self, pool: Pool, work: Callable[[], Trace | None]) -> Trace | None:
        """Do the work in one of the pool's threads, which is abandoned if a phase runs out of time."""
        is_done = False
        try:
            with self.ctx.own_timeout():
                self._clock = self.ctx.clock
                self._waiting.enter_context(self.ctx.clock_paused())  # Until a thread is free.
                trace, is_done = await pool.run(work), True
                return trace
        finally:
            self.is_abandoned = not is_done
            scope.live.discard(self)
        message = f"It had not finished after {self._limit_s:g} s of work."
        self.error = errors.TaskTimeoutError(message, elapsed=self._end_phase(), timeout=self._limit_s)
        return None

    @contextmanager
    def started(self) -> Iterator[None]:
        """Start the clock, and make this the repetition that the block's components report to."""
        self._waiting.close()
        self._restart_clock()
        self.started_at = time.time()
        scope.current.set(self)
        scope.live.add(self)
        try:
            yield
        finally:
            scope.live.discard(self)
            if not self.is_abandoned:  # Its components are cheapest to collect while they are young.
                self.registered, self.model_calls, self.made = {}, {}, {}
                self.answer = self._environment = self._traces = self._evaluations = None

    def run(self, agent_data: Any, seeds: SeedGenerator) -> None:
        try:
            self._run_hooks(agent_data, seeds.for_task(str(self.task.id)).for_repetition(self.ctx.repeat))
        except (Exception, SystemExit) as error:
            if not self.is_abandoned:
                self.error = error
        if not self.is_abandoned:
            self._end_phase()
            self._restart_clock()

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
        with scope.acting_as("judge"):
            self._evaluations = hooks["evaluate"](had)
        if outage := ctx.outage:
            raise outage

    def _register(self, category: str, name: str, component: Any) -> None:
        if component is not None and id(component) not in map(id, self.registered.values()):
            self.registered[category, name] = component

    def _begin(self, phase: str) -> None:
        self.raise_if_abandoned()
        self._end_phase()
        self.phase = phase
        self._limit_s = (phase == "execute" and longest_limit(self.task)) or self._timeout_s
        self._restart_clock()

    def _restart_clock(self) -> None:
        """Set the clock so that it reaches the run's timeout once this phase has had its own limit."""
        self._clock.add(self.ctx.settings.timeout - self._limit_s - self._clock.elapsed_s)

    def _end_phase(self) -> float:
        """The seconds that the phase took. Only the agents' count as the task's latency."""
        elapsed_s = self._clock.elapsed_s - (self.ctx.settings.timeout - self._limit_s)
        if self.phase == "execute" and not self.work_s:
            self.work_s = elapsed_s
        return elapsed_s

    def close(self) -> None:
        """Close the environment once. After a timeout another thread tries first, and then its own."""
        scope.current.set(self)
        closer = getattr(self._environment, "aclose", None) or getattr(self._environment, "close", None)
        if closer and self._closing.acquire(blocking=False):
            try:
                scope.resolved(closer())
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
        error = self.ctx.outage or (own_error_behind(self.error) if self.error else None)
        return error if isinstance(error, Halted | UsageError) else None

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
