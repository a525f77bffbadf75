"""Seeds for each task, repetition and component, from one global seed."""

from abc import ABC, abstractmethod
from typing import Any, Self

from evalmill.benchmark.components import ConfigurableMixin
from evalmill.benchmark.errors import SeedingError
from evalmill.context import seed_from


class SeedGenerator(ConfigurableMixin, ABC):
    """Derives the seeds of a task's components."""

    @property
    @abstractmethod
    def global_seed(self) -> int | None: ...

    @property
    @abstractmethod
    def seed_log(self) -> dict[str, int]: ...

    @abstractmethod
    def derive_seed(self, name: str, per_repetition: bool = True) -> int | None: ...

    @abstractmethod
    def for_task(self, task_id: str) -> "SeedGenerator": ...

    @abstractmethod
    def for_repetition(self, rep_index: int) -> "SeedGenerator": ...

    def gather_config(self) -> dict[str, Any]:
        return super().gather_config() | {"seeds": self.seed_log, "global_seed": self.global_seed}


class DefaultSeedGenerator(SeedGenerator):
    def __init__(
        self,
        global_seed: int | None = None,
        task_id: str | None = None,
        rep_index: int | None = None,
        path_prefix: str = "",
    ) -> None:
        self._seed, self._task_id, self._repeat, self._prefix = global_seed, task_id, rep_index, path_prefix
        self._log: dict[str, int] = {}

    @property
    def global_seed(self) -> int | None:
        return self._seed

    @property
    def seed_log(self) -> dict[str, int]:
        return dict(self._log)

    def derive_seed(self, name: str, per_repetition: bool = True) -> int | None:
        if self._seed is None:
            return None
        if self._task_id is None or (per_repetition and self._repeat is None):
            raise SeedingError(
                "Use the seed_generator that a hook is given, or call for_task and for_repetition."
            )
        path = self._path(name)
        parts = [self._seed, self._task_id, *([self._repeat] if per_repetition else []), path]
        self._log[path] = seed_from(parts)
        return self._log[path]

    def child(self, name: str) -> Self:
        return self._with(_prefix=self._path(name))

    def for_task(self, task_id: str) -> Self:
        return self._with(_task_id=task_id, _repeat=None, _prefix="", _log={})

    def for_repetition(self, rep_index: int) -> Self:
        return self._with(_repeat=rep_index)

    def gather_config(self) -> dict[str, Any]:
        return super().gather_config() | {"task_id": self._task_id, "rep_index": self._repeat}

    def _path(self, name: str) -> str:
        return f"{self._prefix}/{name}" if self._prefix else name

    def _with(self, **changes: Any) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), **changes)
        return other
