"""Turning rows of one shape into tasks. Their roles are worked out once, not for each row."""

from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeGuard

from msgspec.structs import force_setattr

from evalmill._util.jsonio import well_formed
from evalmill._util.patterns import extract
from evalmill._util.spelt import unspelt
from evalmill._util.texts import composed
from evalmill.errors import Fault, UsageError
from evalmill.records import Expectation, Message, Task, text_of
from evalmill.setup.cases.images import looks_like_image
from evalmill.setup.cases.messages import input_of, is_messages, turns_of, with_images
from evalmill.setup.cases.roles import (
    ABSENT,
    FILE_NAME,
    Roles,
    follow,
    key_for,
    normal_name,
    quote_names,
    split_path,
)
from evalmill.setup.cases.rows import Rows
from evalmill.setup.cases.values import (
    as_text,
    expected_in_cell,
    not_text,
    parsed_cell,
    repeat_of,
    scalar_text,
    tags_of,
)

Row = dict[str, Any]
Getter = Callable[[Row], Any]
Built = tuple[Task, Any]
"""A task of our own making, which may still be changed, and the content that names it if it has no id."""

_CONTEXT = ("environment_data", "user_data", "protocol")
_NESTED = ("metadata", "evaluation_data", *_CONTEXT)
TURNS_DIFFER = "the input differs from the first of the `turns`. Give only the turns, and no --template."


class Layout:
    """The reader of the rows that have one set of keys."""

    def __init__(self, keys: tuple[str, ...], rows: Rows, roles: Roles) -> None:
        self._keys, self._roles, self._cells = keys, roles, rows.cells
        self._folder = rows.path.parent if rows.path else Path()
        self._file = well_formed(rows.path.name).removesuffix(".gz").rpartition(".")[0] if rows.path else None
        self._taken: set[str] = set()
        roles.first_keys = roles.first_keys or keys
        self._turns = key_for("turns", keys)
        self._fields = {path: self._field(path) for path in roles.template.paths} if roles.template else None
        self._input = None if self._fields else self._role("input", needed=self._turns is None)
        if self._fields and "input" in roles.paths:
            self._role("input", needed=True, take=False)
        self._id = self._role("id", needed="id" in roles.paths)
        self._expected = self._role("expected")
        self._category = self._role("category")
        self._tags = self._role("tags")
        self._output = self._role("output", needed=True) if roles.recorded else None
        self._repeat = self._role("repeat") if roles.recorded else None
        self._image_key = roles.locate("image", keys)[0]
        self._image = self._role("image", take=False)
        others = [key for key in keys if key not in self._taken]
        self._nested = {key: normal_name(key) for key in others if normal_name(key) in _NESTED}
        self._others = [key for key in others if key not in self._nested]
        self._edits_expected = bool(roles.settings.extract_expected or roles.settings.split_expected)
        self._is_short_form = "short_answer" in keys and "query" not in keys
        self._is_transcript = not (self._expected or roles.recorded) and "messages" in self._taken
        self._has_extras = bool(
            self._is_transcript or self._is_short_form or self._tags or self._image or self._turns
        )

    def build(self, row: Row) -> Built:
        given = content = self._input(row) if self._input else None
        if type(given) is not str or not given or given.isspace() or given[0] == "[":
            given, content = self._read_input(given, row)
        name = self._id(row) if self._id else ""
        if type(name) is not str:
            name = scalar_text(name, "id") or ""
        metadata = {}
        for key in self._others:
            value = row[key]
            metadata[key] = value if type(value) is str else unspelt(value)
        expected = self._expected(row) if self._expected else None
        task = Task(
            given, expected, name.strip(), self._category and _category(self._category(row)), metadata
        )
        if self._expected and (
            type(expected) is not str or expected.lstrip()[:1] in "[{" or self._edits_expected
        ):
            force_setattr(task, "expected", self._read_expected(expected, task))
        for key in self._nested:
            self._add_nested(task, self._nested[key], row[key])
        if self._output:
            output = self._output(row)
            force_setattr(task, "output", output if type(output) is str else self._read_output(output))
            force_setattr(task, "repeat", self._read_repeat(self._repeat(row)) if self._repeat else 0)
        return self._add_extras(task, content, row) if self._has_extras else (task, content)

    def _role(self, role: str, *, needed: bool = False, take: bool = True) -> Getter | None:
        roles = self._roles
        if roles.paths.get(role) == FILE_NAME:
            roles.unseen.discard(role)
            return lambda row: self._file
        key, below = roles.locate(role, self._keys)
        if key is None:
            if needed or (self._cells and role in roles.paths):  # a table's rows all have its columns
                raise UsageError(roles.missing(role, self._keys))
            return None
        if not below:
            roles.unseen.discard(role)
            self._taken.update([key] if take else [])
            return itemgetter(key)

        def nested(row: Row) -> Any:
            parent = parsed_cell(row[key])
            if (value := follow(parent, below)) is not ABSENT:
                roles.unseen.discard(role)
                return value
            if needed:
                inner = [f"{key}.{name}" for name in parent] if isinstance(parent, dict) else self._keys
                raise UsageError(roles.missing(role, inner))
            return None

        return nested

    def _field(self, path: str) -> Getter:
        key, below = split_path(path, self._keys)
        if path == "input" and (key is None or "input" in self._roles.paths):
            # Like every field of a template it stays in the metadata, by which two prompts' runs are paired.
            return self._role("input", needed=True, take=False) or itemgetter(path)
        if path == FILE_NAME:
            return lambda row: self._file
        if key is None:
            raise UsageError(
                f"--template uses {{{path}}}, but the fields are {quote_names(self._keys)}. "
                "If those braces are only text, put a backslash before them."
            )
        return (lambda row: follow(parsed_cell(row[key]), below)) if below else itemgetter(key)

    def _read_input(self, given: Any, row: Row) -> tuple[Any, Any]:
        if self._fields:
            return self._fill(self._fields, row)
        if self._turns and not given and (turns := turns_of(row[self._turns])):
            given = turns[0].input
        elif self._cells and is_messages(messages := parsed_cell(given)):
            given = messages
        given = input_of(given, self._folder)
        return given, given

    def _fill(self, fields: dict[str, Getter], row: Row) -> tuple[Any, Any]:
        assert self._roles.template
        texts = {}
        for path, get in fields.items():
            value = get(row)
            if value is ABSENT or is_messages(value):
                found = "is missing here" if value is ABSENT else "is a message list, not text"
                raise UsageError(f"{{{path}}} in --template {found}.")
            texts[path] = "" if value is None else as_text(value)
        values = list(texts.values())
        input_of("".join(values), self._folder)
        # The id follows the row's values, not the template, so that runs of two prompts can be paired.
        return self._roles.template.fill(texts), values[0] if len(values) == 1 else values

    def _read_expected(self, value: Any, task: Task) -> str | list[str] | None:
        if self._cells and isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            value = expected_in_cell(value, structured=self._roles.structured)
        if isinstance(value, dict) and value.get("type") in ("comparison", "behavior"):
            description = value.get("description")
            if not isinstance(description, str) or not description.strip():
                raise UsageError(f"an expected output of type {value['type']!r} needs a `description`.")
            if value["type"] == "behavior":
                behavior = Expectation("behavior", {"description": str(description)})
                force_setattr(task, "expectations", (behavior,))
                return None
            value = description
        if value is None or (self._cells and isinstance(value, str) and not value.strip()):
            return None
        answers = self._edited(self._answers(value))
        return answers[0] if len(answers) == 1 and not isinstance(value, list) else answers or None

    def _answers(self, value: Any) -> list[str]:
        items = value if isinstance(value, list) else [value]
        if self._roles.structured and not (items and all(type(item) is str for item in items)):
            return [as_text(value)]
        for item in items:
            if isinstance(item, dict | list):
                raise UsageError(f"{not_text(item, 'expected')} To compare it as data, use --check json.")
        return [as_text(item) for item in items if item is not None]

    def _edited(self, answers: list[str]) -> list[str]:
        if pattern := self._roles.settings.extract_expected:
            answers = [_extracted(pattern, answer) for answer in answers]
        if separator := self._roles.settings.split_expected:
            answers = [part.strip() for answer in answers for part in answer.split(separator) if part.strip()]
        return answers

    def _read_output(self, value: Any) -> str | None:
        last = value[-1] if is_messages(value) else value
        if isinstance(last, dict) and last.get("role") == "assistant":
            return text_of(input_of([last], self._folder)[0])  # type: ignore[arg-type]
        return (
            as_text(value) if self._roles.structured and value is not None else scalar_text(value, "output")
        )

    def _read_repeat(self, value: Any) -> int:
        self._roles.has_tries |= value is not None
        return value if type(value) is int and 0 <= value < 10**9 else repeat_of(value)

    def _add_extras(self, task: Task, content: Any, row: Row) -> Built:
        if self._is_transcript and _ends_in_answer(task.input):  # as in a file for fine-tuning
            force_setattr(task, "expected", self._read_expected(text_of(task.input.pop()), task))
        if self._is_short_form:  # MASEval's other way to write a task
            task.metadata.setdefault("evaluation_data", {"short_answer": unspelt(row["short_answer"])})
            if "text" in task.metadata:
                task.context.setdefault("environment_data", {"text_content": task.metadata.pop("text")})
        if self._tags:
            force_setattr(task, "tags", tags_of(self._tags(row)))
        if self._turns and (turns := turns_of(row[self._turns])):
            if turns[0].input != task.input:
                raise UsageError(TURNS_DIFFER)
            del task.metadata[self._turns]
            force_setattr(task, "turns", turns)
            content = [turn.input for turn in turns]
        images = parsed_cell(self._image(row)) if self._image else None
        if images and ("image" in self._roles.paths or looks_like_image(images)):
            task.metadata.pop(self._image_key or "", None)
            force_setattr(task, "input", with_images(task.input, images, self._folder))
            content = task.input
        return task, content

    def _add_nested(self, task: Task, name: str, spelt: Any) -> None:
        """Spread a `metadata` field, and take MASEval's fields to where its benchmarks look for them."""
        metadata = task.metadata
        if type(spelt) is not dict and (spelt := parsed_cell(spelt)) in (None, ""):
            return
        if name != "metadata" or type(spelt) is not dict:
            (task.context if name in _CONTEXT else metadata)[name] = unspelt(spelt)
            return
        for key, value in spelt.items():
            if key not in metadata:
                metadata[key] = value if type(value) is str else unspelt(value, 1)
        if task.category is None and type(category := spelt.get("category")) not in (dict, list):
            force_setattr(task, "category", _category(category))
        if "tags" in spelt and unspelt(spelt["tags"]):
            force_setattr(task, "tags", tags_of(spelt["tags"]))


def _ends_in_answer(given: str | list[Message]) -> TypeGuard[list[Message]]:
    return (
        isinstance(given, list)
        and len(given) > 1
        and given[-1]["role"] == "assistant"
        and bool(text_of(given[-1]))
    )


def _extracted(pattern: str, text: str) -> str:
    try:
        if found := extract(pattern, text):
            return found.strip()
    except Fault as fault:
        raise UsageError(fault.message) from None
    raise UsageError(f"--extract-expected {pattern!r} finds nothing in the text ending {text[-60:]!r}.")


def _category(value: Any) -> str | None:
    text = value if type(value) is str else scalar_text(value, "category")
    return (composed(text).strip() or None) if text else None
