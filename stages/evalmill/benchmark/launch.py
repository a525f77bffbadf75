"""One call of `Benchmark.run`, as an Eval whose agent is the benchmark's hooks."""

import copy
import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalmill import records
from evalmill._util.code_fingerprint import source_fingerprint
from evalmill.aggregate.types import Summary
from evalmill.benchmark.callbacks import Announcer, Report
from evalmill.benchmark.digests import digest
from evalmill.benchmark.errors import IncompleteRunError
from evalmill.benchmark.performer import Performer, longest_limit
from evalmill.benchmark.queues import AdaptiveTaskQueue, TaskQueue
from evalmill.benchmark.tasks import Task, by_id
from evalmill.benchmark.tracing import stored_reports
from evalmill.benchmark.verdicts import evaluators
from evalmill.config import Settings
from evalmill.context import Context
from evalmill.errors import UsageError
from evalmill.eval import Eval
from evalmill.execute.agent import Agent
from evalmill.execute.python_agent import short_name
from evalmill.frameworks.runners.base import as_text

if TYPE_CHECKING:
    from evalmill.benchmark.base import Benchmark

_NOT_SHAPING = ("n_task_repeats", "num_workers", "progress_bar", "agent_data", "fail_on_")
_SET_BY_HOOKS = {"agent", "models", "checks", "environment", "user", "tools", "repeats", "seed"}


class _BenchmarkAgent(Agent):
    def __init__(self, performer: Performer, kind: type, settings: int) -> None:
        self._performer = performer
        self.name, self.identity = short_name(kind), {"source": settings}

    async def answer(self, task: records.Task, ctx: Context) -> records.Trace:
        return await self._performer(ctx)

    def concurrency(self, asked: int) -> int:
        return asked + self._performer.backlog


class Launch:
    def __init__(
        self, benchmark: "Benchmark", tasks: Any, agent_data: Any, out: Any, options: dict[str, Any]
    ) -> None:
        if not hasattr(benchmark, "last_run"):
            raise UsageError(f"{type(benchmark).__name__}.__init__ must call super().__init__().")
        for name in options.keys() & _SET_BY_HOOKS:
            raise UsageError(f"run() takes no `{name}`: the benchmark's hooks and constructor decide that.")
        self._benchmark = benchmark
        self._adaptive = tasks if isinstance(tasks, AdaptiveTaskQueue) else None
        self._tasks = by_id([tasks] if isinstance(tasks, Task | Mapping) else tasks)
        data = _one_each(benchmark.agent_data if agent_data is None else agent_data, self._tasks)
        self._digests = _digests(data)
        self._announcer = Announcer(benchmark)
        timeout_s = options.pop("timeout", None) or Settings().timeout
        self._performer = Performer(benchmark, self._tasks, data, self._announcer, timeout_s)
        benchmark.tasks, benchmark.reports, benchmark.last_run = TaskQueue(self._tasks.values()), [], None
        self._order = list(self._tasks)
        self._options = {
            "agent": self._agent(),
            "checks": [evaluators],
            "repeats": benchmark.n_task_repeats,
            "concurrency": benchmark.num_workers,
            "quiet": not benchmark.progress_bar,
            # The performer keeps the time, so that a task that runs out of it still has a report.
            "timeout": 2 * max([timeout_s, *map(longest_limit, self._tasks.values())]) + 60,
            "seed": benchmark.seed_generator.global_seed or 0,
            "out": out,
            **options,
        }

    def _agent(self) -> Any:
        """It goes by the benchmark's name, and its fingerprint takes in the source and these settings."""
        shaping = copy.copy(self._benchmark)
        for name in [name for name in vars(shaping) if name.startswith(_NOT_SHAPING)]:
            del vars(shaping)[name]
        tables = {name: value for name, value in vars(shaping).items() if type(value) is dict}
        seeds = self._benchmark.seed_generator
        settings = digest(source_fingerprint(shaping), tables, seeds.global_seed, type(seeds).__qualname__)
        return _BenchmarkAgent(self._performer, type(shaping), settings)

    def evals(self) -> Iterator[Eval]:
        """Each is run before the next is asked for."""
        self._announcer.tell("on_run_start")
        if self._adaptive is not None:
            yield from self._steps(self._adaptive)
        elif self._tasks:
            yield self._eval(self._order)

    def _eval(self, task_ids: list[str]) -> Eval:
        return Eval((self._case(task_id) for task_id in task_ids), **self._options)

    def _case(self, task_id: str) -> records.Task:
        """Its data may hold live objects and keys, so only a digest of that is stored."""
        task = self._tasks[task_id]
        protocol = task.protocol.timeout_seconds, task.protocol.timeout_action, task.protocol.max_retries
        data = task.environment_data, task.user_data, task.evaluation_data, task.expected
        return records.Task(
            as_text(task.query) if str(task.query).strip() else "(no query)",
            None if task.expected is None else as_text(task.expected),
            task_id,
            as_text(task.metadata["category"]) if "category" in task.metadata else None,
            task.metadata,
            context={"digest": digest(data, protocol, self._digests[task_id])},
        )

    def _steps(self, queue: AdaptiveTaskQueue) -> Iterator[Eval]:
        """The run grows by a task at a time. A folder's earlier tasks stay in it until the end."""
        out = self._options["out"]
        is_continued = out and not self._options.get("fresh") and (Path(out) / "traces").is_dir()
        included = list(self._reports_by_task(Path(out))) if is_continued else []
        reports: dict[str, list[Report]] = {}
        remaining, state, self._order = dict(self._tasks), queue.initial_state(), []
        while remaining and not queue.is_stopped and not self._performer.fatal:
            if (task := queue.select_next_task(list(remaining.values()), state)) is None:
                break
            if remaining.pop(task_id := str(task.id), None) is None:
                raise UsageError(
                    f"select_next_task chose {task_id!r}, which is not among the remaining tasks."
                )
            self._order.append(task_id)
            if task_id not in reports:
                included += [] if task_id in included else [task_id]
                yield self._eval(included)
                assert self._benchmark.last_run
                self._options |= {"out": self._benchmark.last_run.path, "reuse": True, "fresh": False}
                reports = self._reports_by_task(self._options["out"])
            if len(reports.get(task_id, ())) < self._benchmark.n_task_repeats:
                return  # The run has stopped.
            for report in reports[task_id]:
                state = queue.update_state(task, report, state)
        if self._order and len(included) > len(self._order):
            yield self._eval(self._order)

    def _reports_by_task(self, folder: Path) -> dict[str, list[Report]]:
        by_task: dict[str, list[Report]] = {}
        with _no_collection():
            for report in stored_reports(folder, self._tasks):
                by_task.setdefault(str(report["task_id"]), []).append(report)
        for reports in by_task.values():
            reports.sort(key=lambda report: report["repeat_idx"])
        return by_task

    def finish(self, loads_reports: bool) -> list[Report]:
        benchmark, run = self._benchmark, self._benchmark.last_run
        if run and loads_reports:
            by_task = self._reports_by_task(run.path)
            benchmark.reports = [report for task_id in self._order for report in by_task.get(task_id, ())]
        if self._performer.fatal:
            raise self._performer.fatal
        self._announcer.end(benchmark.reports)
        if run and (missing := self._missing(run.summary, loads_reports)):
            raise IncompleteRunError(
                f"The run ended with {missing:,} of its tasks not done. {self._performer.halted or ''} "
                f"To finish it, call run() again with out={str(run.path)!r}."
            )
        return benchmark.reports

    def _missing(self, summary: Summary, has_reports: bool) -> int:
        [variant] = summary["variants"]
        return int(variant["total"] - len(self._benchmark.reports) if has_reports else variant["pending"])


@contextmanager
def _no_collection() -> Iterator[None]:
    """Reports hold no cycles, and searching them for some as they pile up takes longer than reading them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # Straight to the oldest generation, which spares them two searches.
            gc.freeze()
            gc.unfreeze()
        if was_on:
            gc.enable()


def _one_each(agent_data: Any, tasks: Mapping[str, Task]) -> dict[str, Any]:
    if agent_data is None or isinstance(agent_data, Mapping):
        return dict.fromkeys(tasks, {} if agent_data is None else agent_data)
    if len(each := list(agent_data)) != len(tasks):
        raise UsageError(
            f"There are {len(tasks)} tasks and {len(each)} agent_data. Give one dict, or one each."
        )
    return dict(zip(tasks, each, strict=True))


def _digests(data: dict[str, Any]) -> dict[str, int]:
    distinct = {id(each): each for each in data.values()}
    digests = {key: digest(each) for key, each in distinct.items()}
    return {task_id: digests[id(each)] for task_id, each in data.items()}
