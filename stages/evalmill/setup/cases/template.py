"""Prompt templates over a row's fields."""

import re
from collections.abc import Mapping

from evalmill.errors import UsageError
from evalmill.jsonio import well_formed

_PATH = r"\w(?:[\w .-]*\w)?"
_FIELD = re.compile(rf"\\(\{{+)(?= *{_PATH} *\}})|\{{\{{ *({_PATH}) *\}}\}}|\{{({_PATH})\}}")


class Template:
    """Text with {name} or {{name}} fields. Other braces are text, so JSON in a prompt needs no escaping."""

    def __init__(self, text: str) -> None:
        self._text = well_formed(text)
        found = _FIELD.findall(text)
        double, single = ([match[group] for match in found if match[group]] for group in (1, 2))
        if double and single:
            raise UsageError(
                f"--template has both {{{{{double[0]}}}}} and {{{single[0]}}}. Write every field the same "
                "way, and put a backslash before braces that are only text."
            )
        self.paths = sorted({*double, *single})
        if not self.paths:
            raise UsageError(
                "--template uses no field, so every case would be the same. Add one: {question}."
            )

    def fill(self, values: Mapping[str, str]) -> str:
        return _FIELD.sub(lambda match: match[1] or values[match[2] or match[3]], self._text)
