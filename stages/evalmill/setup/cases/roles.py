"""Field roles: which of a row's fields is its input, its expected value and so on."""

import re
import shlex
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from evalmill._util.patterns import compiled
from evalmill.config import Settings
from evalmill.errors import UsageError, did_you_mean
from evalmill.setup.cases.template import PromptTemplate

FILE_NAME = "__file__"
"""The path that stands for the name of the case's file."""

# A role's second group of names counts only where the row has none from its first.
DEFAULT_NAMES: dict[str, tuple[tuple[str, ...], ...]] = {
    "input": (("input", "question", "prompt", "query", "instruction", "messages"), ("problem", "user_input")),
    "expected": (
        ("expected", "expected_output", "expected_answer", "answer", "target", "ideal", "ground_truth"),
        ("answers", "targets", "best_answer", "correct_answer", "short_answer", "reference_answer", "gold"),
    ),
    "output": (("output", "actual_output", "model_output", "prediction", "response", "completion"),),
    "id": (("id", "task_id", "case_id"), ("question_id", "sample_id", "test_id")),
    "repeat": (("repeat", "repeat_idx"),),
    "category": (("category",),),
    "tags": (("tags",), ("tag",)),
    "image": (("image", "images", "image_url", "image_path"),),
}
INPUT_NAMES = frozenset({"turns", *(name for group in DEFAULT_NAMES["input"] for name in group)})
ROLE_NAMES = frozenset(name for groups in DEFAULT_NAMES.values() for group in groups for name in group)

ABSENT: Any = object()


@lru_cache(maxsize=4096)
def normal_name(name: str) -> str:
    """A field's name without regard to letter case or to how its words are joined."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name.strip("\ufeff\u200b \t\n\xa0"))
    return re.sub(r"[\s_-]+", "_", spaced).casefold()


def key_for(name: str, keys: Collection[str]) -> str | None:
    if name in keys:
        return name
    wanted = normal_name(name)
    return next((key for key in keys if normal_name(key) == wanted), None)


def split_path(path: str, keys: Collection[str]) -> tuple[str | None, str]:
    """The key that a dotted path starts with, which may hold dots itself, and the rest of the path."""
    head = path
    while head:
        if (key := key_for(head, keys)) is not None:
            return key, path[len(head) + 1 :]
        head = head.rpartition(".")[0]
    return None, path


def follow(value: Any, path: str) -> Any:
    """What a dotted path leads to, or ABSENT. A number in it indexes a list."""
    while path:
        if isinstance(value, dict):
            key, path = split_path(path, value)
            if key is None:
                return ABSENT
            value = value[key]
        elif isinstance(value, list):
            index, _, path = path.partition(".")
            if not re.fullmatch(r"-?[0-9]{1,9}", index) or not -len(value) <= int(index) < len(value):
                return ABSENT
            value = value[int(index)]
        else:
            return ABSENT
    return value


def quote_names(names: Iterable[str]) -> str:
    """Quote the first few names for a message. Long ones, such as a headerless file's cells, are cut."""
    shown = [repr(name if len(name) <= 40 else name[:40] + "...") for name in names]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "") or "none"


class Roles:
    """The settings for reading rows, validated once, and a record of which named fields have been found."""

    def __init__(self, settings: Settings, *, recorded: bool) -> None:
        self.settings = settings
        self.recorded = recorded
        self.paths = {role.strip().lower(): str(path).strip() for role, path in settings.fields.items()}
        for role, path in self.paths.items():
            if role not in DEFAULT_NAMES and role != "rows":
                raise UsageError(
                    f"--field {role}={path}: no such role. {did_you_mean(role, [*DEFAULT_NAMES, 'rows'])}"
                )
            if not path:
                raise UsageError(f"--field {role}= names no field. Write it as --field {role}=NAME.")
        self.rows = self.paths.pop("rows", None)
        self.template = PromptTemplate(settings.template) if settings.template is not None else None
        if settings.extract_expected:
            compiled(settings.extract_expected)
        self.structured = any(map(_may_take_data, settings.checks))
        """Some check may want data, so an object as expected value or output is kept, as JSON text."""
        self.unseen = {role for role in self.paths if recorded or role not in ("output", "repeat")}
        self.has_tries = False
        self.first_keys: tuple[str, ...] = ()

    @property
    def input_paths(self) -> list[str]:
        """The paths that --field input and --template take the input from."""
        named = [self.paths["input"]] if "input" in self.paths else []
        return named + [path for path in (self.template.paths if self.template else ()) if path != FILE_NAME]

    def has_input(self, keys: Collection[str]) -> bool:
        paths = self.input_paths
        if any(split_path(path, keys)[0] is not None for path in paths):
            return True
        return any(normal_name(key) in INPUT_NAMES for key in keys)

    def locate(self, role: str, keys: Collection[str]) -> tuple[str | None, str]:
        """The key that holds a role in rows with these keys, and the path below it."""
        if role in self.paths:
            return split_path(self.paths[role], keys)
        taken = {split_path(path, keys) for path in self.paths.values()}
        for names in DEFAULT_NAMES[role]:
            found = [key for key in keys if normal_name(key) in names and (key, "") not in taken]
            if len(found) > 1:
                joining = ", or join them with --template" if role == "input" else ""
                raise UsageError(
                    f"{' and '.join(map(repr, found))} could each be the {role}. "
                    f"Choose one, as in --field {role}={shlex.quote(found[0])}{joining}."
                )
            if found:
                return found[0], ""
        return None, ""

    def missing(self, role: str, keys: Collection[str]) -> str:
        if role in self.paths:
            return f"--field {role}={self.paths[role]} finds nothing. The fields are {quote_names(keys)}."
        return f"there is no {role} among the fields {quote_names(keys)}. Name it with --field {role}=NAME."

    def check_all_found(self) -> None:
        """Refuse a --field that no case has. One that only some cases have is fine."""
        if self.unseen:
            raise UsageError(self.missing(min(self.unseen), self.first_keys))


def _may_take_data(check: Any) -> bool:
    """Whether a check, however it is written, is `json` or the user's own."""
    name = next(iter(check), "") if isinstance(check, dict) else getattr(check, "kind", check)
    return not isinstance(name, str) or bool(re.fullmatch(r"(?s)json([=:].*)?|[^=]+:[\w.]+", name))
