"""Case files, tables and Python iterables, read into tasks."""

from collections.abc import Iterator, Sequence
from typing import Any

from evalmill.config import Settings
from evalmill.errors import UsageError
from evalmill.records import Task
from evalmill.setup.cases.building import Builder
from evalmill.setup.cases.identity import Ids
from evalmill.setup.cases.roles import Roles
from evalmill.setup.cases.selection import select
from evalmill.setup.cases.sources import ITERABLE, open_source
from evalmill.setup.cases.unused_fields import Oversights

__all__ = ["read_tasks"]


def read_tasks(sources: Sequence[Any], settings: Settings, *, recorded: bool) -> Iterator[Task]:
    """The chosen cases of all sources, lazily and with their final ids. A UsageError may come at any point."""
    roles = Roles(settings, recorded=recorded)
    oversights = Oversights(roles)
    yield from select(_all_tasks(sources, roles, oversights), roles)
    roles.check_all_found()
    oversights.conclude()


def _all_tasks(sources: Sequence[Any], roles: Roles, oversights: Oversights) -> Iterator[Task]:
    ids, names, task = Ids(recorded=roles.recorded), [], None
    for source in sources:
        for rows in open_source(source, roles):
            names.append(rows.name)
            build, settle = Builder(rows, roles, oversights).build, ids.settler(rows)
            for number, row in rows.numbered:
                try:
                    task, content = build(row)
                    settle(task, content, number)
                except UsageError as error:
                    raise UsageError(f"{rows.place(number)}: {error}") from None
                yield task
    if task is None:
        places = ", ".join(name for name in names[:5] if name != ITERABLE) or "what was given"
        raise UsageError(f"There are no cases in {places}. Add at least one, with an `input`.")
