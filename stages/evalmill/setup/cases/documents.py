"""Finding the cases in a parsed JSON, YAML or TOML document."""

import shlex
from pathlib import Path
from typing import Any

from evalmill import registry
from evalmill._util.terminal import say
from evalmill.errors import UsageError
from evalmill.setup.cases.messages import is_messages
from evalmill.setup.cases.names import follow, normal_name, quote_names
from evalmill.setup.cases.roles import ROLE_NAMES, Roles

LIST_NAMES = frozenset(
    {"cases", "case", "test_cases", "tests", "data", "examples", "samples", "tasks", "rows", "items"}
    | {"records", "questions", "outputs"}
)
_CASE_NAMES = ROLE_NAMES - {"output", "id", "tags", "tag", "category", "image", "images"} | {"thresholds"}

# Configs have `inputs` and `vars` too, but not beside these.
_LAID_OUT_NAMES = ("outputs", "assert", "label", "answer", "answerKey", "conversations")


class NoCases(UsageError):
    """Raised for a file that is something else, such as a config. A folder's search skips such a file."""


def note_skipped(place: str, why: str = "it holds no cases") -> None:
    say(f"Skipped {place}: {why}.")


def cases_in(document: Any, path: Path, roles: Roles, below: str | None = None) -> list[Any]:
    """Return a document's cases; it may be one itself. `below` is what is left of `rows`."""
    if roles.rows:
        found = document if roles.rows == "." else follow(document, below or roles.rows)
        if not isinstance(found, list | dict):
            is_object = isinstance(document, dict)
            keys = f"Its keys are {quote_names(document)}." if is_object else "It is a list already."
            raise UsageError(f"{path}: --field rows={roles.rows} finds no list. {keys}")
        return _keyed(found, roles) or [found] if isinstance(found, dict) else found
    if isinstance(document, list):
        return [document] if is_messages(document) else document
    if isinstance(document, str) and ":" in document:
        raise UsageError(
            f"{path} is one text, {document[:40]!r}. A key's colon needs a plain space after it."
        )
    if not isinstance(document, dict):
        raise NoCases(f"{path} holds no cases. It should be a list of objects, each with an `input`.")
    if registry.load("formats", "evalview").is_skill_test(document):
        raise NoCases(f"{path} tests an EvalView skill, which is not a file of cases.")
    return [document] if roles.names_input(document) else _nested(document, path, roles)


def _nested(document: dict[str, Any], path: Path, roles: Roles) -> list[Any]:
    lists = {key: value for key, value in document.items() if holds_cases(key, value, roles)}
    if len(lists) > 1:
        raise several_lists(path, list(lists))
    if lists:
        return [with_prefix(case, document) for case in next(iter(lists.values()))]
    if keyed := _keyed(document, roles):
        return keyed
    if roles.has_input(document) and not document.keys().isdisjoint(_LAID_OUT_NAMES):
        return [document]
    inner = {key: value for key, value in document.items() if isinstance(value, dict)}
    for key, value in inner.items():
        for name in (name for name, item in value.items() if holds_cases(name, item, roles)):
            raise UsageError(
                f"{path}: the cases are nested. Point at them with --field rows={shlex.quote(f'{key}.{name}')}."
            )
        if roles.has_input(value) or _keyed(value, roles):
            raise UsageError(
                f"{path}: the cases are nested. Point at them with --field rows={shlex.quote(key)}."
            )
    if any(normal_name(key) in _CASE_NAMES for key in document):
        return [document]
    raise NoCases(
        f"{path} holds no cases: its keys are {quote_names(document)}. Name the list with --field rows=NAME, or "
        "the input with --field input=NAME."
    )


def with_prefix(case: Any, document: dict[str, Any]) -> Any:
    """The case with the instruction that a BIG-bench file gives once for all."""
    prefix = document.get("task_prefix")
    return {"task_prefix": prefix} | case if prefix and isinstance(case, dict) else case


def several_lists(path: Path, keys: list[str]) -> UsageError:
    return UsageError(
        f"{path}: {quote_names(keys)} could each hold the cases. Choose with --field rows={shlex.quote(keys[0])}."
    )


def holds_cases(key: str, value: Any, roles: Roles) -> bool:
    """Whether a document's value under this key looks like the list of cases."""
    if not isinstance(value, list) or not value:
        return False
    if not isinstance(value[0], dict):
        return normal_name(key) in ("questions", "prompts", "inputs")  # a config's `cases` lists files
    return normal_name(key) in LIST_NAMES or roles.has_input(value[0]) or not _CASE_NAMES.isdisjoint(value[0])


def _keyed(document: dict[str, Any], roles: Roles) -> list[Any]:
    """Return the cases of a document that keys them by id; an empty list for any other."""
    if not all(isinstance(case, dict) and roles.has_input(case) for case in document.values()):
        return []
    return [case if roles.locate("id", case)[0] else {"id": key} | case for key, case in document.items()]
