"""Turning a row of any kind into a task: a dict, an EvalView case, a Task, a list or bare text."""

from collections.abc import Callable
from functools import cache
from typing import Any

from msgspec.structs import replace

from evalmill import registry
from evalmill.errors import UsageError
from evalmill.records import Task
from evalmill.setup.cases.layout import TURNS_DIFFER, Built, Layout, Row
from evalmill.setup.cases.messages import is_messages
from evalmill.setup.cases.roles import Roles
from evalmill.setup.cases.rows import Rows
from evalmill.setup.cases.unused_fields import UnusedFields

_MAX_SHAPES = 512
_TASK_ROLES = ("id", "expected", "category", "metadata", "tags")


class TaskBuilder:
    """Builds the tasks of one source, with one `Layout` for each set of keys in its rows."""

    def __init__(self, rows: Rows, roles: Roles, unused_fields: UnusedFields) -> None:
        self._rows = rows
        self._unused_fields = unused_fields
        self._roles = roles
        self._by_shape: dict[tuple[str, ...], Callable[[Row], Built]] = {}

    def build(self, row: Any) -> Built:
        if type(row) is not dict:
            return self._from_other(row)
        if build := self._by_shape.get(keys := tuple(row)):
            return build(row)
        if len(self._by_shape) == _MAX_SHAPES:
            self._by_shape.clear()
        build = self._by_shape[keys] = self._builder_for(keys)
        built = build(row)
        self._unused_fields.inspect(row, built[0])
        return built

    def _builder_for(self, keys: tuple[str, ...]) -> Callable[[Row], Built]:
        evalview = registry.load("formats", "evalview")
        if evalview.CASE_KEYS.isdisjoint(keys):
            return Layout(keys, self._rows, self._roles).build
        # Made only when needed, since a layout may refuse an EvalView case's keys.
        layout = cache(lambda: Layout(keys, self._rows, self._roles))
        return lambda row: (
            self._from_evalview(evalview.to_task(row), row) if evalview.is_case(row) else layout().build(row)
        )

    def _from_other(self, row: Any) -> Built:
        if isinstance(row, Task):
            return self._from_task(row, {})
        if isinstance(row, list) and not is_messages(row):
            return self.build({str(position): value for position, value in enumerate(row, 1)})
        if row is None:
            raise UsageError("the case is null. Remove it.")
        return self.build({"input": row})

    def _from_task(self, task: Task, named: Row) -> Built:
        """Pass a Task's main fields through the same checks, template and extraction as a row's."""
        names = _TASK_ROLES + (("output", "repeat") if self._roles.recorded else ())
        row = {name: value for name in names if (value := getattr(task, name)) not in (None, (), {})}
        built, content = self.build({"input": task.input} | row | named)
        if task.turns and built.input != task.turns[0].input:
            raise UsageError(TURNS_DIFFER)
        own = {name: getattr(task, name) for name in ("context", "turns", "route", "scoring")}
        built = replace(built, expectations=built.expectations + task.expectations, **own)
        return built, [turn.input for turn in task.turns] or content

    def _from_evalview(self, task: Task, row: Row) -> Built:
        roles = [*self._roles.paths, *(("output", "repeat") if self._roles.recorded else ())]
        keys = {self._roles.locate(role, row)[0] for role in roles} - {"input", "expected"}
        return self._from_task(task, {key: row[key] for key in row if key in keys})
