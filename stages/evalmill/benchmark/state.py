"""A benchmark's options and results, apart from its hooks."""

from collections.abc import Iterable
from typing import Any

from evalmill import Run, UsageError
from evalmill.benchmark.callbacks import Report
from evalmill.benchmark.queues import TaskQueue
from evalmill.benchmark.seeds import DefaultSeedGenerator, SeedGenerator


class BenchmarkState:
    """The options that a benchmark was made with, and the tasks and reports of its last run."""

    def __init__(
        self,
        *placed: Any,
        agent_data: Any = None,
        callbacks: Iterable[Any] | None = None,
        n_task_repeats: int = 1,
        max_invocations: int = 1,
        num_workers: int = 1,
        fail_on_setup_error: bool = False,
        fail_on_task_error: bool = False,
        fail_on_evaluation_error: bool = False,
        progress_bar: bool | str = True,
        seed: int | None = None,
        seed_generator: SeedGenerator | None = None,
    ) -> None:
        if placed and _is_agent_data(placed[0]):  # It came first until MASEval 0.3.
            agent_data, *rest = placed
            placed = tuple(rest)
        usual: list[Any] = [callbacks, n_task_repeats, max_invocations, num_workers]
        if len(placed) > len(usual):
            raise UsageError("Give a Benchmark's options after `num_workers` by name.")
        usual[: len(placed)] = placed
        callbacks, self.n_task_repeats, self.max_invocations, self.num_workers = usual
        if seed is not None and seed_generator is not None:
            raise ValueError("Give either seed or seed_generator.")
        if min(self.n_task_repeats, self.max_invocations, self.num_workers) < 1:
            raise ValueError("n_task_repeats, max_invocations and num_workers must each be at least 1.")
        self.agent_data = agent_data
        self.callbacks = list(callbacks or ())
        self.fail_on_setup_error = fail_on_setup_error
        self.fail_on_task_error = fail_on_task_error
        self.fail_on_evaluation_error = fail_on_evaluation_error
        self.progress_bar = progress_bar
        self.seed_generator = seed_generator or DefaultSeedGenerator(seed)
        self.tasks = TaskQueue()
        self.reports: list[Report] = []
        self.last_run: Run | None = None


def _is_agent_data(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, dict)
