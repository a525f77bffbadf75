"""Case files, tables and Python iterables, read into tasks."""

from collections.abc import Iterator, Sequence
from typing import Any

from evalmill.config import Settings
from evalmill.errors import UsageError
from evalmill.records import Task
from evalmill.setup.cases.building import TaskBuilder
from evalmill.setup.cases.identity import IdAssigner
from evalmill.setup.cases.roles import Roles
from evalmill.setup.cases.selection import select
from evalmill.setup.cases.sources import ITERABLE, open_source
from evalmill.setup.cases.unused_fields import UnusedFields

__all__ = ["read_tasks"]


def read_tasks(sources: Sequence[Any], settings: Settings, *, recorded: bool) -> Iterator[Task]:
    """Yield the chosen cases of all sources, with their final ids. May raise UsageError at any point."""
    roles = Roles(settings, recorded=recorded)
    unused_fields = UnusedFields(roles)
    yield from select(_all_tasks(sources, roles, unused_fields), roles)
    roles.check_all_found()
    unused_fields.check_expected_found()


def _all_tasks(sources: Sequence[Any], roles: Roles, unused_fields: UnusedFields) -> Iterator[Task]:
    ids, names, task = IdAssigner(recorded=roles.recorded), [], None
    for source in sources:
        for rows in open_source(source, roles):
            names.append(rows.name)
            build, assign_id = TaskBuilder(rows, roles, unused_fields).build, ids.for_source(rows)
            for number, row in rows.numbered:
                try:
                    task, content = build(row)
                    assign_id(task, content, number)
                except UsageError as error:
                    raise UsageError(f"{rows.place(number)}: {error}") from None
                yield task
    if task is None:
        places = ", ".join(name for name in names[:5] if name != ITERABLE) or "what was given"
        raise UsageError(f"There are no cases in {places}. Add at least one, with an `input`.")
