"""Case files, tables and Python iterables, read into tasks."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import force_setattr, replace

from evalmill.config import Settings
from evalmill.errors import UsageError
from evalmill.records import Task
from evalmill.setup.cases.building import TaskBuilder
from evalmill.setup.cases.identity import IdAssigner
from evalmill.setup.cases.roles import Roles
from evalmill.setup.cases.selection import select
from evalmill.setup.cases.sources import ITERABLE, open_source
from evalmill.setup.cases.unused_fields import UnusedFields
from evalmill.store.keys import template_key


def read_tasks(sources: Sequence[Any], *variants: Settings, recorded: bool) -> Iterator[Task]:
    """Yield the chosen cases of all sources, with their final ids. May raise UsageError at any point.

    A task is as the first variant's template makes it, and holds in `by_template` what the others make.
    """
    roles = {each.template: Roles(each, recorded=recorded) for each in variants}
    readers = [(each, UnusedFields(each)) for each in roles.values()]
    yield from select(_all_tasks(sources, readers), readers[0][0])
    for each, unused_fields in readers:
        each.check_all_found()
        unused_fields.check_expected_found()


def _all_tasks(sources: Sequence[Any], readers: list[tuple[Roles, UnusedFields]]) -> Iterator[Task]:
    roles = readers[0][0]
    ids, names, task = IdAssigner(recorded=roles.recorded), [], None
    keys = [template_key(each.settings.template) for each, _ in readers[1:]]
    for source in sources:
        for rows in open_source(source, roles):
            names.append(rows.name)
            build, *others = [TaskBuilder(rows, *reader).build for reader in readers]
            ids.start(rows)
            dataset = rows.path and _dataset(source, rows.path)
            for number, row in rows.numbered:
                try:
                    rest = [other(copy.deepcopy(row))[0] for other in others]
                    task, content = build(row)
                    ids.assign(task, content, number)
                except UsageError as error:
                    raise UsageError(f"{rows.place(number)}: {error}") from None
                force_setattr(task, "dataset", dataset)
                if rest:
                    rest = [replace(each, id=task.id, dataset=dataset) for each in rest]
                    force_setattr(task, "by_template", dict(zip(keys, rest, strict=True)))
                yield task
    if task is None:
        places = ", ".join(name for name in names[:5] if name != ITERABLE) or "what was given"
        raise UsageError(f"There are no cases in {places}. Add at least one, with an `input`.")


def _dataset(source: Any, file: Path) -> str:
    """The name of the folder that was given, or else of the file, without its suffixes."""
    if Path(source).is_dir():
        return Path(source).resolve().name
    return Path(file.name.removesuffix(".gz").removesuffix(".zst")).stem
