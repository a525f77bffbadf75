"""From what a user typed to an Order: cases and options for `run`, or a folder for `resume` and `rejudge`."""

import os
from collections.abc import AsyncIterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import anyio

from evalmill.errors import UsageError
from evalmill.execute.agents import RECORDED
from evalmill.hooks import search_first
from evalmill.records import Task
from evalmill.running.config import read_config
from evalmill.running.provenance import UNIMPORTABLE
from evalmill.running.work import Order
from evalmill.settings import CHANGEABLE, Settings
from evalmill.settings.build import build, canonical, fields_of, flag_of, option_of, validated
from evalmill.settings.judging import JudgeSettings
from evalmill.setup.cases import read_tasks
from evalmill.store.folder import RunFolder
from evalmill.store.manifest import read_manifest
from evalmill.store.spool import saved_tasks


def order_to_run(cases: Any, options: Mapping[str, Any]) -> Order:
    sources, configured = _apply_config(_as_sources(cases))
    given = canonical(Settings, options)
    for name in given.keys() & configured.keys():
        if isinstance(configured[name], dict):  # KEY=VALUE flags add to the file's.
            given[name] = configured[name] | validated(fields_of(Settings)[name], given[name])
    settings = build(Settings, configured | given)
    if not sources:
        raise UsageError(
            "There are no cases. Name a cases file, or list some under `cases:` in the config file."
        )
    if settings.fresh and settings.reuse:
        raise UsageError("--fresh and --reuse ask for opposite things. Keep one of them.")
    pulled = [_pull(source) if isinstance(source, AsyncIterable) else source for source in sources]
    return Order(
        "run",
        settings,
        lambda: read_tasks(pulled, settings, recorded=settings.agent == RECORDED),
        [os.fspath(source) if _is_path(source) else f"<{type(source).__name__}>" for source in sources],
        waits_for_tasks=any(isinstance(source, AsyncIterable) for source in sources),
    )


def order_to_continue(command: str, path: str | os.PathLike[str], options: Mapping[str, Any]) -> Order:
    folder = RunFolder.at(os.fspath(path))
    manifest = read_manifest(folder.path)
    given = canonical(Settings, options)
    allowed = {name for group in CHANGEABLE[command] for name in fields_of(group)}
    for name in given.keys() - allowed:
        flag = flag_of(fields_of(Settings)[name])
        raise UsageError(f"`{command}` cannot change --{flag}. Use `evalmill run` with --out {folder.path}.")
    for import_path in reversed(manifest.import_paths):
        search_first(Path(import_path))
    settings = build(Settings, given | {"out": folder.path}, stored=manifest.settings)
    stored_answers_only = command == "rejudge" or manifest.finished
    for name, field in fields_of(Settings).items():
        is_needed = option_of(field).code and (name in fields_of(JudgeSettings) or not stored_answers_only)
        if is_needed and name not in given and UNIMPORTABLE in str(manifest.settings.get(name)):
            raise UsageError(
                f"This run's --{flag_of(field)} is defined in {manifest.script}. "
                f"Run that again, with {str(folder.path)!r} as its folder."
            )
    return Order(
        command,
        settings,
        lambda: saved_tasks(folder.checkpoint, manifest.tasks_digest),
        manifest.cases,
        continues=manifest,
        stored_answers_only=stored_answers_only,
        endpoints=manifest.endpoints if command == "resume" else {},
    )


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _as_sources(cases: Any) -> list[Any]:
    """A list of paths is several sources, and a list of rows is one."""
    if isinstance(cases, list | tuple) and all(map(_is_path, cases)):
        return list(cases)
    return [[cases] if isinstance(cases, dict | Task) else cases]


def _apply_config(sources: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Case files named beside a config file replace its own."""
    # Few files, or else they are all cases: reading each of a thousand twice would be slow.
    candidates = sources if len(sources) <= 8 else sources[:1]
    configs = {
        source: config for source in filter(_is_path, candidates) if (config := read_config(Path(source)))
    }
    if not configs:
        return sources, {}
    if len(configs) > 1:
        raise UsageError(f"{' and '.join(map(str, configs))} are each a config file. Name only one.")
    [(path, (cases, options))] = configs.items()
    return [source for source in sources if source != path] or cases, options


def _pull(rows: AsyncIterable[Any]) -> Iterator[Any]:
    """An async iterable, as seen from a worker thread."""
    iterator, end = aiter(rows), object()

    async def take() -> Any:
        return await anext(iterator, end)

    while (row := anyio.from_thread.run(take)) is not end:
        yield row
