"""Keeps an agent's literal secrets off disk, and finds them again for `resume`."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from evalmill._util.jsonio import encode
from evalmill._util.redaction import redact_json
from evalmill.config.adapters import usual_name
from evalmill.config.addresses import (
    is_sealed,
    is_url,
    parse_headers,
    sealed_headers,
    sealed_options,
    sealed_url,
    url_digest,
)
from evalmill.errors import UsageError
from evalmill.records import Task

Options = Mapping[str, Any]

CASES = "cases"
"""In `secret_sources`, the folder that the case files were named from."""

_ROUTE_TYPES: dict[str, Any] = {
    **dict.fromkeys(("endpoint", "adapter"), str),
    **dict.fromkeys(("headers", "adapter_options"), dict),
    "timeout": int | float,
}
_SEALS: dict[str, Callable[[Any], Any]] = {
    "agent": lambda agent: sealed_url(agent) if is_url(agent) else agent,
    "endpoint": sealed_url,
    "headers": sealed_headers,
    "adapter_options": sealed_options,
    "allow_origins": lambda urls: [
        re.sub(r"(?<=://)[^/]*@|(?<=[^:/])[/?].*", "", url)
        for url in ([urls] if isinstance(urls, str) else urls)
    ],
}


def sealed(options: Options) -> dict[str, Any]:
    """Settings, or a case's route, as they may be stored."""
    return {name: _SEALS[name](value) if name in _SEALS else value for name, value in options.items()}


def sources_of(used: Options, layers: Iterable[tuple[Path | None, Options]]) -> dict[str, str]:
    """The file that each value came from, for those that may be secret."""
    wanted = {item: value for item, value in _items(sealed(used)).items() if is_sealed(value)}
    last = {item: path for path, options in layers for item in _items(options).keys() & wanted.keys()}
    return {item: str(path.resolve()) for item, path in last.items() if path}


def restored(stored: Options, given: Options, read: Callable[[Path], Options], run: Path) -> dict[str, Any]:
    """The agent's settings in full. What is given again may differ from the run's own only in its secrets."""
    if usual_name(given.get("adapter", stored.get("adapter"))) != stored.get("adapter"):
        raise _cannot_change("--adapter", run)
    items, again, sources = _items(stored), _items(given), stored.get("secret_sources", {})
    for item, value in again.items():
        if not item.startswith("headers.") and not _is_same(item, value, items.get(item)):
            raise _cannot_change(_flag(item), run)
    for item, value in items.items():
        if item not in again and is_sealed(value) and item in sources:
            again |= _read_again(item, Path(sources[item]), items, read)
    if lost := [item for item, value in items.items() if item not in again and is_sealed(value)]:
        raise UsageError(
            "Secrets are not stored in a run folder, and this run needs some again. Fill them in here:\n"
            f"  evalmill resume {shlex.quote(str(run))} {' '.join(_how_to_give(item, items[item]) for item in lost)}\n"
            "A secret written as ${NAME} is read from the environment, and never has to be given again."
        )
    options: dict[str, Any] = {"headers": {}, "adapter_options": {}}
    spelt = {name.lower(): name for name in (*stored.get("headers", ()), *given.get("headers", ()))}
    for item, value in (items | again).items():
        group, _, name = item.partition(".")
        name = spelt[name] if group == "headers" else name
        options[group] = options[group] | {name: value} if name else value
    kept = {item: path for item, path in sources.items() if item not in _items(given)}
    return options | {"secret_sources": kept}


def refuse_masked(stored: Options, needed: Iterable[str], run: Path) -> None:
    """Raise UsageError if a needed check, prompt or other setting was stored with a secret masked in it."""
    if masked := [name for name in needed if name not in _SEALS and is_sealed(stored.get(name))]:
        raise UsageError(
            f"A secret in this run's setting {masked[0]!r} was not stored. Give the options again: "
            f"evalmill run CASES... --out {shlex.quote(str(run))} --reuse. Finished work is reused."
        )


def _items(options: Options) -> dict[str, Any]:
    """Flatten the agent's settings to `agent`, `headers.NAME` and `adapter_options.NAME`."""
    items = {"agent": options["agent"]} if is_url(options.get("agent")) else {}
    items |= {f"headers.{name.lower()}": value for name, value in options.get("headers", {}).items()}
    return items | {f"adapter_options.{name}": it for name, it in options.get("adapter_options", {}).items()}


def _is_same(item: str, value: Any, stored: Any) -> bool:
    group, _, name = item.partition(".")
    kept = _SEALS[group]({name: value})[name] if name else _SEALS[group](value)
    return encode(stored) in (encode(kept), redact_json(encode(kept)))


def _read_again(item: str, path: Path, stored: Options, read: Callable[[Path], Options]) -> dict[str, Any]:
    """Read a secret from its file, unless that is gone or now describes another agent."""
    try:
        found = _items(read(path))
    except UsageError:
        return {}
    is_moved = "agent" in found and not _is_same("agent", found["agent"], stored.get("agent"))
    is_intact = item in found and _is_same(item, found[item], stored[item])
    return {item: found[item]} if is_intact and not is_moved else {}


def _flag(item: str) -> str:
    return {"agent": "--endpoint", "headers": "--header"}.get(item.partition(".")[0], "--adapter-option")


def _how_to_give(item: str, value: Any) -> str:
    group, _, name = item.partition(".")
    text = value if isinstance(value, str) else encode(value).decode()
    written = {"agent": text, "headers": f"{name}: {text}"}.get(group, f"{name}={text}")
    return f"{_flag(item)} {shlex.quote(written)}"


def _cannot_change(flag: str, run: Path) -> UsageError:
    return UsageError(
        f"`resume` takes {flag} only to be given its secrets again. Give all the options again: "
        f"evalmill run CASES... --out {shlex.quote(str(run))} --reuse"
    )


def sealed_tasks(tasks: Iterable[Task], case_secrets: dict[str, Any]) -> Iterator[Task]:
    """The tasks with their routes sealed. A route that holds a secret goes into `case_secrets`."""
    for task in tasks:
        if task.route:
            route, stored = _both_forms(task)
            if is_sealed(stored):
                case_secrets[task.id] = route
            others = {key: replace(each, route=stored) for key, each in task.by_template.items()}
            task = replace(task, route=stored, by_template=others)
        yield task


def with_case_secrets(
    tasks: Iterable[Task], case_secrets: dict[str, Any], read_again: Callable[[], Iterable[Task]], run: Path
) -> Iterator[Task]:
    """A run's stored tasks, with their secrets taken from the case files again."""
    found: dict[str, tuple[dict[str, Any], dict[str, Any]]] | None = None
    for task in tasks:
        if task.route and is_sealed(task.route):
            if found is None:
                try:
                    found = {case.id: _both_forms(case) for case in read_again() if case.route}
                except UsageError:
                    found = {}
            route, stored = found.get(task.id, ({}, {}))
            if stored != task.route:
                raise UsageError(
                    f"Case {task.id!r} has a secret of its own, which is not stored, and its file has changed or is "
                    f"gone. Give the cases again: evalmill run CASES... --out {shlex.quote(str(run))} --reuse, "
                    "with the same options. Finished work is reused."
                )
            case_secrets[task.id] = route
        yield task


def _both_forms(task: Task) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a case's route as it is used, and as it is stored."""
    route = dict(task.route)
    for name, value in route.items():
        if not isinstance(value, _ROUTE_TYPES.get(name, ())):
            takes = ", ".join(_ROUTE_TYPES)
            raise UsageError(f"Case {task.id!r}: its route cannot have this {name!r}. It takes {takes}.")
    if "headers" in route:
        route["headers"] = parse_headers(route["headers"])
    stored = sealed(route)
    if "endpoint" in route:  # The sealed form may hide what tells two agents apart.
        stored["digest"] = url_digest(task.route["endpoint"])
    return route, stored
