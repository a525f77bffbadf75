"""Telling a benchmark's callbacks what happens, one call at a time."""

import threading
from typing import Any

from evalmill.benchmark.callbacks import Report
from evalmill.benchmark.errors import CallbackError
from evalmill.benchmark.scope import settled
from evalmill.benchmark.tasks import Task
from evalmill.hooks import describe
from evalmill.redaction import redact
from evalmill.terminal import say


class Announcer:
    def __init__(self, benchmark: Any) -> None:
        self._benchmark = benchmark
        self._lock = threading.RLock()
        self._open: dict[str, tuple[Task, int, Report | None]] = {}
        """For each task under way: how many of its repetitions have ended, and the last report."""
        self._failures = 0
        self._first_failure: Exception | None = None

    def repetition_started(self, task: Task, repeat: int) -> None:
        with self._lock:
            if str(task.id) not in self._open:
                self._open[str(task.id)] = task, 0, None
                self.tell("on_task_start", task)
            self.tell("on_task_repeat_start", task, repeat)

    def repetition_ended(self, task: Task, report: Report) -> None:
        with self._lock:
            self.tell("on_task_repeat_end", report)
            _, ended, _ = self._open.pop(str(task.id), (task, 0, None))
            if ended + 1 < self._benchmark.n_task_repeats:
                self._open[str(task.id)] = task, ended + 1, report
            else:
                self.tell("on_task_end", task, report)

    def end(self, reports: list[Report]) -> None:
        """Tasks that are still open had their other repetitions in an earlier invocation."""
        for task, _, report in list(self._open.values()):
            if report:
                self.tell("on_task_end", task, report)
        self.tell("on_run_end", reports)
        if self._first_failure:
            raise CallbackError(
                f"{self._failures:,} of the calls to callbacks failed, the first with {describe(self._first_failure)}. "
                "The run itself is saved, and its reports are in the benchmark's `reports`."
            ) from self._first_failure

    def tell(self, event: str, *facts: Any) -> None:
        for callback in self._benchmark.callbacks:
            try:
                if method := getattr(callback, event, None):
                    settled(method(self._benchmark, *facts))
            except Exception as error:
                if not self._first_failure:
                    self._first_failure = error
                    say(f"The callback {type(callback).__name__}.{event} raised {redact(describe(error))}")
                self._failures += 1
