"""Refusing fields that have no role, where ignoring them would give a wrong score."""

import re
import shlex
from typing import Any

from evalmill.errors import UsageError
from evalmill.records import Task
from evalmill.setup.cases.roles import Roles, normal_name, split_path
from evalmill.setup.cases.values import as_text, parsed_cell

_ANSWER_WORDS = {"answer", "answers", "expected", "gold", "golden", "solution", "truth", "reference"}
# Beside a recorded answer, these are that answer or somebody's grade of it.
_UNRECORDED_ANSWERS = {"label", "correct", "output", "response", "completion"}
_OPTIONS = {"choices", "options"}
_PROSE = {"context", "passage", "system", "system_prompt"}


class UnusedFields:
    """Inspects the first row of each shape for an answer or a passage that the run would ignore."""

    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        settings = roles.settings
        self._knows_what_to_expect = bool(settings.checks or settings.rubric)
        self._sends_input_alone = settings.models and not (
            settings.agent or settings.environment or roles.template
        )
        self._prose = _PROSE - ({"system", "system_prompt"} if settings.system else set())
        self._answer: str | None = None

    def inspect(self, row: dict[str, Any], task: Task) -> None:
        roles = self._roles
        if task.expected or task.expectations or task.scoring or roles.locate("expected", row)[0]:
            self._knows_what_to_expect = True
        in_use = {split_path(path, row)[0] for path in (*roles.input_paths, *roles.paths.values())}
        spare = {normal_name(key): key for key in row if key in task.metadata and key not in in_use}
        self._answer = self._answer or next(
            (key for name, key in spare.items() if self._is_answer(name)), None
        )
        if self._sends_input_alone and isinstance(task.input, str) and not task.scoring:
            for name, key in spare.items():
                is_options = name in _OPTIONS or (name == "a" and "b" in spare)
                if (is_options or name in self._prose) and _is_left_out(row[key], task.input, is_options):
                    raise UsageError(
                        f"the field {key!r} would not be sent to the model. Make it part of the input, as in "
                        f"--template '{{input}} {{{key}}}', or leave it out with --template '{{input}}'."
                    )

    def _is_answer(self, name: str) -> bool:
        if name in _UNRECORDED_ANSWERS:
            return not self._roles.recorded
        return not _ANSWER_WORDS.isdisjoint(re.findall("[a-z]+", name))

    def check_expected_found(self) -> None:
        if self._answer and not self._knows_what_to_expect:
            raise UsageError(
                f"No case has an expected value, but there is a field {self._answer!r}. Name it with --field "
                f"expected={shlex.quote(self._answer)}, or give --check quality to judge without it."
            )


def _is_left_out(value: Any, given: str, is_options: bool) -> bool:
    """Whether the input lacks a field's options or prose. Up to three words are taken for a label."""
    value = parsed_cell(value)
    items = value if isinstance(value, list) else [value]
    texts = [as_text(item) for item in items if not isinstance(item, dict | list | None)]
    return any(text not in given and (is_options or len(text.split()) > 3) for text in texts)
