"""From what a user typed to an Order: cases and options for `run`, or a folder for `resume` and `rejudge`."""

import os
from collections.abc import AsyncIterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import anyio

from evalmill._util.hooks import search_first
from evalmill.config import CHANGEABLE, Settings
from evalmill.config.adapters import NOTHING_TO_TEST, with_context
from evalmill.config.build import build, canonical, fields_of, flag_of, option_of
from evalmill.config.judging import JudgeSettings
from evalmill.config.project import THE_AGENTS, apply_project, is_path, options_in, tidied, usual_sources
from evalmill.config.secrets import CASES, restored, sealed_tasks, with_case_secrets
from evalmill.errors import UsageError
from evalmill.execute.agents import RECORDED, is_remote
from evalmill.records import Task
from evalmill.run.manifest_builder import UNIMPORTABLE
from evalmill.run.prepared_run import RunRequest
from evalmill.setup.cases import read_tasks
from evalmill.store.folder import RunFolder
from evalmill.store.manifest import Manifest, read_manifest
from evalmill.store.spool import saved_tasks


def order_to_run(cases: Any, options: Mapping[str, Any]) -> RunRequest:
    """With `()` for cases, as a command that names none gives, they are the project's."""
    named = usual_sources() if isinstance(cases, tuple) and not cases else _as_sources(cases)
    sources, chosen = apply_project(named, canonical(Settings, options))
    settings = build(Settings, chosen)
    if not sources:
        raise UsageError(
            "There are no cases. Name a cases file, or list some under `cases:` in the config file. "
            "`evalmill init` writes a starter."
        )
    if settings.fresh and settings.reuse:
        raise UsageError("--fresh and --reuse ask for opposite things. Keep one of them.")
    pulled = [_pull(source) if isinstance(source, AsyncIterable) else source for source in sources]
    return RunRequest(
        "run",
        settings,
        lambda: sealed_tasks(_tasks(pulled, settings), settings),
        [os.fspath(source) if is_path(source) else f"<{type(source).__name__}>" for source in sources],
        waits_for_tasks=any(isinstance(source, AsyncIterable) for source in sources),
    )


def order_to_continue(command: str, path: str | os.PathLike[str], options: Mapping[str, Any]) -> RunRequest:
    folder = RunFolder.at(os.fspath(path))
    manifest = read_manifest(folder.path)
    given = canonical(Settings, options)
    allowed = {name for group in CHANGEABLE[command] for name in fields_of(group)}
    for name in given.keys() - allowed:
        flag = flag_of(fields_of(Settings)[name])
        raise UsageError(f"`{command}` cannot change --{flag}. Use `evalmill run` with --out {folder.path}.")
    for import_path in reversed(manifest.import_paths):
        search_first((folder.path.resolve() / import_path).resolve())
    stored_answers_only = command == "rejudge" or (manifest.finished and "timeout" not in given)
    stored, given = manifest.settings, tidied(given)
    if not stored_answers_only:
        stored = stored | restored(stored, given, options_in, folder.path)
    given = {name: value for name, value in given.items() if name not in THE_AGENTS}
    settings = build(Settings, given | {"out": folder.path}, stored=stored)
    for name, field in fields_of(Settings).items():
        is_needed = option_of(field).code and (name in fields_of(JudgeSettings) or not stored_answers_only)
        if is_needed and name not in given and UNIMPORTABLE in str(manifest.settings.get(name)):
            raise UsageError(
                f"This run's --{flag_of(field)} is defined in {manifest.script}. "
                f"Run that again, with {str(folder.path)!r} as its folder."
            )
    return RunRequest(
        command,
        settings,
        lambda: _saved_tasks(folder, manifest, settings, is_remote(settings) and not stored_answers_only),
        manifest.cases,
        continues=manifest,
        stored_answers_only=stored_answers_only,
        endpoints=manifest.endpoints if command == "resume" else {},
    )


def _tasks(sources: list[Any], settings: Settings) -> Iterator[Task]:
    tasks = read_tasks(sources, settings, recorded=settings.agent == RECORDED)
    return (_for_adapter(task, settings) for task in tasks) if is_remote(settings) else tasks


def _for_adapter(task: Task, settings: Settings) -> Task:
    if not (task.route or settings.agent or settings.adapter):
        raise UsageError(NOTHING_TO_TEST)
    return with_context(task)


def _saved_tasks(
    folder: RunFolder, manifest: Manifest, settings: Settings, needs_secrets: bool
) -> Iterator[Task]:
    def read_again() -> Iterator[Task]:
        here = Path(settings.secret_sources.get(CASES, "."))
        return read_tasks(
            [here / Path(name).expanduser() for name in manifest.cases], settings, recorded=False
        )

    tasks = saved_tasks(folder.checkpoint, manifest.tasks_digest, revealed=True)
    return with_case_secrets(tasks, settings, read_again, folder.path) if needs_secrets else tasks


def _as_sources(cases: Any) -> list[Any]:
    """A list of paths is several sources, and a list of rows is one."""
    if isinstance(cases, list | tuple) and all(map(is_path, cases)):
        return list(cases)
    return [[cases] if isinstance(cases, dict | Task) else cases]


def _pull(rows: AsyncIterable[Any]) -> Iterator[Any]:
    """An async iterable, as seen from a worker thread."""
    iterator, end = aiter(rows), object()

    async def take() -> Any:
        return await anext(iterator, end)

    while (row := anyio.from_thread.run(take)) is not end:
        yield row
